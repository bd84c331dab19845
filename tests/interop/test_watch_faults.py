"""What goes wrong in a watched script is named, and what goes wrong in watching never reaches the script."""

import copy
import io
import json
import logging
import math
import os
import resource
import signal
import subprocess
import sys
import time

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import ds_jobs
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import ProcessException
from torch.utils._python_dispatch import TorchDispatchMode

FAULT_STEP = 27


def new_model():
    return ds_jobs.seeded(0, ds_oracle.Dense, {"model": "dense", "width": 16, "vocab": 37, "layers": 4, "frozen": 0})


def train(model, optimizer, steps, before_step=lambda step: None):
    for step in steps:
        before_step(step)
        loss = model(ds_jobs.tokens_of(step % 4))
        if optimizer is model:
            model.backward(loss)
            model.step()
            continue
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def wait_for(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def scale_gradient(factor):
    return lambda _module, _inputs, output: output.register_hook(lambda gradient: gradient * factor) and None


def train_with_fault(package, kind, fault, run):
    module = model = new_model()
    if kind == "fsdp2":
        for each in (*model.blocks, model):
            fully_shard(each)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if kind == "zero3":
        model = optimizer = ds_jobs.start(model, 3, "bf16", lr=3e-3)
    package.watch(model, optimizer, run=run,
                  on_alert='echo "$SHARDSCOPE_ALERT_STEP $SHARDSCOPE_ALERT_LAYER" >>"$SHARDSCOPE_RUN/told"')
    hooks = []

    def inject(step):
        while hooks:
            hooks.pop().remove()
        if step == FAULT_STEP and dist.get_rank() == 1:
            hook = {"nan": lambda *_: _[2] * math.nan, "spike": lambda *_: _[2] * 300,
                    "nan_gradient": scale_gradient(math.nan)}[fault]
            hooks.append(module.blocks[2][3].register_forward_hook(hook))

    train(model, optimizer, range(1, 41), inject)


@pytest.mark.parametrize(("kind", "fault", "code"), [
    ("fsdp2", "nan", "non_finite"), ("fsdp2", "nan_gradient", "non_finite"), ("fsdp2", "spike", "gradient_spike"),
    ("zero3", "nan", "non_finite"), ("zero3", "nan_gradient", "non_finite"),
])
def test_an_alert_names_the_step_and_the_layer(package, tmp_path, kind, fault, code):
    ds_jobs.launch(2, train_with_fault, package, kind, fault, tmp_path)
    assert [(alert.code, alert.step, alert.layer) for alert in package.status(tmp_path).alerts] == [
        (code, FAULT_STEP, "blocks.2")]
    told = wait_for(lambda: (tmp_path / "told").exists() and (tmp_path / "told").read_text())
    assert told == f"{FAULT_STEP} blocks.2\n"


def watched(package, run, **options):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return model, optimizer, package.watch(model, optimizer, run=run, **options)


def alone(job, *arguments):
    """The job gets a process of its own, as watching lasts until its end."""
    ds_jobs.launch(1, job, *arguments)


def with_large_weights(package, run):
    model, optimizer, _ = watched(package, run)
    train(model, optimizer, range(1, 41), lambda step: step == FAULT_STEP and model.blocks[1][3].weight.data.mul_(200))


def test_a_loss_spike_is_traced_to_the_first_layer_that_jumped(package, tmp_path):
    alone(with_large_weights, package, tmp_path)
    alert = package.status(tmp_path).alerts[0]
    assert (alert.code, alert.step, alert.layer) == ("loss_spike", FAULT_STEP, "blocks.1")


def events_of(run, kind, attempt=1):
    lines = (run / f"attempts/{attempt}/rank-0.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["type"] == kind]


def log_in_both_places(package, run):
    model, optimizer, watcher = watched(package, run)
    for step in range(1, 4):
        model(ds_jobs.tokens_of(step)).backward()
        running = torch.tensor(10.0 * step)
        watcher.log(before=running)
        running.zero_()
        optimizer.step()
        watcher.log({"a/b": step}, loss=step / 2, text="no number")
    torch.save(optimizer.state_dict(), run / "optimizer.pt")
    watcher.close()

    # The second start learns its step from the optimizer, which is loaded only after `watch`.
    model, optimizer, watcher = watched(package, run)
    optimizer.load_state_dict(torch.load(run / "optimizer.pt"))
    train(model, optimizer, range(2))


def test_logged_values_get_their_steps_and_a_resumed_script_counts_on(package, tmp_path):
    alone(log_in_both_places, package, tmp_path)
    report = package._session.call("run_report", {"run": str(tmp_path)})
    curves = {curve["name"]: dict(zip(curve["steps"], curve["mean"], strict=True)) for curve in report["curves"]}
    assert curves["tag/before"] == {1: 10, 2: 20, 3: 30} and curves["tag/a/b"] == {1: 1, 2: 2, 3: 3}
    assert list(curves["loss"]) == [1, 2, 3, 4, 5] and curves["loss"][3] == 1.5 and report["resumes"] == [3]
    assert [event["tokens"] for event in events_of(tmp_path, "step")] == [16] * 3
    assert [line["message"] for line in report["log"] if line["severity"] == "warning"] == [
        "text is not logged, as it is no number"]


def with_scaler(package, run):
    model, optimizer, _ = watched(package, run, every=1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for step in range(14):
        with torch.autocast("cpu", torch.float16):
            loss = model(ds_jobs.tokens_of(step))
        scaler.scale(loss).backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]) / scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.save((norm.item(), scaler.get_scale()), run / "expected.pt")


def test_a_grad_scaler_is_seen_through(package, tmp_path):
    alone(with_scaler, package, tmp_path)
    norm, scale = torch.load(tmp_path / "expected.pt")
    last = events_of(tmp_path, "step")[-1]
    assert scale < 2**20 and (last["grad_norm"], last["loss_scale"]) == (pytest.approx(norm, rel=1e-5), scale)
    assert math.hypot(*(layer.gradient_norm for layer in package.layers(tmp_path).layers)) == pytest.approx(norm,
                                                                                                            rel=1e-5)
    assert package.status(tmp_path).alerts == []


def under_hardship(package, run, hardship):
    from shardscope._watch import sample

    plain = new_model()
    train(plain, torch.optim.AdamW(plain.parameters(), lr=3e-3), range(60))
    if hardship == "no folder":
        run.write_text("a file is in the way")
    model, optimizer, watcher = watched(package, run, every=2)
    if hardship == "our fault":
        sample.Sums.add = lambda *_: 1 / 0
    complaints = []
    logging.getLogger("shardscope").addFilter(complaints.append)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if hardship == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    train(model, optimizer, range(40))
    if hardship == "full disk":
        wait_for(lambda: complaints)
        time.sleep(0.5)  # The warning, too, should meet the full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(model, optimizer, range(40, 60))
    watcher.log(loss=1)
    assert all(torch.equal(*pair) for pair in zip(plain.parameters(), model.parameters(), strict=True))


@pytest.mark.parametrize("hardship", ["full disk", "our fault", "no folder"])
def test_training_goes_on(package, tmp_path, hardship):
    alone(under_hardship, package, tmp_path / "run", hardship)
    if hardship != "no folder":
        report = package._session.call("run_report", {"run": str(tmp_path / "run")})
        assert (report["status"]["state"], report["status"]["step"]) == ("finished", 60)
        assert any("training goes on" in line["message"] for line in report["log"])


def copy_and_pickle(package, run):
    model, optimizer, _ = watched(package, run)
    train(model, optimizer, range(1))
    copy.deepcopy(model)(ds_jobs.tokens_of(0)).backward()
    torch.save(model, whole := io.BytesIO())
    assert b"shardscope._watch" not in whole.getvalue()
    torch.load(io.BytesIO(whole.getvalue()), weights_only=False)(ds_jobs.tokens_of(0)).backward()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    train(compiled, optimizer, range(2))


def test_a_watched_model_can_be_copied_pickled_and_compiled(package, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    alone(copy_and_pickle, package, tmp_path)
    assert [event["step"] for event in events_of(tmp_path, "step")] == [1, 2, 3] and not events_of(tmp_path, "log")


class Calls(TorchDispatchMode):
    """Notes the operations that read a number, which on a GPU would wait for it, and the collectives."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if any(part in str(function) for part in ("_local_scalar_dense", "c10d", "nonzero", "equal")):
            self.names.append(str(function))
        return function(*arguments, **keywords or {})


def count_calls(package, run):
    counts = []
    for watching in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(new_model())
        optimizer = torch.optim.AdamW(model.parameters())
        if watching:
            package.watch(model, optimizer, run=run)
        train(model, optimizer, range(3))
        with Calls() as unsampled:
            train(model, optimizer, range(5))
        with Calls() as sampled:
            train(model, optimizer, range(5))
        counts.append((unsampled.names, [name for name in sampled.names if "c10d" in name]))
    assert counts[0] == counts[1] and counts[0][1]


def test_watching_adds_no_collective_and_reads_no_number_between_samples(package, tmp_path):
    ds_jobs.launch(2, count_calls, package, tmp_path)


def end_badly(package, run, how):
    model, optimizer, _ = watched(package, run)
    train(model, optimizer, range(3))
    if how == "exit":
        sys.exit(3)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("bad batch")


@pytest.mark.parametrize(("how", "said"), [("raise", "ValueError: bad batch"), ("exit", "exit(3)"), ("kill", "died")])
def test_a_script_that_something_else_launched_shows_its_end(package, tmp_path, how, said):
    with pytest.raises(ProcessException):
        alone(end_badly, package, tmp_path, how)
    status = package.status(tmp_path)
    assert status.state == "failed" and said in status.message


def until_stopped(package, kind, run, command):
    model = new_model()
    if kind == "zero2":
        model = optimizer = ds_jobs.start(model, 2)
    else:
        optimizer = torch.optim.AdamW(fully_shard(model).parameters())
    package.watch(model, optimizer, run=run)

    def ask_once(step):
        if step == 5 and dist.get_rank() == 0:
            subprocess.run([command, "stop", "--no-wait", run], check=True)
        time.sleep(0.01 * dist.get_rank())

    train(model, optimizer, range(10_000), ask_once)


@pytest.mark.parametrize("kind", ["fsdp2", "zero2"])
def test_stop_saves_a_script_that_has_no_save_of_its_own(package, build, tmp_path, kind):
    ds_jobs.launch(3, until_stopped, package, kind, tmp_path, build / "bin/shardscope")
    status = package.status(tmp_path)
    assert status.state == "stopped" and {rank.step for rank in status.rank_status} == {status.step + 1}
    saved = package.verify(status.checkpoint, deep=True)
    assert saved and saved.step == status.step
