"""A DeepSpeed script trains alike on our engine, and each resumes the other's checkpoints."""

import argparse
import importlib

import ds_oracle
import numpy
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from script_models import config_of, loss_of, new_model, optimizer_for, scheduler_for, train, weights_of
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")
NEAR, SAME = dict(atol=1e-5, rtol=0), dict(atol=0, rtol=0)


@pytest.fixture(scope="module")
def ours(package):
    return importlib.import_module("shardscope.torch")


def start(library, name, stage, seed=0):
    model = new_model(name, seed)
    config = config_of(stage, zero_allow_untested_optimizer=True)
    del config["optimizer"]
    return library.initialize(model=model, optimizer=optimizer_for(model), lr_scheduler=scheduler_for, config=config)[0]


def follow_deepspeed(ours, name, stage, folder):
    libraries, losses = {"ours": ours, "theirs": ds_oracle.deepspeed}, {}
    for label, library in libraries.items():
        engine = start(library, name, stage)
        first = train(engine, 2)
        engine.save_checkpoint(folder / label, client_state={"epoch": 7, "seen": torch.arange(3)})
        losses[label] = torch.cat([first, train(engine, 5)])
    assert_close(losses["ours"], losses["theirs"], **NEAR)
    for label, other in (("ours", "theirs"), ("theirs", "ours")):
        # A frozen weight must come from the checkpoint too.
        engine = start(libraries[label], name, stage, seed=1)
        _, client = engine.load_checkpoint(folder / other)
        assert (client["epoch"], client["seen"].tolist(), engine.global_steps) == (7, [0, 1, 2], 2)
        assert_close(train(engine, 5), losses[other][4:], **NEAR)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("name", ["llama", "qwen3", "mixtral", "bert", "convolutional", "lora"])
def test_losses_follow_deepspeeds_and_each_resumes_the_other(ours, shardscope, tmp_path, name, stage):
    ds_oracle.launch(2, follow_deepspeed, ours, name, stage, tmp_path)
    shardscope("verify", tmp_path / "ours", "--deep")


def follow_pytorch(ours, name):
    model = new_model(name)
    optimizer = optimizer_for(model)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=8)
    ranks = dist.get_world_size()
    for step in range(4):
        for each in model.parameters():
            each.grad = torch.zeros_like(each) if each.requires_grad else None
        for batch in (2 * step, 2 * step + 1):
            for rank in range(ranks):
                (loss_of(model, batch, rank) / (2 * ranks)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    for stage in range(4):
        # The ranks start apart, and rank 0 wins.
        own = new_model(name, dist.get_rank())
        engine, *_ = ours.initialize(
            model=own,
            optimizer=optimizer_for(own),
            config=config_of(stage),
            lr_scheduler=lambda given: torch.optim.lr_scheduler.OneCycleLR(given, 0.01, total_steps=8),
        )
        train(engine, 4)
        engine.destroy()
        assert_close(dict(own.named_parameters()), dict(model.named_parameters()), **NEAR)


@pytest.mark.parametrize("name", ["awkward", "reentrant"])
def test_awkward_models_train_as_in_plain_pytorch(ours, name):
    ds_oracle.launch(3, follow_pytorch, ours, name)


def use_own_collectives(ours, store):
    rank = dist.get_rank()
    compressing = {"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 2}}}
    cases = [config_of(stage) for stage in range(4)] + [config_of(0, **compressing)]
    expected = [train(ours.initialize(model=new_model("llama"), config=config)[0], 4) for config in cases]
    dist.destroy_process_group()
    dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
    dist.init_process_group("other", f"file://{store}", rank=rank, world_size=2)
    for config, losses in zip(cases, expected, strict=True):
        assert_close(train(ours.initialize(model=new_model("llama"), config=config)[0], 4), losses, **NEAR)


def test_another_back_end_gets_the_calls_that_nccl_would(ours, tmp_path):
    ds_oracle.launch(2, use_own_collectives, ours, tmp_path / "store")


def resume_exactly(ours, config, folder):
    def run(engine, until):
        # Nothing seeds the dropout here, so the checkpoint has to bring the random state.
        while engine.global_steps < until:
            tokens = torch.randint(37, (2, 9))
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
        return weights_of(engine)

    engine, optimizer, *_ = ours.initialize(model=new_model("bert"), config=config)
    torch.manual_seed(dist.get_rank())
    run(engine, 5)
    client = {"args": argparse.Namespace(rate=0.1), "numpy": numpy.random.get_state()}
    engine.save_checkpoint(folder, "a tag é", client, background=True)
    expected = run(engine, 9)
    engine.wait_for_checkpoint()
    again, second, *_ = ours.initialize(model=new_model("bert", 1), config=config)
    path, loaded = again.load_checkpoint(folder)
    assert (path, loaded["args"].rate) == (str(folder / "a tag é"), 0.1)
    assert (loaded["numpy"][1] == client["numpy"][1]).all()
    assert_close(run(again, 9), expected, **SAME)
    assert second.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


WARMUP = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 20}}


@pytest.mark.parametrize("kind, stage, keys", [
    ("AdamW", 3, {"bf16": {"enabled": True}}), ("Adam", 2, {"fp16": {"enabled": True, "initial_scale_power": 18}}),
    ("Lamb", 1, {}), ("OneBitAdam", 1, {}), ("OneBitLamb", 0, {}), ("ZeroOneAdam", 0, {})])
def test_a_background_save_resumes_bit_for_bit(ours, tmp_path, kind, stage, keys):
    optimizer = {"type": kind, "params": {"lr": 1e-3, "freeze_step": 3, "var_freeze_step": 3},
                 "param_groups": [{"params": "*.bias", "weight_decay": 0}]}
    ds_oracle.launch(2, resume_exactly, ours, config_of(stage, optimizer=optimizer, scheduler=WARMUP, **keys), tmp_path)


def train_and_save(ours, name, folder):
    engine, *_ = ours.initialize(model=new_model(name), config=config_of(3))
    train(engine, 2)
    engine.save_checkpoint(folder / "saved", exclude_frozen_parameters=name == "lora")
    engine.save_16bit_model(folder)
    engine.load_checkpoint(folder / "saved", load_module_strict=name != "lora")


@pytest.mark.parametrize("name", ["qwen3", "lora"])
def test_a_merged_checkpoint_loads_in_transformers(ours, shardscope, tmp_path, name):
    ds_oracle.launch(2, train_and_save, ours, name, tmp_path)
    shardscope("merge", tmp_path / "saved", tmp_path / "merged")
    if name == "lora":
        model = peft.PeftModel.from_pretrained(new_model("lora").unload(), tmp_path / "merged")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(model.state_dict(), torch.load(tmp_path / "pytorch_model.bin"), **SAME)
