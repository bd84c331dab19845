"""The Python package reads what live runs held, and does what the command line does."""

import dataclasses
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ds_oracle

# isort: split
import numpy
import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file, save_file

DATA = Path(__file__).resolve().parents[1] / "data"
ZERO2, ZERO3 = (DATA / f"checkpoints/{name}/checkpoint" for name in ("zero2-bf16-dp3", "zero3-bf16-dp3"))
CASES = ["zero2-bf16-dp3", "zero3-fp16-dp2", "3d-bf16-tp2-pp2-dp2", "moe-zero2-bf16-dp4-ep2", "dcp-fsdp2-dp3"]


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_and_moment_is_that_of_the_live_run(package, case):
    checkpoint = package.open(DATA / "checkpoints" / case / "checkpoint")
    for key, expected in load_file(DATA / "checkpoints" / case / "expected.safetensors").items():
        role, name = key.split(".", 2)[1:] if key.startswith("optimizer.") else (None, key)
        assert checkpoint.tensors[name].shape == expected.shape
        assert numpy.array_equal(checkpoint.read(name, role), expected.numpy()), key
        assert torch.equal(checkpoint.read(name, role, -1, framework="torch").to(expected.dtype), expected[-1])


@pytest.mark.parametrize("index", [3, (slice(0, 8),), (-1, -2), (..., 1), (slice(None, None, -3), ..., slice(1, 9, 2)),
                                   slice(5, 2), (slice(-4, 900), 0, 0), (), (numpy.int64(2), ...)], ids=str)
def test_an_index_is_that_of_numpy(package, tmp_path, index):
    values = torch.randn(300, 70, 61)
    save_file({"fp32": values, "bf16": values.bfloat16()}, tmp_path / "x.safetensors")
    checkpoint = package.open(tmp_path / "x.safetensors")
    assert numpy.array_equal(checkpoint.read("fp32", index=index), values.numpy()[index])
    halves = checkpoint.read("bf16", index=index, framework="torch")
    assert halves.dtype == torch.bfloat16
    assert numpy.array_equal(halves.float(), values.bfloat16().float().numpy()[index])


def test_a_tensor_of_more_chunks_than_the_buffer_holds(package, tmp_path):
    values = torch.arange(2**23 + 5, dtype=torch.int32)
    save_file({"x": values}, tmp_path / "x.safetensors")
    assert torch.equal(package.open(tmp_path / "x.safetensors").read("x", framework="torch"), values)


def test_wrong_reads_are_refused(package):
    checkpoint = package.open(ZERO2)
    for index in (37, (0, 0, 0), (..., ...), True):
        with pytest.raises(IndexError):
            checkpoint.read("embed.weight", index=index)
    with pytest.raises(KeyError):
        checkpoint.read("absent")
    with pytest.raises(package.InputError, match="exp_avg"):
        checkpoint.read("mix.weight", "exp_avg")
    with pytest.raises(package.InputError, match="bfloat16"):
        checkpoint.read("gain", dtype="bf16")


def test_the_update_is_derived_and_codes_are_dequantized(package, shardscope, tmp_path):
    checkpoint = package.open(ZERO2)
    mean, variance = (checkpoint.read("embed.weight", role)[2:9, 3:] for role in ("exp_avg", "exp_avg_sq"))
    numpy.testing.assert_allclose(checkpoint.read("embed.weight", "update", (slice(2, 9), slice(3, None))),
                                  mean / (numpy.sqrt(variance) + 1e-8), rtol=1e-6)
    shardscope("merge", DATA / "trainers/nf4", tmp_path / "x.safetensors", "--dtype", "fp32")
    torch.testing.assert_close(dict(package.open(DATA / "trainers/nf4").state_dict()),
                               load_file(tmp_path / "x.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("source", [ZERO2, ZERO3], ids=["zero2", "zero3"])
def test_the_state_dict_replaces_deepspeeds(package, source):
    weights, theirs = package.open(source).state_dict(), get_fp32_state_dict_from_zero_checkpoint(str(source))
    assert weights.keys() == theirs.keys() and weights["seen"].dtype == torch.int64
    assert all(torch.equal(weights[name].float(), value.float()) for name, value in theirs.items())
    model = ds_oracle.Dense(json.loads((source.parent / "case.json").read_text()))
    model.load_state_dict(weights, assign=True)
    assert model.head.weight.data_ptr() == model.embed.weight.data_ptr()
    assert torch.equal(model.embed.weight, theirs["embed.weight"])


def test_damage_is_an_exception_with_findings(package, tmp_path):
    copy = shutil.copytree(ZERO3, tmp_path / "copy")
    checkpoint = package.open(copy)
    master = checkpoint.read("embed.weight").tobytes()[:64]
    shard = next(copy.rglob("*rank_0_*optim_states.pt"))
    shard.write_bytes(shard.read_bytes().replace(master, bytes(64)))
    with pytest.raises(package.FindingError, match="has changed"):
        checkpoint.read("gain")
    with pytest.raises(package.FindingError, match="CRC"):
        package.open(copy).state_dict()
    shard.unlink()
    with pytest.warns(package.ShardscopeWarning, match="missing"):
        damaged = package.open(copy)
    for call in (damaged.state_dict, lambda: package.reshape(copy, tmp_path / "out", dp=2)):
        with pytest.raises(package.FindingError) as caught:
            call()
        assert [(each.code, each.rank) for each in caught.value.findings] == [("missing_shard", 0)]
    with pytest.raises(package.FindingError, match="missing"):
        damaged.read("embed.weight")
    assert not package.verify(copy)
    with pytest.raises(package.FindingError):
        package.latest(copy)


def as_json(result):
    def pairs(fields):
        return {name.removesuffix("_"): value for name, value in fields}

    return json.loads(json.dumps(dataclasses.asdict(result, dict_factory=pairs)))


def test_results_have_all_that_the_command_line_prints(package, shardscope):
    other = DATA / "checkpoints/zero2-fp16-dp4/checkpoint"
    for result, words, status in [
        (package.inspect(ZERO2), ["inspect", ZERO2], 0),
        (package.verify(ZERO2, deep=True, dp=5), ["verify", ZERO2, "--deep", "--dp", 5], 1),
        (package.latest(ZERO2), ["latest", ZERO2], 0),
        (package.diff(ZERO2, other, atol=1e-9), ["diff", ZERO2, other, "--atol", 1e-9], 1),
        (package.doctor([ZERO2, other]), ["doctor", ZERO2, other], 0),
        (package.statistics(ZERO2, per_rank=True), ["inspect", ZERO2, "--stats", "--per-rank"], 0),
    ]:
        assert as_json(result) == json.loads(shardscope(*words, "--json", status=status).stdout), words[0]


def contents(path):
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())
    return [file.read_bytes() for file in files]


def test_keywords_write_what_flags_do(package, shardscope, tmp_path, monkeypatch):
    package.inspect(ZERO2)
    monkeypatch.chdir(tmp_path)
    for function, keywords, flags, out in [
        ("reshape", {"dp": 5, "zero_stage": 3, "no_sync": True}, ["--dp", 5, "--zero-stage", 3], "r"),
        ("merge", {"dtype": "bf16", "drop": "gain"}, ["--dtype", "bf16", "--drop", "gain"], "é x.pt"),
        ("edit", {"rename": {"^gain": "scale"}, "reset_optimizer": "scale", "set": {"betas": (0.5, 0.6)}},
         ["--rename", "^gain=scale", "--reset-optimizer", "scale", "--set", "betas=[0.5, 0.6]"], "e"),
        ("repair", {"from_": ZERO3}, ["--from", ZERO3], "p"),
    ]:
        assert getattr(package, function)(ZERO2, out, **keywords).written
        shardscope(function, ZERO2, tmp_path / f"flags-{out}", *flags)
        assert contents(tmp_path / out) == contents(tmp_path / f"flags-{out}")
    package.average([ZERO2, package.latest(ZERO3)], "a.pt", weights=[1, 2])
    shardscope("average", ZERO2, ZERO3, "--out", tmp_path / "b.pt", "--weights", "1,2")
    assert contents(tmp_path / "a.pt") == contents(tmp_path / "b.pt")
    taken = package.open(ZERO2, take="embed.*", from_=ZERO3, edits=[{"edit": "transpose", "tensors": "embed.*"}])
    assert numpy.array_equal(taken.read("head.weight"), package.open(ZERO3).read("embed.weight").T)
    with pytest.raises(TypeError, match="stage"):
        package.reshape(ZERO2, "never", stage=3)
    with pytest.raises(package.InputError) as caught:
        package.reshape(ZERO2, "r", dp=2)
    assert [each.code for each in caught.value.findings] == ["destination_exists"]


def test_ctrl_c_cancels_and_leaves_nothing(package, tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**29], "data_offsets": [0, 2**31]}}).encode()
    (tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(tmp_path / "in.safetensors", 8 + len(header) + 2**31)
    ended = threading.Event()

    def interrupt_once_it_writes():
        while not ended.wait(0.002):
            if len(os.listdir(tmp_path)) > 1:
                return signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_once_it_writes).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            package.merge(tmp_path / "in.safetensors", tmp_path / "out.pt")
    finally:
        ended.set()
        signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path) == ["in.safetensors"]
    assert package.verify(ZERO2)


def test_threads_and_forks_read_side_by_side(package):
    checkpoint = package.open(ZERO3)
    expected = checkpoint.read("embed.weight")

    def reads_rightly(_=None):
        assert all(numpy.array_equal(checkpoint.read("embed.weight", index=row), expected[row]) for row in range(37))

    child = multiprocessing.get_context("fork").Process(target=reads_rightly)
    child.start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(reads_rightly, range(6)))
    reads_rightly()
    child.join(60)
    assert child.exitcode == 0


def test_a_name_stays_text_in_a_notebook(package, tmp_path):
    save_file({"<script>x</script>": torch.ones(2, 3)}, tmp_path / "<b>.safetensors")
    page = package.open(tmp_path / "<b>.safetensors")._repr_html_()
    assert "&lt;script&gt;x" in page and "[2, 3]" in page and "<script>" not in page and "<b>" not in page


def test_serve_writes_values_into_no_file_with_a_name(build, tmp_path):
    with open(tmp_path / "mine", "wb") as file:
        body = {"checkpoint": {"path": str(ZERO2)}, "tensor": "gain", "offset": [0], "size": [1], "end": 1,
                "dtype": "float32", "descriptor": file.fileno()}
        frame = json.dumps({"version": 1, "type": "request", "id": 1, "operation": "read", "body": body})
        done = subprocess.run([build / "bin/shardscope", "serve"], input=frame, text=True, capture_output=True,
                              pass_fds=[file.fileno()], timeout=60)
    assert "no file without a name" in done.stdout and (tmp_path / "mine").read_bytes() == b""
