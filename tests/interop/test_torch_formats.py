"""PyTorch, safetensors and transformers write what we read, and load what we write."""

import argparse
import json
import os
import shutil
import struct
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

CASES = Path(__file__).resolve().parents[1] / "data/checkpoints"


@pytest.fixture
def merged(shardscope, tmp_path):
    def merge(source, *options):
        shardscope("merge", source, tmp_path / "merged.safetensors", "--force", *options)
        return load_file(tmp_path / "merged.safetensors")

    return merge


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, equal_nan=True)


def test_views_and_types(shardscope, merged, tmp_path):
    storage = torch.randn(40, 30)
    state = {
        "offset": storage[7, 3:9],
        "transposed": storage.T,
        "stepped": storage[::3, 1::4],
        "expanded": storage[0].expand(5, 30),
        "scalar": storage[1, 1],
        "empty": torch.zeros(3, 0),
        "parameter": nn.Parameter(torch.randn(2, 2).bfloat16()),
        "count": torch.tensor([16777217]),
        "mask": storage > 0,
        "unsigned": torch.tensor([65535], dtype=torch.uint16),
        "e4m3": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn),
        "e5m2": torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m2),
    }
    torch.save(state, tmp_path / "views.pt")
    expected = {k: (v.float() if v.is_floating_point() else v).detach().contiguous() for k, v in state.items()}
    assert_same(merged(tmp_path / "views.pt"), expected)
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        assert_same(
            merged(tmp_path / "views.pt", "--dtype", name),
            {k: v.to(dtype) if v.is_floating_point() else v for k, v in expected.items()},
        )
    shardscope("merge", tmp_path / "views.pt", tmp_path / "out.pt")
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True, mmap=True), expected)


def test_a_small_view_of_a_large_storage_is_written_compactly(shardscope, tmp_path):
    torch.save({"small": torch.randn(100_000)[500:510]}, tmp_path / "view.pt")
    assert json.loads(shardscope("inspect", tmp_path / "view.pt", "--json").stdout)["unused_bytes"] == 4 * 99_990
    shardscope("merge", tmp_path / "view.pt", tmp_path / "out.pt")
    assert (tmp_path / "out.pt").stat().st_size < 2000


def test_files_over_four_gibibytes(shardscope, tmp_path):
    size = 2**32 + 1000
    if shutil.disk_usage(tmp_path).free < 2 * size:
        pytest.skip("needs 9 GB of disk")
    with torch.serialization.skip_data():
        torch.save({"large": torch.empty(size, dtype=torch.uint8), "after": torch.empty(3)}, tmp_path / "theirs.pt")
    tensors = json.loads(shardscope("inspect", tmp_path / "theirs.pt", "--json").stdout)["tensors"]
    assert [tensor["shape"] for tensor in tensors] == [[size], [3]]

    entries = {"large": [0, size], "after": [size, size + 3]}
    header = json.dumps({k: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for k, (a, b) in entries.items()})
    with open(tmp_path / "sparse.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.seek(size - 1, os.SEEK_CUR)
        file.write(bytes([9, 1, 2, 3]))
    try:
        shardscope("merge", tmp_path / "sparse.safetensors", tmp_path / "ours.pt", "--no-sync")
        loaded = torch.load(tmp_path / "ours.pt", weights_only=True, mmap=True)
        assert (len(loaded["large"]), loaded["large"][-1].item(), loaded["after"].tolist()) == (size, 9, [1, 2, 3])
        assert zipfile.ZipFile(tmp_path / "ours.pt").read("archive/data/1") == bytes([1, 2, 3])
    finally:
        (tmp_path / "ours.pt").unlink(missing_ok=True)


def trained(model, parameters=None):
    optimizer = torch.optim.AdamW(parameters or model.parameters())
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    return optimizer


def with_moments(model, optimizer):
    moments = {
        f"optimizer.{key}.{name}": optimizer.state[p][key]
        for name, p in model.named_parameters()
        for key in ("exp_avg", "exp_avg_sq")
    }
    return model.state_dict() | moments


def test_state_gets_names_only_where_they_are_provable(shardscope, merged, tmp_path):
    distinct = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5))
    optimizer = trained(distinct, list(distinct.parameters())[::-1])
    torch.save(
        {"state_dict": distinct.state_dict(), "optimizer_states": [optimizer.state_dict()], "global_step": 1},
        tmp_path / "a.ckpt",
    )
    assert_same(merged(tmp_path / "a.ckpt", "--optimizer"), with_moments(distinct, optimizer))

    alike = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    torch.save({"model": alike.state_dict(), "optimizer": trained(alike).state_dict()}, tmp_path / "b.pt")
    assert (
        "--names" in shardscope("merge", tmp_path / "b.pt", tmp_path / "b.safetensors", "--optimizer", status=2).stderr
    )
    assert_same(merged(tmp_path / "b.pt"), alike.state_dict())

    optimizer = trained(alike, list(alike.named_parameters())[::-1])
    torch.save({"model": alike, "optimizer": optimizer.state_dict()}, tmp_path / "c.pt")
    assert_same(merged(tmp_path / "c.pt", "--optimizer"), with_moments(alike, optimizer))


def test_placeholders_are_not_data(shardscope, tmp_path):
    torch.save(nn.Linear(2, 2, device="meta").state_dict(), tmp_path / "meta.pt")
    assert "in place of tensor data" in shardscope("merge", tmp_path / "meta.pt", tmp_path / "a.pt", status=1).stderr
    trainer = shutil.copytree(
        CASES / "zero3-fp16-dp2/checkpoint", tmp_path / "checkpoint-3", copy_function=shutil.copyfile
    )
    trainer.chmod(0o755)
    save_file({"q.lora_A.weight": torch.zeros(0)}, trainer / "adapter_model.safetensors")
    message = shardscope("merge", trainer / "adapter_model.safetensors", tmp_path / "b.pt", status=1).stderr
    assert "ZeRO-3 placeholders" in message and str(trainer / "global_step3") in message


def test_unknown_objects_survive_a_rewrite(shardscope, tmp_path):
    import numpy

    own = {
        "args": argparse.Namespace(path=Path("/a b"), sizes={1, 2}),
        "numpy": numpy.arange(300),
        "rng": torch.get_rng_state(),
        "big": 2**90,
        "bytes": bytes(range(256)),
    }
    torch.save({"model": nn.Linear(2, 2).state_dict(), **own}, tmp_path / "own.pt", pickle_protocol=4)
    shardscope("reshape", tmp_path / "own.pt", tmp_path / "out", "--format", "deepspeed")
    root = torch.load(tmp_path / "out/global_step0/mp_rank_00_model_states.pt", weights_only=False)
    assert torch.equal(root["rng"], own.pop("rng")) and (root["numpy"] == own.pop("numpy")).all()
    assert {key: root[key] for key in own} == own


def load_into_fsdp(rank, ranks, folder, expected):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}.store", rank=rank, world_size=ranks)
    model = nn.Sequential(
        nn.Embedding(37, 12), nn.LayerNorm(12), nn.Linear(12, 25), nn.GELU(), nn.Linear(25, 2), nn.Linear(2, 37)
    )
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=123)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=-1)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_same({name: value.full_tensor() for name, value in with_moments(model, optimizer).items()}, expected)
    assert {each["step"].item() for each in optimizer.state.values()} == {state["step"]} == {3}
    assert optimizer.param_groups[0]["lr"] != 123
    dist.barrier()


def test_pytorch_loads_our_dcp_at_another_world_size(shardscope, tmp_path):
    case = CASES / "dcp-fsdp2-dp3"
    shardscope("reshape", case / "checkpoint", tmp_path / "zero", "--format", "deepspeed", "--zero-stage", 3, "--dp", 4)
    shardscope("reshape", tmp_path / "zero", tmp_path / "out", "--format", "dcp", "--dp", 5)
    arguments = (2, tmp_path / "out", load_file(case / "expected.safetensors"))
    torch.multiprocessing.start_processes(load_into_fsdp, arguments, 2, start_method="fork")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_keeps_the_places_of_a_nested_state(shardscope, merged, tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = trained(model)

    def state_of(model, optimizer, number):
        options = dcp.state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
        weights, moments = get_state_dict(model, optimizer, options=options)
        return {
            "app": {"model": weights, "optim": moments},
            "loader": [{"seen": torch.tensor([number])}],
            "note": f"n{number}",
        }

    dcp.save(state_of(model, optimizer, 7), checkpoint_id=tmp_path / "theirs")
    assert_same(merged(tmp_path / "theirs", "--optimizer"), with_moments(model, optimizer))
    shardscope("reshape", tmp_path / "theirs", tmp_path / "ours", "--dp", 2)
    fresh = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    state = state_of(fresh, trained(fresh), 0)
    dcp.load(state, checkpoint_id=tmp_path / "ours")
    assert (state["loader"][0]["seen"].item(), state["note"]) == (7, "n7")
    assert_same(state["app"]["model"], model.state_dict())
    assert torch.equal(state["app"]["optim"]["state.1.bias.exp_avg"], optimizer.state[model[1].bias]["exp_avg"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_megatron_layers_and_experts_are_unstacked(merged, tmp_path):
    qkv, moment, experts, halves = (
        torch.randn(3, 6, 2),
        torch.randn(3, 6, 2),
        torch.randn(3, 2, 4, 2),
        torch.randn(2, 4, 2),
    )
    state = {
        "decoder.layers.self_attention.linear_qkv.weight": qkv.bfloat16(),
        "optimizer.state.fp32_param.decoder.layers.self_attention.linear_qkv.weight": qkv,
        "optimizer.state.exp_avg.decoder.layers.self_attention.linear_qkv.weight": moment,
        "decoder.layers.mlp.experts.experts.linear_fc1.weight": experts,
        "mtp.layers.0.mlp.linear_fc1.weight_w": halves[0],
        "mtp.layers.0.mlp.linear_fc1.weight_v": halves[1],
    }
    folder = tmp_path / "run/iter_0000020"
    dcp.save(state, checkpoint_id=folder)
    torch.save({"iteration": 20}, folder / "common.pt")
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("20\n")
    expected = {"mtp.layers.0.mlp.linear_fc1.weight": halves.flatten(0, 1)}
    for layer in range(3):
        name = f"decoder.layers.{layer}.self_attention.linear_qkv.weight"
        expected |= {name: qkv[layer], f"optimizer.exp_avg.{name}": moment[layer]}
        expected |= {
            f"decoder.layers.{layer}.mlp.experts.local_experts.{e}.linear_fc1.weight": experts[layer, e]
            for e in range(2)
        }
    assert_same(merged(folder.parent, "--optimizer"), expected)


def ort_tensors(folder):
    return {file.name: torch.load(file, weights_only=True)["model"] for file in folder.glob("*.ort.pt")}


def test_ort_files_come_back_as_they_were(shardscope, tmp_path):
    source = CASES / "ort-adam-fp32-dp3/checkpoint"
    shardscope("reshape", source, tmp_path / "one", "--dp", 1)
    assert list(ort_tensors(tmp_path / "one")) == ["ORT_checkpoint.ort.pt"]
    shardscope("reshape", tmp_path / "one", tmp_path / "three", "--dp", 3)
    assert_same(ort_tensors(tmp_path / "three"), ort_tensors(source))


def test_transformers_loads_a_merged_folder(shardscope, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=19)).eval()
    model.config.save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source/pytorch_model.bin")
    names = json.dumps({"groups": [[name for name, _ in model.named_parameters()]]})
    job = ["--names", names, *(f"--set={each}" for each in ("lr=0.1", "betas=0.9,0.99", "eps=1e-8", "weight_decay=0"))]
    job += ["--format", "deepspeed", "--zero-stage", 3, "--dp", 3]
    shardscope("reshape", tmp_path / "source", tmp_path / "zero", *job)
    shardscope("merge", tmp_path / "zero", tmp_path / "out", "--max-shard-size", "10KB")
    loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    tokens = torch.randint(19, (2, 8))
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
