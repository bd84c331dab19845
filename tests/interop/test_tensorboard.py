"""TensorBoard's own reader judges our event files, and PyTorch's writer feeds our reader."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

EXAMPLE = Path(__file__).resolve().parents[2] / "resources/examples/zero2.json"


def losses_of(run, attempt):
    lines = (run / f"attempts/{attempt}/rank-0.jsonl").read_text().splitlines()
    return {event["step"]: event["loss"] for event in map(json.loads, lines) if event["type"] == "step"}


def test_tensorboard_reads_a_run_that_went_back(shardscope, tmp_path):
    run = tmp_path / "run"
    settings = ["steps=6", "save_interval=3", "model.n_embd=16", "tensorboard.enabled=true"]
    shardscope("train", EXAMPLE, "--out", run, *(f"--set={setting}" for setting in settings))
    back = run / "checkpoints/global_step3"
    shardscope("train", "--out", run, "--resume", back, "--set", "optimizer.params.lr=0.5", "--until", 5)

    reader = EventAccumulator(str(run / "tensorboard")).Reload()
    expected = {step: loss for step, loss in losses_of(run, 1).items() if step <= 3} | losses_of(run, 2)
    assert [scalar.step for scalar in reader.Scalars("train/loss")] == [1, 2, 3, 4, 5]
    assert [scalar.value for scalar in reader.Scalars("train/loss")] == pytest.approx(list(expected.values()))
    assert "train/learning_rate" in reader.Tags()["scalars"]


@pytest.mark.parametrize("as_tensors", [False, True])
def test_we_read_what_pytorch_writes(shardscope, tmp_path, as_tensors):
    with SummaryWriter(tmp_path / "runs/today") as writer:
        writer.add_text("arguments", "x" * 5_000_000)
        writer.add_scalar("train/loss", 4.0, 10, new_style=as_tensors)
        writer.add_scalar("train/loss", 1.25, 300, new_style=as_tensors)
        writer.add_scalar("eval/loss", 0.1, 300, new_style=True, double_precision=True)
    status = json.loads(shardscope("status", tmp_path, "--json").stdout)
    assert (status["step"], status["loss"], status["val_loss"]) == (300, 1.25, 0.1)
    assert status["foreign"] and not status["counts_samples"]


def test_deepspeeds_monitor_counts_samples(shardscope, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("Train/Samples/train_loss", 2.0, 4096)
    assert "Samples  4,096" in shardscope("status", tmp_path).stdout
