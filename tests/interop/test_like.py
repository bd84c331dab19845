"""`reshape --like` and `--precision` give what the real run that saved the example loads."""

import json

import deepspeed
import ds_oracle
import hf_oracle
import pytest
import torch
import torch.distributed as dist
from hf_oracle import Job
from safetensors.torch import load_file, save_file
from torch import nn

# No family describes this model.
OLMO = {"family": "olmo2"}


@pytest.fixture(scope="module")
def zero3(tmp_path_factory):
    case = tmp_path_factory.mktemp("zero3")
    return case, hf_oracle.save(Job(case, stage=3, model=OLMO))


@pytest.mark.parametrize("run", [{"ranks": 3, "stage": 1, "precision": "bf16"}, {"fsdp": "SHARDED_STATE_DICT"}])
def test_the_trainer_resumes_what_is_like_its_own_save(shardscope, zero3, tmp_path, run):
    case, checkpoint = zero3
    example = hf_oracle.save(Job(tmp_path / "example", model=OLMO, **run))
    shardscope("reshape", checkpoint, tmp_path / "out", "--like", example)
    hf_oracle.resume_in_trainer(Job(case, tmp_path / "out", **run))


def test_an_example_names_moments_that_were_saved_by_position(shardscope, zero3, tmp_path):
    plain = hf_oracle.save(Job(tmp_path, plain=True, ranks=1, model=OLMO))
    assert "--like" in shardscope("reshape", plain, tmp_path / "out", "--format", "deepspeed", "--zero-stage", 3,
                                  status=2).stderr
    shardscope("reshape", plain, tmp_path / "out", "--like", zero3[1])
    hf_oracle.resume_in_trainer(Job(tmp_path, tmp_path / "out", stage=3))


class Net(nn.Module):
    """Its layers have one shape, so nothing but their names tells a wrong order."""

    def __init__(self):
        super().__init__()
        self.zeta, self.alpha, self.frozen, self.twin = (nn.Linear(6, 6) for _ in range(4))
        self.twin.weight = self.zeta.weight
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.twin(self.frozen(self.alpha(self.zeta(x)))).float().square().mean()


def start(seed, stage, precision, wrapped, two_groups):
    torch.manual_seed(seed)
    model = nn.Sequential(Net()) if wrapped else Net()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in reversed(trained) if p.dim() == 2]},
              {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0}] if two_groups else trained
    optimizer = torch.optim.AdamW(groups, lr=0.01 * (seed + 1), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    zero = {"stage": stage, "round_robin_gradients": two_groups, "sub_group_size": 20 if two_groups else 10**9}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero | hf_oracle.BUCKETS,
              "bf16": {"enabled": precision == "bf16"},
              "fp16": {"enabled": precision == "fp16", "initial_scale_power": 4}}
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def step(engine):
    engine.backward(engine(torch.ones(1, 6, dtype=next(engine.parameters()).dtype)))
    engine.step()


def live(engine):
    return {name.replace("0.", ""): value for name, value in hf_oracle.deepspeed_state(engine).items()}


def save(folder, seed, steps, run):
    engine = start(seed, *run)
    for _ in range(steps):
        step(engine)
    engine.save_checkpoint(folder)
    values = live(engine)
    if dist.get_rank() == 0:
        save_file(values, folder.with_suffix(".safetensors"))


def resume(folder, expected, run, rate, decays):
    engine = start(5, *run)
    assert engine.load_checkpoint(folder)[0]
    want = load_file(expected)
    torch.testing.assert_close({name: live(engine)[name] for name in want}, want, rtol=0, atol=0)
    if run[0] < 3:
        for name, parameter in engine.module.named_parameters():
            assert not parameter.requires_grad or torch.equal(parameter, want[name.removeprefix("0.")].to(parameter))
    assert engine.optimizer.dynamic_loss_scale == (run[1] == "fp16")
    groups = engine.optimizer.optimizer.param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(pytest.approx(rate), d) for d in decays]
    step(engine)


SOURCE = (2, "bf16", False, False)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("net") / "source"
    ds_oracle.launch(2, save, folder, 0, 3, SOURCE)
    return folder


@pytest.mark.parametrize("run", [(2, "fp32", True, True), (3, "bf16", False, True)])
def test_a_script_loads_its_own_names_groups_and_order(shardscope, source, tmp_path, run):
    ds_oracle.launch(3, save, tmp_path / "example", 1, 1, run)
    done = shardscope("reshape", source, tmp_path / "out", "--like", tmp_path / "example")
    assert "weight_decay from 0.1 to 0" in done.stderr
    ds_oracle.launch(3, resume, tmp_path / "out", source.with_suffix(".safetensors"), run, 0.01 / 4, [0.1, 0])


def test_weights_alone_take_the_examples_hyperparameters(shardscope, source, tmp_path):
    weights = Net().state_dict()
    save_file({name: value.clone() for name, value in weights.items()}, tmp_path / "weights.safetensors")
    shardscope("reshape", tmp_path / "weights.safetensors", tmp_path / "out", "--like", source, "--set", "eps=1e-6")
    reply = json.loads(shardscope("inspect", tmp_path / "out", "--json").stdout)
    settings = reply["groups"][0]["hyperparameters"]
    assert (settings["lr"], settings["eps"], reply["flavour"]) == (0.01, 1e-6, "ZeRO-2, bfloat16")
    save_file({name: value for name, value in weights.items() if name[:4] in ("zeta", "alph") or name == "twin.bias"},
              tmp_path / "expected")
    ds_oracle.launch(2, resume, tmp_path / "out", tmp_path / "expected", SOURCE, 0.01, [0.1])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_resumes_in_another_precision(shardscope, source, tmp_path, precision):
    assert f"precision: {precision}" in shardscope("reshape", source, tmp_path / "out", "--precision", precision).stdout
    ds_oracle.launch(2, resume, tmp_path / "out", source.with_suffix(".safetensors"), (2, precision, False, False),
                     0.01 / 4, [0.1])


def test_an_example_of_another_model_is_refused(shardscope, source, zero3, tmp_path):
    assert "of another model" in shardscope("reshape", source, tmp_path / "out", "--like", zero3[1], status=2).stderr
    assert "--like: " in shardscope("reshape", source, tmp_path / "out", "--like", tmp_path / "none", status=2).stderr
    assert "bf16 or fp16" in shardscope("reshape", source, tmp_path / "out", "--precision", "fp8", status=2).stderr
