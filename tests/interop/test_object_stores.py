"""Checkpoints in a real object store. AWS's Python SDK puts the inputs there, and fetches what we write."""

import itertools
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import zipfile
from urllib.parse import unquote

import object_server
import pytest
import torch
from conftest import ROOT
from object_server import error
from safetensors.torch import save_file
from test_reshape import resume

DATA = ROOT / "tests/data"
ZERO2 = DATA / "checkpoints/zero2-bf16-dp3"
BUCKETS = (f"bucket-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def server(build, tmp_path_factory):
    if not object_server.is_available(build):
        pytest.skip("this build has no object stores")
    started = object_server.Server(tmp_path_factory.mktemp("minio"))
    yield started
    started.stop()


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.proxy.rule, server.proxy.requests = lambda request: None, []
    server.client.create_bucket(Bucket=(name := next(BUCKETS)))
    return name


@pytest.fixture(scope="module")
def large(shardscope, tmp_path_factory):
    """Its files have several parts. Gives a folder with model.safetensors and its ZeRO-3 shards in zero3/."""
    folder = tmp_path_factory.mktemp("large")
    names = [f"layers.{at}.weight" for at in range(8)]
    group = {"hyperparameters": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8}, "step": 1, "members": names}
    save_file({role + name: torch.rand(700, 1001 + at) for at, name in enumerate(names)
               for role in ("", "optimizer.exp_avg.", "optimizer.exp_avg_sq.")}, folder / "model.safetensors",
              {"shardscope": json.dumps({"version": 1, "step": 1, "precision": "bfloat16", "groups": [group]})})
    shardscope("reshape", folder / "model.safetensors", folder / "zero3", "--format", "deepspeed", "--zero-stage", 3,
               "--dp", 4)
    return folder


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def open_uploads(server, bucket):
    """MinIO lists uploads only by their full key."""
    keys = {unquote(request.target.partition("?")[0]).split("/", 2)[2] for request in server.proxy.requests
            if "?uploads" in request.target}
    assert keys
    return [key for key in keys if server.client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads")]


def is_completion(request):
    return request.method == "POST" and "uploadId=" in request.target


SOURCES = [f"checkpoints/{name}/checkpoint" for name in (
    "zero3-bf16-dp3", "3d-bf16-tp2-pp2-dp2", "moe-zero2-bf16-dp4-ep2", "dcp-fsdp2-dp3", "universal-from-zero2",
    "ort-adam-fp32-dp3")] + [f"trainers/{name}" for name in ("zero3", "fsdp2", "lightning", "megatron-dist", "nf4",
                                                             "megatron-torch", "verl-fsdp2", "llama-tp2")]


@pytest.mark.parametrize("source", SOURCES)
def test_every_format_reads_as_it_does_on_a_disk(shardscope, server, bucket, source):
    server.upload(DATA / source, bucket, f"runs/{source}")
    url = f"s3://{bucket}/runs/{source}"
    for command in (["inspect"], ["verify", "--deep"], ["doctor"]):
        there, here = (json.loads(shardscope(*command, path, "--json", status=None).stdout.replace(str(path), "PATH"))
                       for path in (url, DATA / source))
        assert there | {"seconds": 0} == here | {"seconds": 0}
    shardscope("diff", url + "/", DATA / source)


def test_deepspeed_resumes_what_was_reshaped_within_the_store(shardscope, server, bucket, tmp_path):
    odd = "run é+%20 &?#=;'<x>\t"
    server.upload(ZERO2 / "checkpoint", bucket, odd)
    server.client.put_object(Bucket=bucket, Key=f"{odd}/", Body=b"")
    shardscope("reshape", f"s3://{bucket}/{odd}", f"S3://{bucket}/{odd} out", "--dp", 2)
    resume(ZERO2, server.download(bucket, f"{odd} out", tmp_path), dp=2)
    assert not open_uploads(server, bucket)


@pytest.mark.parametrize("writers", [1, 3])
def test_outputs_of_many_parts_have_the_bytes_of_local_ones(shardscope, server, bucket, large, tmp_path, writers):
    server.upload(large / "zero3", bucket, "in")
    for name, (verb, *options) in {"dp2": ["reshape", "--dp", 2], "dcp": ["reshape", "--format", "dcp", "--allow-loss"],
                                   "one.safetensors": ["merge"], "one.pt": ["merge"]}.items():
        shardscope(verb, large / "zero3", tmp_path / "here" / name, *options)
        shardscope(verb, f"s3://{bucket}/in", f"s3://{bucket}/out/{name}", *options, "--ranks", writers)
    assert contents(server.download(bucket, "out", tmp_path / "there")) == contents(tmp_path / "here")
    assert zipfile.ZipFile(tmp_path / "there/one.pt").testzip() is None
    assert any("partNumber=3" in request.target for request in server.proxy.requests)


def test_shards_of_two_runs_are_not_published(shardscope, server, bucket, tmp_path, monkeypatch):
    model = shutil.copytree(ZERO2 / "checkpoint", tmp_path / "mixed") / "global_step3/mp_rank_00_model_states.pt"
    state = torch.load(model, weights_only=False)
    for weight in state["module"].values():
        weight += 1
    torch.save(state, model)
    server.upload(tmp_path / "mixed", bucket, "in")
    monkeypatch.setattr(server.proxy, "delay", 0.05)
    for output in (tmp_path / "out.safetensors", f"s3://{bucket}/out.safetensors"):
        assert "do not belong together" in shardscope("merge", f"s3://{bucket}/in", output, status=1).stderr
    assert os.listdir(tmp_path) == ["mixed"] and not server.keys(bucket, "out")


def test_headers_and_one_tensor_cost_only_their_bytes(shardscope, server, bucket, large, build):
    server.upload(large / "zero3", bucket, "in")
    stored = sum(map(len, contents(large / "zero3").values()))

    def fetched():
        requests, server.proxy.requests = server.proxy.requests, []
        return sum(request.answered_bytes for request in requests)

    for command in ("inspect", "verify", "latest"):
        shardscope(command, f"s3://{bucket}/in")
        assert fetched() < stored / 100
    script = f"""import shardscope, safetensors.numpy
got = shardscope.open("s3://{bucket}/in").read("layers.3.weight")
assert (got == safetensors.numpy.load_file("{large}/model.safetensors")["layers.3.weight"]).all()"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": build / "python"}, check=True)
    assert 0 <= fetched() - 700 * 1004 * 4 < stored / 100
    shardscope("merge", f"s3://{bucket}/in", f"s3://{bucket}/merged.safetensors")
    assert fetched() < stored / 3 * 1.05


def test_more_than_a_page_of_keys_and_a_missing_shard(shardscope, server, bucket, tmp_path):
    shardscope("reshape", ZERO2 / "checkpoint", f"s3://{bucket}/wide", "--dp", 1100)
    shardscope("diff", ZERO2 / "checkpoint", f"s3://{bucket}/wide")
    shard = "bf16_zero_pp_rank_999_mp_rank_00_optim_states.pt"
    server.client.delete_object(Bucket=bucket, Key=f"wide/global_step3/{shard}")
    assert f"{shard} is missing" in shardscope("verify", f"s3://{bucket}/wide", status=1).stdout


def test_refusals_and_cut_connections_are_outlasted(shardscope, server, bucket, large, tmp_path):
    server.upload(large / "zero3", bucket, "in")
    faults, seen = itertools.cycle([error(503, "SlowDown"), "cut", error(500, "InternalError"), "lose"]), set()

    def fail_each_request_once(request):
        name = request.method, request.target, *re.findall("(?i)range: (.*)", request.head)
        if name not in seen:
            seen.add(name)
            return "lose" if is_completion(request) or "shardscope-partial" in request.target else next(faults)

    server.proxy.rule = fail_each_request_once
    shardscope("reshape", f"s3://{bucket}/in", f"s3://{bucket}/out", "--dp", 2)
    shardscope("reshape", large / "zero3", tmp_path / "here", "--dp", 2)
    assert contents(server.download(bucket, "out", tmp_path / "there")) == contents(tmp_path / "here")


def test_a_store_that_fails_is_not_taken_for_damage(shardscope, server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    for step in (3, 4):
        server.upload(ZERO2 / "checkpoint/global_step3", bucket, f"in/global_step{step}")
    server.proxy.rule = lambda request: (
        error(503, "SlowDown") if "step4/bf16_zero_pp_rank_1" in request.target else None
    )
    for command in ("latest", "verify"):
        said = shardscope(command, f"s3://{bucket}/in", status=2)
        assert "cannot read s3://" in said.stderr and "global_step3" not in said.stdout


def test_a_source_that_changes_is_noticed_and_nothing_stays(shardscope, server, bucket, large):
    server.upload(large / "zero3", bucket, "in")
    shard = [key for key in server.keys(bucket) if "optim_states" in key][-1]

    def replace_a_shard(request):
        if shard in request.target and re.search(r"(?i)range: bytes=\d{1,4}-\d{7}", request.head):
            server.proxy.rule = lambda request: None
            size = server.client.head_object(Bucket=bucket, Key=shard)["ContentLength"]
            server.client.put_object(Bucket=bucket, Key=shard, Body=bytes(size))

    server.proxy.rule = replace_a_shard
    said = shardscope("reshape", f"s3://{bucket}/in", f"s3://{bucket}/out", "--dp", 2, status=2)
    assert f"{shard} changed while it was being read" in said.stderr
    assert not server.keys(bucket, "out")


@pytest.mark.parametrize("writers", [1, 2])
def test_a_failed_upload_is_aborted(shardscope, server, bucket, large, writers):
    server.proxy.rule = lambda request: error(403, "AccessDenied") if "partNumber=2" in request.target else None
    said = shardscope("reshape", large / "zero3", f"s3://{bucket}/out", "--dp", 2, "--ranks", writers,
                      status=2 if writers == 1 else 1)
    assert "(AccessDenied)" in said.stderr
    assert not server.keys(bucket) and not open_uploads(server, bucket)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_output_that_is_cut_short_never_looks_whole(shardscope, build, server, bucket, large, stop):
    url = f"s3://{bucket}/out"
    command = [build / "bin/shardscope", "reshape", large / "zero3", url, "--dp", "2"]

    def interrupt(request):
        publishes = is_completion(request) and "model_states" in request.target
        if publishes if stop == signal.SIGKILL else "partNumber" in request.target:
            server.proxy.rule = lambda request: None
            writer.send_signal(stop)

    server.proxy.rule = interrupt
    with subprocess.Popen(command) as writer:
        assert writer.wait() in (130, -signal.SIGKILL)
    if stop == signal.SIGINT:
        assert not server.keys(bucket) and not open_uploads(server, bucket)
        return
    assert len(server.keys(bucket)) > 2 and "out/latest" not in server.keys(bucket)
    for path in (url, f"{url}/global_step1", f"s3://{bucket}"):
        assert "unfinished output" in shardscope("inspect", path, status=2).stderr
    shardscope(*command[1:], "--force")
    shardscope("diff", url, large / "zero3")


def test_only_force_replaces_and_only_the_checkpoint(shardscope, server, bucket, tmp_path):
    url = f"s3://{bucket}/out"
    shardscope("reshape", ZERO2 / "checkpoint", url, "--dp", 4)
    server.client.put_object(Bucket=bucket, Key="out/notes.txt", Body=b"mine")
    assert "exists" in shardscope("reshape", ZERO2 / "checkpoint", url, "--dp", 2, status=2).stderr
    assert "inside the source" in shardscope("reshape", url, url, "--dp", 2, "--force", status=2).stderr
    server.proxy.requests.clear()
    shardscope("reshape", ZERO2 / "checkpoint", url, "--dp", 2, "--force")
    changes = [
        (request.method, request.target.partition("?")[0].rpartition("/")[2])
        for request in server.proxy.requests
        if request.method == "DELETE" or is_completion(request)
    ]
    assert changes[0] == ("DELETE", "latest") and changes[-2:] == [
        ("POST", "latest"),
        ("DELETE", ".shardscope-partial"),
    ]
    shardscope("reshape", ZERO2 / "checkpoint", tmp_path / "here", "--dp", 2)
    assert contents(server.download(bucket, "out", tmp_path / "there")) == contents(tmp_path / "here") | {
        "notes.txt": b"mine"}


def test_credentials_come_from_the_usual_places_and_are_never_shown(shardscope, server, bucket, monkeypatch, tmp_path):
    server.upload(ZERO2 / "checkpoint", bucket, "team/in")
    url = f"s3://{bucket}/team/in"
    policy = {"Version": "2012-10-17", "Statement": [
        {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": [f"arn:aws:s3:::{bucket}"],
         "Condition": {"StringLike": {"s3:prefix": ["team/*"]}}},
        {"Effect": "Allow", "Action": ["s3:*"], "Resource": [f"arn:aws:s3:::{bucket}/team/*"]}]}
    lent = server.client_at(server.url, "sts").assume_role(
        RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="test", Policy=json.dumps(policy))["Credentials"]
    (tmp_path / "config").write_text(
        f"[profile team]\r\nendpoint_url = {os.environ['AWS_ENDPOINT_URL']}/\r\n"
        f"aws_access_key_id = {lent['AccessKeyId']}\r\n"
        f"aws_secret_access_key = {lent['SecretAccessKey']}\r\naws_session_token = {lent['SessionToken']}\r\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert "no credentials" in shardscope("inspect", url, status=2).stderr
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    shardscope("merge", url, f"s3://{bucket}/team/model.safetensors")
    assert "may not list" in shardscope("inspect", f"s3://{bucket}/other", status=2).stderr

    expired = error(
        400, "ExpiredToken", "The provided token has expired.", f"<Token-0>{lent['SessionToken']}</Token-0>"
    )
    server.proxy.rule = lambda request: expired if "optim_states" in request.target else None
    said = shardscope("verify", url, "--json", status=2)
    assert "has expired" in said.stderr and lent["SessionToken"][:20] not in said.stdout + said.stderr


def test_a_bucket_is_followed_to_its_region(shardscope, server, bucket):
    server.upload(ZERO2 / "checkpoint", bucket, "in")
    elsewhere = error(400, "AuthorizationHeaderMalformed", more="<Region>eu-north-1</Region>")
    server.proxy.rule = lambda request: None if "/eu-north-1/s3/" in request.head else elsewhere
    shardscope("verify", f"s3://{bucket}/in")
    assert sum("/us-east-1/s3/" in request.head for request in server.proxy.requests) <= 3


def test_tls_trusts_only_the_certificates_that_it_is_given(shardscope, server, bucket, large, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-subj",
            "/CN=127.0.0.1",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-keyout",
            key,
            "-out",
            certificate,
        ],
        check=True,
        capture_output=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{object_server.Proxy(server.port, context).port}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    command = ["reshape", large / "zero3", f"s3://{bucket}/out", "--dp", 2]
    assert "TLS" in shardscope(*command, status=2).stderr
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    shardscope(*command)
    shardscope("diff", large / "zero3", f"s3://{bucket}/out")


def test_edits_and_averages_take_their_inputs_from_the_store(shardscope, server, bucket, tmp_path):
    for step in (3, 4):
        server.upload(ZERO2 / "checkpoint/global_step3", bucket, f"in/global_step{step}")
    url = f"s3://{bucket}"
    shardscope("average", f"{url}/in", "--last", 2, "--out", f"{url}/mean.safetensors")
    shardscope("diff", f"{url}/mean.safetensors", ZERO2 / "checkpoint", "--weights-only")
    shardscope("edit", ZERO2 / "checkpoint", f"{url}/edited", "--take", "embed.*", "--from", f"{url}/in/global_step4")
    shardscope("diff", f"{url}/edited", ZERO2 / "checkpoint")


def test_a_bucket_itself_can_hold_a_checkpoint_and_no_other_is_asked(shardscope, server, bucket):
    shardscope("reshape", DATA / "trainers/fsdp2", f"s3://{bucket}", "--dp", 3, "--allow-loss", "--ranks", 2)
    for command in ("verify", "latest"):
        shardscope(command, f"s3://{bucket}/")
    shardscope("diff", f"s3://{bucket}", DATA / "trainers/fsdp2")
    assert all(re.match(f"/{bucket}[/?]", request.target) for request in server.proxy.requests)


def test_wrong_names_get_a_clear_message(shardscope, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url, words in {
        "s3://absent/x": "NoSuchBucket",
        f"s3://{bucket}/none": "no such file",
        "s3://": "name of a bucket",
        f"s3://{bucket}/a/../b": "literally",
        "gs://bucket/x": "AWS_ENDPOINT_URL",
    }.items():
        assert words in shardscope("inspect", url, status=2).stderr
    shardscope("merge", ZERO2 / "checkpoint", "gs://bucket/model.pt", status=2)
    assert not os.listdir(tmp_path)


def test_the_window_shows_a_checkpoint_in_a_store(build, server, bucket, tmp_path):
    if not (build / "bin/shardscope-gui").exists():
        pytest.skip("this build has no window")
    server.upload(ZERO2 / "checkpoint", bucket, "in")
    subprocess.run([build / "bin/shardscope", "gui", f"s3://{bucket}/in", "--view", "shards", "--screenshot",
                    tmp_path / "map.png"], env=os.environ | {"QT_QPA_PLATFORM": "offscreen"}, check=True, timeout=300)
    assert any("rank_2_mp_rank_00_optim_states" in request.target for request in server.proxy.requests)


def test_a_run_copies_its_checkpoints_and_another_machine_resumes_them(shardscope, build, server, bucket, tmp_path):
    if not (build / "bin/shardscope-worker").exists():
        pytest.skip("this build does not train")
    (tmp_path / "config.json").write_text(json.dumps({
        "model": {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 8, "vocab_size": 256},
        "data": {"train": str(ROOT / "README.md")}, "train_batch_size": 2, "steps": 6, "save_interval": 2}))
    url, train = f"s3://{bucket}/copies", ["train", tmp_path / "config.json", "--out"]
    shardscope(*train, tmp_path / "unbroken")
    shardscope(*train, tmp_path / "first", "--copy-to", url, "--until", 4)
    assert contents(server.download(bucket, "copies", tmp_path / "got")) == contents(tmp_path / "first/checkpoints")
    assert object_server.SECRET.encode() not in b"".join(contents(tmp_path / "first").values())
    shutil.rmtree(tmp_path / "first")

    assert "would replace" in shardscope(*train, tmp_path / "second", "--copy-to", url, status=2).stderr
    shardscope(*train, tmp_path / "second", "--copy-to", url, "--resume", url)
    assert json.loads(shardscope("status", tmp_path / "second", "--json").stdout)["copy"] == f"{url}/global_step6"
    shardscope("diff", url, tmp_path / "unbroken/checkpoints")


def test_a_script_gets_its_checkpoints_copied_and_fetched(shardscope, server, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    url, saved = f"s3://{bucket}/copies", DATA / "trainers/zero3"
    run = ["run", "--copy-to", url, "--checkpoints", tmp_path / "saves", "--out"]
    server.proxy.rule = lambda request: error(503, "SlowDown") if request.method == "POST" else None
    (tmp_path / "saves").mkdir()
    said = shardscope(*run, tmp_path / "first", "--", "cp", "-r", saved, tmp_path / "saves/checkpoint-2", status=1)
    assert "is not copied" in said.stderr
    server.proxy.rule = lambda request: None
    shardscope(*run, tmp_path / "first", "--", "true")
    assert contents(server.download(bucket, "copies/checkpoint-2", tmp_path / "got")) == contents(saved)
    shardscope("run", "--out", tmp_path / "second", "--resume", url, "--", "sh", "-c",
               f'cp -r "$SHARDSCOPE_RESUME" {tmp_path}/resumed')
    assert contents(tmp_path / "resumed") == contents(saved)


def test_copies_can_go_to_a_folder_and_their_first_record_still_reads(shardscope, tmp_path):
    run = tmp_path / "run"
    shardscope("run", "--out", run, "--copy-to", tmp_path / "copies", "--", "cp", "-r", f"{ZERO2}/checkpoint/.",
               run / "checkpoints")
    assert contents(tmp_path / "copies") == contents(ZERO2 / "checkpoint")
    shutil.copy(DATA / "runs/copies-v1.json", run / "copies.json")
    assert json.loads(shardscope("status", run, "--json").stdout)["copy"] == "s3://runs/llama/global_step6"
