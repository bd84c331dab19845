"""Each family goes from transformers to Megatron and back, and both must compute and train alike."""

import json
import shutil
from dataclasses import replace

import ds_oracle
import hf_oracle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron_models import ADAM, CONFIGS, adamw_for, assert_near, flags_of, load, logits_of, loss_of, new_model
from megatron_oracle import Job, launch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

EXPERTS = "--moe-token-dispatcher-type alltoall"
# Each family gets the format and the degrees of its first run under Megatron, and then those of its second.
LAYOUTS = {
    "llama": ("megatron --tp 2", "megatron-torch --pp 2 --transformer-impl local"),
    "mistral": ("megatron-torch --tp 2", "megatron"),
    "qwen2": ("megatron --pp 2", "megatron-torch --pp 2 --transformer-impl local"),
    "qwen3": ("megatron-torch --pp 2 --partition 0,1,2,3", "megatron --tp 2"),
    "qwen3_moe": ("megatron --ep 2", "megatron-torch --ep 2 --transformer-impl local"),
    "mixtral": ("megatron-torch --ep 2", "megatron --pp 2"),
    "deepseek_v3": ("megatron --ep 2", "megatron-torch --pp 2 --transformer-impl local"),
    "gpt2": ("megatron-torch --tp 2", "megatron --pp 2"),
}


def train_in_megatron(shardscope, source, layout, out, *options, flags="", **job):
    done = shardscope("reshape", source, out / "start", "--json", "--format", *layout.split(), *options)
    degrees = json.loads(done.stdout)["topology"]
    flags += " " + flags_of(done)
    if "--num-experts" in flags:
        flags += f" {EXPERTS} {'--sequence-parallel' * (degrees['tp'] > 1)}"
    launch(degrees["dp"] * degrees["tp"] * degrees["pp"],
           Job(f"--use-distributed-optimizer {ADAM} {flags} --load {out / 'start'}", out=out, **job))


def assert_same_logits(model, file):
    """Only the first data-parallel rank's rows are saved."""
    expected = torch.load(file, weights_only=True)
    assert_near(logits_of(model)[:len(expected)], expected)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def take_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model, step).backward()
    optimizer.step()


@pytest.mark.parametrize("family", CONFIGS)
def test_a_run_moves_between_the_frameworks(shardscope, tmp_path, family):
    first, second = tmp_path / "first", tmp_path / "second"
    original = new_model(family, **CONFIGS[family])
    original.save_pretrained(tmp_path / "original")
    train_in_megatron(shardscope, tmp_path / "original", LAYOUTS[family][0], first, steps=3, saves_twice=True)
    assert_same_logits(original, first / "before.pt")
    shardscope("diff", first / "start", tmp_path / "original")

    # Megatron's own save has no config.json, so the model follows from its args.
    shardscope("merge", first / "saved", tmp_path / "trained")
    trained = load(tmp_path / "trained")
    assert type(trained) is type(original) and trained.config.vocab_size == original.config.vocab_size
    assert_same_logits(trained, first / "after.pt")
    shardscope("diff", tmp_path / "trained", first / "saved", "--weights-only")
    shardscope("diff", tmp_path / "original", first / "saved", "--weights-only", status=1)

    shardscope("reshape", first / "saved/iter_0000002", tmp_path / "dcp", "--format", "dcp")
    optimizer = adamw_for(original)
    state = state_of(original, optimizer)
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    set_state_dict(original, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    take_step(original, optimizer, 2)
    assert_near(original.state_dict(), trained.state_dict())

    dcp.save(state_of(original, optimizer) | {"step": 3}, checkpoint_id=tmp_path / "back")
    train_in_megatron(shardscope, tmp_path / "back", LAYOUTS[family][1], second, "--model", tmp_path / "original",
                      steps=1)
    take_step(original, optimizer, 3)
    shardscope("merge", second / "saved", tmp_path / "last", "--model", tmp_path / "original")
    assert_near(load(tmp_path / "last").state_dict(), original.state_dict())


def test_latent_attention_and_experts_are_cut_for_tensor_ranks(shardscope, tmp_path):
    model = new_model("deepseek_v3", **CONFIGS["deepseek_v3"])
    model.save_pretrained(tmp_path / "original")
    train_in_megatron(shardscope, tmp_path / "original", "megatron-torch --tp 2 --transformer-impl local", tmp_path,
                      steps=1)
    assert_same_logits(model, tmp_path / "before.pt")
    shardscope("diff", tmp_path / "start", tmp_path / "original")


def step_in_deepspeed(folder, stage):
    model = load(folder / "original").train()
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_allow_untested_optimizer": True,
              "zero_optimization": {"stage": stage} | hf_oracle.BUCKETS}
    engine, *_ = hf_oracle.deepspeed.initialize(model=model, optimizer=adamw_for(model), config=config)
    engine.load_checkpoint(folder / "zero")
    for step in (engine.global_steps, engine.global_steps + 1):
        engine.backward(loss_of(engine, step))
        engine.step()
        engine.save_checkpoint(folder / "stepped")


def test_a_run_moves_to_deepspeed_and_back(shardscope, tmp_path):
    new_model("llama", **CONFIGS["llama"]).save_pretrained(tmp_path / "original")
    first, second = tmp_path / "first", tmp_path / "second"
    train_in_megatron(shardscope, tmp_path / "original", "megatron --tp 2", first, steps=3, saves_twice=True)
    shardscope("reshape", first / "saved/iter_0000002", tmp_path / "zero", "--format", "deepspeed", "--dp", 2,
               "--zero-stage", 3)
    ds_oracle.launch(2, step_in_deepspeed, tmp_path, 3)
    near = ("--atol", 1e-5)
    shardscope("diff", first / "saved", tmp_path / "stepped/global_step3", *near)

    # With a checkpoint of the loading run, that run's command line stays as it is.
    shardscope("reshape", tmp_path / "stepped/global_step3", second / "start", "--like", first / "saved")
    flags = flags_of(
        shardscope(
            "reshape",
            tmp_path / "original",
            tmp_path / "unused",
            "--format",
            "megatron",
            "--tp",
            2,
            "--dry-run",
            "--json",
        )
    )
    launch(2, Job(f"--use-distributed-optimizer {ADAM} {flags} --load {second / 'start'}", 1, second))
    shardscope("diff", second / "saved", tmp_path / "stepped/global_step4", *near)


@pytest.mark.parametrize(
    "engine", [dict(stage=2, precision="bf16"), dict(fsdp="SHARDED_STATE_DICT")], ids=["zero", "fsdp"]
)
def test_the_trainers_run_comes_back_from_megatron_as_it_was(shardscope, tmp_path, engine):
    job = hf_oracle.Job(tmp_path / "case", **engine)
    checkpoint = hf_oracle.save(job)
    train_in_megatron(shardscope, checkpoint, "megatron --dp 1 --pp 2", tmp_path, "--model", job.case,
                      flags="--lr-decay-style linear --lr-decay-iters 6 --override-ckpt-iteration 3")
    shardscope("reshape", tmp_path / "saved", tmp_path / "checkpoint-3", "--like", checkpoint)
    for file in checkpoint.glob("rng_state*"):
        shutil.copy(file, tmp_path / "checkpoint-3")
    hf_oracle.resume_in_trainer(replace(job, folder=tmp_path / "checkpoint-3"))
