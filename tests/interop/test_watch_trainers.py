"""The callbacks record what the real Trainer and Lightning train, under each of their engines."""

import json
import subprocess

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import ds_jobs
import hf_oracle
import lightning
import lightning_oracle
import pytest
import torch
import torch.distributed as dist
import transformers


def require_weight_norms(package, run, tensors):
    got = package.layers(run)
    weights = {name: value for name, value in tensors.items() if not name.startswith("optimizer.")}
    assert sum(layer.elements for layer in got.layers) == sum(map(torch.numel, weights.values()))
    for layer in got.layers:
        own = torch.cat([value.flatten() for name, value in weights.items() if name.startswith(layer.layer + ".")])
        assert layer.weight_norm == pytest.approx(own.double().norm().item(), rel=1e-5)


def losses_of(run, rank):
    events = map(json.loads, (run / f"attempts/1/rank-{rank}.jsonl").read_text().splitlines())
    return [event["loss"] for event in events if event["type"] == "step"]


def train_twice(package, job):
    hf_oracle.run_on_cpu(job)
    results = []
    for watching in (False, True):
        arguments = transformers.TrainingArguments(
            job.case / "output", max_steps=10, gradient_accumulation_steps=2, logging_steps=1, save_strategy="no",
            optim="adamw_torch", disable_tqdm=True, dataloader_pin_memory=False, **hf_oracle.engine_arguments(job))
        model = hf_oracle.new_model(job.case, seed=0)
        trainer = transformers.Trainer(model, arguments, train_dataset=hf_oracle.samples(model))
        if watching:
            package.watch(trainer)
        trainer.train()
        results.append(hf_oracle.torch_state(trainer.model, trainer.optimizer) if job.fsdp or job.plain
                       else hf_oracle.deepspeed_state(trainer.model_wrapped))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    ds_jobs.keep((results[1], [entry["loss"] for entry in trainer.state.log_history[:-1]]), job.case / "expected.pt")


@pytest.mark.parametrize("engine", [{"plain": True}, {"stage": 2}, {"stage": 3}, {"fsdp": "SHARDED_STATE_DICT"}],
                         ids=str)
def test_the_trainer(package, tmp_path, engine):
    hf_oracle.write_config(tmp_path)
    ds_oracle.launch(2, train_twice, package, hf_oracle.Job(tmp_path, **engine))
    tensors, losses = torch.load(tmp_path / "expected.pt")
    run = tmp_path / "output/shardscope"
    status = package.status(run)
    assert (status.state, status.step, status.steps, status.alerts) == ("finished", 10, 10, [])
    require_weight_norms(package, run, tensors)
    means = [(first + second) / 2 for first, second in zip(losses_of(run, 0), losses_of(run, 1), strict=True)]
    assert means == pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp-full", "parallel-sharded"])
def test_lightning(package, tmp_path, strategy):
    callback = package.LightningCallback(run=tmp_path / "run", every=1)
    ds_oracle.launch(2, lightning_oracle.fit, lightning_oracle.Job(tmp_path, strategy), tmp_path / "saves", None,
                     callback)
    status = package.status(tmp_path / "run")
    assert (status.state, status.step, status.alerts) == ("finished", lightning_oracle.SAVED_STEP, [])
    assert status.checkpoint == str(next((tmp_path / "saves").iterdir())) and 3 < status.loss < 5
    require_weight_norms(package, tmp_path / "run", torch.load(tmp_path / "expected.pt")["tensors"])


def fit_until_stopped(package, folder, command):
    class Module(lightning_oracle.Module):
        def training_step(self, tokens):
            if self.global_step == 3 and dist.get_rank() == 0:
                subprocess.run([command, "stop", "--no-wait", folder / "shardscope"], check=True)
            self.log("own", 7.0)
            return super().training_step(tokens)

    lightning_oracle.choose_the_cpu()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", plugins=[lightning_oracle.StartedRanks()],
                                max_steps=20_000, min_epochs=1000, default_root_dir=folder, enable_progress_bar=False)
    package.watch(trainer)
    trainer.fit(Module(6, 2), torch.utils.data.DataLoader(torch.randint(37, (20_000, 8)), batch_size=2))


def test_lightning_saves_and_stops(package, build, tmp_path):
    ds_oracle.launch(2, fit_until_stopped, package, tmp_path, build / "bin/shardscope")
    report = package._session.call("run_report", {"run": str(tmp_path / "shardscope")})
    status = report["status"]
    assert status["state"] == "stopped" and torch.load(status["checkpoint"])["global_step"] == status["step"] < 5000
    assert next(curve for curve in report["curves"] if curve["name"] == "tag/own")["mean"][0] == 7
