"""The real Trainer and Accelerate save, and resume what `reshape` makes of it."""

import json
import os
import shutil
from pathlib import Path

import accelerate_oracle
import hf_oracle
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from hf_oracle import Job
from safetensors.torch import load_file
from torch import nn

SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"
# With these sections DeepSpeed makes the optimizer, which is FusedAdam with one group, and the scheduler.
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}}
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR",
                           "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")}}
# Each run has its settings, and the options of `reshape` that lead to it.
RUNS = {
    "zero2": ({"stage": 2}, ["--format", "deepspeed", "--zero-stage", 2]),
    "zero3": ({"stage": 3}, ["--format", "deepspeed", "--zero-stage", 3]),
    "engine": ({"sections": OPTIMIZER | SCHEDULER, "precision": "bf16"}, []),
    "fsdp2-sharded": ({"fsdp": SHARDED}, ["--format", "dcp"]),
    "fsdp2-full": ({"fsdp": FULL}, ["--format", "fsdp-full"]),
    "fsdp1-sharded": ({"fsdp": SHARDED, "fsdp_version": 1}, ["--format", "dcp"]),
    "fsdp1-full": ({"fsdp": FULL, "fsdp_version": 1}, ["--format", "fsdp-full"]),
    "plain": ({"plain": True}, ["--format", "plain"]),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the case folder and the checkpoint of a run, which saves only once."""
    known = {}

    def get(run, oracle=hf_oracle, lora=False):
        if (run, oracle, lora) not in known:
            case = tmp_path_factory.mktemp(run)
            job = Job(case, model={"tie_word_embeddings": True}, lora=lora, **RUNS[run][0])
            known[run, oracle, lora] = case, oracle.save(job)
        return known[run, oracle, lora]

    return get


def reshape(shardscope, source, out, *options):
    reply = json.loads(shardscope("reshape", source, out, *options, "--no-sync", "--json").stdout)
    shardscope("verify", out)
    return reply


@pytest.mark.parametrize("source, target, ranks", [
    ("zero3", "zero2", 3), ("zero3", "fsdp2-sharded", 2), ("zero3", "fsdp1-full", 3), ("zero3", "plain", 1),
    ("fsdp2-sharded", "zero2", 2), ("fsdp2-full", "zero3", 1), ("fsdp1-sharded", "plain", 3),
    ("fsdp1-full", "zero2", 2), ("plain", "fsdp2-full", 2)])
def test_the_trainer_resumes(shardscope, saved, tmp_path, source, target, ranks):
    case, checkpoint = saved(source)
    assert shardscope("latest", checkpoint.parent).stdout.strip() == str(checkpoint)
    settings, options = RUNS[target]
    # The Trainer saves no config beside FSDP's sharded state.
    model = ["--model", case] if source.endswith("sharded") else []
    reply = reshape(shardscope, checkpoint, tmp_path / "out", "--dp", ranks, *options, *model)
    if ranks != 2 and not model:
        assert any(line.endswith(f"gradient_accumulation_steps = {6 // ranks}") for line in reply["settings"])
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", ranks=ranks, **settings))


@pytest.mark.parametrize("run", ["fsdp1-full", "plain"])
def test_full_state_keeps_its_kind_and_is_checked(shardscope, saved, tmp_path, run):
    case, checkpoint = saved(run)
    reshape(shardscope, checkpoint, tmp_path / "out", "--dp", 3)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"rng_state_2.pth", *os.listdir(checkpoint)}
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", ranks=3, **RUNS[run][0]))

    optimizer = next((tmp_path / "out").glob("optimizer.*"))
    content = bytearray(optimizer.read_bytes())
    moment = load_file(case / "expected.safetensors")["optimizer.exp_avg.model.norm.weight"]
    content[content.index(moment.numpy().tobytes())] ^= 1
    optimizer.write_bytes(content)
    assert "CRC" in shardscope("reshape", tmp_path / "out", tmp_path / "again", status=1).stderr


def test_the_engines_own_optimizer_and_scheduler_are_handed_over(shardscope, saved, tmp_path):
    case, checkpoint = saved("engine")
    reply = reshape(shardscope, checkpoint, tmp_path / "out", "--format", "dcp")
    assert any("WarmupDecayLR" in warning for warning in reply["warnings"])
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", fsdp=SHARDED, rate=1e-2))


def test_the_engines_own_optimizer_and_scheduler_take_over(shardscope, saved, tmp_path):
    case, checkpoint = saved("fsdp2-full")
    reshape(shardscope, checkpoint, tmp_path / "out", "--like", saved("engine")[1])
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", **RUNS["engine"][0]))


def test_the_loss_scale_crosses_over(shardscope, saved, tmp_path):
    source = shutil.copytree(Path(__file__).parents[1] / "data/checkpoints/zero2-fp16-dp4/checkpoint", tmp_path / "in")
    (source / "trainer_state.json").write_text("{}")
    reshape(shardscope, source, tmp_path / "plain", "--format", "plain")
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(tmp_path / "plain/scaler.pt"))
    assert scaler.get_scale() == 16

    folder = shutil.copytree(saved("plain")[1], tmp_path / "fp16")
    torch.save(torch.amp.GradScaler("cpu", init_scale=512).state_dict(), folder / "scaler.pt")
    assert "precision: fp16" in reshape(shardscope, folder, tmp_path / "zero", "--format", "deepspeed")["settings"]
    assert json.loads(shardscope("inspect", tmp_path / "zero", "--json").stdout)["loss_scale"] == 512


def test_a_new_rank_gets_the_state_of_a_gpu_that_drew_numbers(shardscope, saved, tmp_path):
    folder = shutil.copytree(saved("plain")[1], tmp_path / "in")
    for rank in range(2):
        state = torch.load(folder / f"rng_state_{rank}.pth", weights_only=False)
        gpus = [torch.full((16,), 7 + rank if gpu == rank else 0, dtype=torch.uint8) for gpu in range(2)]
        torch.save(state | {"cuda": gpus}, folder / f"rng_state_{rank}.pth")

    def loaded(name):
        with transformers.trainer_pt_utils.safe_globals():
            return torch.load(tmp_path / name, weights_only=True)["cuda"]

    reshape(shardscope, folder, tmp_path / "four", "--dp", 4)
    assert [loaded(f"four/rng_state_{rank}.pth")[rank][0] for rank in range(4)] == [7, 8, 7, 8]
    reshape(shardscope, folder, tmp_path / "one", "--dp", 1)
    assert loaded("one/rng_state.pth").tolist() == [7] * 16


@pytest.mark.parametrize("source, target, ranks", [
    ("zero2", "zero3", 3), ("zero2", "fsdp2-sharded", 1), ("fsdp2-sharded", "plain", 3), ("plain", "fsdp1-full", 2),
    ("fsdp1-full", "zero2", 1)])
def test_accelerate_resumes_two_models(shardscope, saved, tmp_path, source, target, ranks):
    case, checkpoint = saved(source, accelerate_oracle)
    settings, options = RUNS[target]
    names = ["--names", json.dumps(accelerate_oracle.names())] if source == "plain" else []
    # The earlier output is of another kind, and nothing of it may stay.
    shutil.copytree(checkpoint, tmp_path / "out")
    reshape(shardscope, checkpoint, tmp_path / "out", "--dp", ranks, *options, *names, "--force")
    assert len(list((tmp_path / "out").glob("*model*"))) == 2
    accelerate_oracle.resume(Job(case, tmp_path / "out", ranks=ranks, **settings))


@pytest.mark.parametrize("run, entries", [
    ("zero2", ["pytorch_model", "pytorch_model_1"]),
    ("fsdp2-sharded", ["pytorch_model_fsdp_0", "pytorch_model_fsdp_1"]),
    ("fsdp1-full", ["pytorch_model_fsdp.bin", "pytorch_model_fsdp_1.bin"])])
def test_each_model_merges_by_itself_and_all_are_verified(shardscope, saved, tmp_path, run, entries):
    case, checkpoint = saved(run, accelerate_oracle)
    for name, entry in zip(accelerate_oracle.MODELS, entries, strict=True):
        shardscope("merge", checkpoint / entry, tmp_path / f"{name}.safetensors", "--optimizer")
        hf_oracle.require_equal(load_file(tmp_path / f"{name}.safetensors"), case / name)

    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    second = folder / entries[1]
    file = second if second.is_file() else max(second.glob("[_z]*"))
    content = bytearray(file.read_bytes())
    content[content.index(load_file(case / "second/expected.safetensors")["2.bias"][-1:].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    assert entries[1] in shardscope("verify", folder, "--deep", status=1).stdout
    shardscope("reshape", folder, tmp_path / "out", "--dp", 3, status=1)
    assert not (tmp_path / "out").exists()
    file.write_bytes(content[:100])
    assert entries[1] in shardscope("verify", folder, status=1).stdout


def test_several_processes_write_several_models(shardscope, saved, tmp_path):
    checkpoint = saved("zero2", accelerate_oracle)[1]
    for ranks in (1, 2):
        shardscope("reshape", checkpoint, tmp_path / str(ranks), "--dp", 3, "--ranks", ranks)
    alone, shared = ({file.relative_to(out): file.read_bytes() for file in out.rglob("*") if file.is_file()}
                     for out in (tmp_path / "1", tmp_path / "2"))
    assert alone == shared


def save_with_one_optimizer(folder, models, trained):
    optimizer = torch.optim.AdamW(trained.parameters())
    trained(torch.ones(3)).sum().backward()
    optimizer.step()
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(*models, optimizer)
    accelerator.save_state(folder)
    AcceleratorState._reset_state(reset_partial_state=True)
    return optimizer


def test_an_optimizer_that_fits_two_models_is_given_to_neither(shardscope, tmp_path):
    teacher, student = nn.Linear(3, 4), nn.Linear(3, 4)
    save_with_one_optimizer(tmp_path / "saved", [teacher, student], student)
    merge = ("merge", tmp_path / "saved/model.safetensors", tmp_path / "teacher.pt", "--optimizer")
    assert "fits several" in shardscope(*merge, status=2).stderr
    refusal = shardscope("reshape", tmp_path / "saved", tmp_path / "out", "--format", "fsdp-full", status=2).stderr
    assert "optimizer state in optimizer.bin" in refusal
    reshape(shardscope, tmp_path / "saved", tmp_path / "out", "--dp", 2)
    assert (tmp_path / "out/optimizer.bin").read_bytes() == (tmp_path / "saved/optimizer.bin").read_bytes()


def test_a_second_model_of_accelerate_is_never_dropped_unasked(shardscope, tmp_path):
    first, second = nn.Linear(3, 4), nn.Linear(5, 6)
    optimizer = save_with_one_optimizer(tmp_path / "saved", [first, second], first)
    merge = ("merge", tmp_path / "saved", tmp_path / "out.safetensors", "--optimizer")
    assert "the weights in model_1.safetensors" in shardscope(*merge, status=2).stderr
    shardscope(*merge, "--allow-loss")
    moment = load_file(tmp_path / "out.safetensors")["optimizer.exp_avg.weight"]
    assert torch.equal(moment, optimizer.state[first.weight]["exp_avg"])

    reply = json.loads(shardscope("reshape", tmp_path / "saved", tmp_path / "out", "--format", "dcp", "--json").stdout)
    assert reply["losses"] == []
    shardscope("merge", tmp_path / "out/pytorch_model_fsdp_1", tmp_path / "second.safetensors")
    assert torch.equal(load_file(tmp_path / "second.safetensors")["weight"], second.weight)
