"""Scripts are launched in several ways, and do things that would silently spoil their training."""

import importlib
import json
import shutil
import subprocess
import sys

import ds_oracle
import pytest
import torch
import torch.distributed as dist
from script_models import config_of, loss_of, new_model, train, weights_of
from test_run_scripts import SCRIPTS, run, torchrun  # noqa: F401 (It is a fixture.)
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
MPIRUN = """mpirun --allow-run-as-root --oversubscribe -np 2 --mca plm isolated --mca oob_tcp_if_include lo
    --mca btl self,vader""".split()


@pytest.fixture(scope="module")
def ours(package):
    return importlib.import_module("shardscope.torch")


def test_torchrun_and_mpirun_agree_and_the_console_follows(shardscope, package, run, tmp_path):  # noqa: F811
    config = {"train_batch_size": 8, "optimizer": {"type": "OneBitAdam", "params": {"lr": 0.01, "freeze_step": 5}},
              "checkpoint": {"writer": {"decoupled": True}}}
    (tmp_path / "config.json").write_text("\ufeff// A comment.\r\n" + json.dumps(config))
    flags = ["--deepspeed_config", "config.json", "--save"]
    shardscope("run", "--out", run, "--", *torchrun(2, "engine_script.py", *flags, "first"))
    subprocess.run([*MPIRUN, sys.executable, SCRIPTS / "engine_script.py", *flags, "second"], check=True, timeout=300)
    shardscope("diff", "first", "second")
    status = package.status(run)
    assert (status.state, status.step, status.description) == ("finished", 24, "Sequential, OneBitAdam, ZeRO-0")
    events = [json.loads(line) for line in (run / "attempts/1/rank-0.jsonl").read_text().splitlines()]
    assert not [event for event in events if event["type"] == "log"]
    assert {event["type"] for event in events} >= {"step", "freeze", "compression", "memory", "checkpoint"}
    steps = [event for event in events if event["type"] == "step"]
    assert steps[-1]["compressed"] and steps[-1]["loss"] < steps[0]["loss"] / 2
    assert [layer.layer for layer in package.layers(run).layers] == ["0", "2"]


def test_another_pytorch_gets_a_message(build, tmp_path):
    shutil.copytree(build / "python", tmp_path / "python", symlinks=True)
    (release := tmp_path / "python/shardscope/_torch_release.py").unlink()
    release.write_text('TORCH, CUDA, PYTHON = "2.11.1", "", "3.11"')
    done = subprocess.run([sys.executable, "-B", "-c", "import shardscope.torch"], cwd=tmp_path / "python",
                          capture_output=True, text=True)
    assert done.returncode == 1 and "built for PyTorch 2.11.1 for CPUs" in done.stderr and "pip install" in done.stderr


def make_mistakes(ours, package, folder):
    def refused(pattern):
        return pytest.raises(package.Error, match=pattern)

    def start(stage=2, **keys):
        return ours.initialize(model=new_model("llama"), config=config_of(stage, **keys))[0]

    model = new_model("llama")
    with refused("no SGD"):
        ours.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config_of(2))
    with refused("train_batch_size.*auto"):
        start(train_batch_size="auto")
    with refused("gradient_cliping"):
        start(gradient_cliping=1)
    with pytest.raises(RuntimeError, match="give the loss to the engine"):
        loss_of(engine := start(), 0).backward()
    with refused("given other memory"):
        train(start().double(), 1)
    with refused("cannot be trained now"):
        train(ours.initialize(model=new_model("lora"), config=config_of(2))[0].requires_grad_(True), 1)
    with pytest.raises(RuntimeError, match="engine.gathered"):
        print(start(3).module.model.layers[0].mlp.up_proj.weight.sum())
    with refused("no plain name"):
        engine.save_checkpoint(folder, "../outside")
    assert engine.load_checkpoint(folder / "absent") == (None, None)
    engine.save_checkpoint(folder / "odd", client_state={"call": print})
    with refused("nothing in a checkpoint is executed"):
        engine.load_checkpoint(folder / "odd")
    with torch.no_grad():
        engine.module.lm_head.weight[-1] = torch.nan
    with refused("not saved"):
        engine.save_checkpoint(folder / "nan")
    assert not (folder / "nan/latest").exists()


def test_mistakes_are_named(ours, package, tmp_path):
    ds_oracle.launch(2, make_mistakes, ours, package, tmp_path)


def change_weights(ours):
    for stage in (2, 3):
        config = config_of(stage, bf16={"enabled": True}, optimizer={"type": "AdamW", "params": {"lr": 1e-6}})
        engine, *_ = ours.initialize(model=new_model("lora"), config=config)
        wanted = new_model("lora", 1).bfloat16().state_dict()
        with engine.gathered() as model:
            model.load_state_dict(wanted)
        train(engine, 1)
        torch.testing.assert_close(weights_of(engine), wanted, atol=1e-5, rtol=0)
        with torch.inference_mode():
            assert engine.generate(input_ids=torch.tensor([[1, 2]]), max_new_tokens=3).shape == (1, 5)
        train(engine, 2)


def test_weights_that_a_script_loads_outlast_the_next_step(ours):
    ds_oracle.launch(2, change_weights, ours)


def skip_a_layer(ours, package):
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    engine, *_ = ours.initialize(model=layers, config=config_of(3), blocks=[])
    for _ in range(2):
        engine.backward(layers[dist.get_rank()](torch.ones(8)).sum())
        engine.step()
    ours.initialize(model=layers, config=config_of(3))
    with pytest.raises(package.Error, match="same blocks in the same order"):
        layers[dist.get_rank()](torch.ones(8))


def test_ranks_that_call_different_blocks_get_no_mixture_of_them(ours, package):
    ds_oracle.launch(2, skip_a_layer, ours, package)
