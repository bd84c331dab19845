"""`shardscope run` starts real scripts through torchrun and DeepSpeed's launcher. Ranks talk over loopback."""

import json
import socket
import sys
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, script, *arguments):
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr", "127.0.0.1",
            "--master-port", free_port(), SCRIPTS / script, *arguments]


@pytest.fixture
def run(package, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"PYTHONPATH": build / "python", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1,
                        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": 1, "MY_TOKEN": "hunter2-secret"}.items():
        monkeypatch.setenv(name, str(value))
    yield (folder := tmp_path / "my run é")
    package.stop(folder, force=True)
    assert not [file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def status_when(package, run, condition):
    deadline = time.monotonic() + 240
    while not condition(status := package.status(run)):
        assert status.state == "running" and time.monotonic() < deadline, (status, package.logs(run))
        time.sleep(0.1)
    return status


def test_a_ddp_script_is_watched_saved_and_stopped(shardscope, package, run, tmp_path):
    shardscope("run", "--out", run, "--detach", "--", *torchrun(2, "ddp_script.py", "hang"))
    status = status_when(package, run, lambda status: status.step > 20)
    assert (status.description, status.ranks, status.activity) == ("Sequential, AdamW, DDP", 2, "training")
    saved = shardscope("save", run).stdout.strip()
    assert package.verify(saved) and package.status(run).checkpoint == saved

    (tmp_path / "hang").touch()
    status = status_when(package, run, lambda status: status.activity == "stalled")
    assert [(rank.phase, rank.blamed) for rank in status.rank_status] == [("backward", False), ("data", True)]
    printed = shardscope("status", run).stdout
    assert "rank 1 on" in printed and "is behind" in printed and "in load_batch" in printed
    (tmp_path / "hang").unlink()

    status = package.stop(run)
    assert (status.state, status.exit_status, status.alerts) == ("stopped", 0, [])
    assert status.checkpoint.endswith(f"step-{status.step}.pt")
    first = Path(saved).stem.removeprefix("step-")
    for rank in range(2):
        assert shardscope("logs", run, "--rank", rank).stdout.splitlines()[-3:] == [
            f"hello from rank {rank}", f"saving at {first}", f"saving at {status.step}"]
    report = package._session.call("run_report", {"run": str(run)})
    assert all(rank[phase] > 0 for rank in report["ranks"] for phase in ("data", "forward", "backward", "optimizer"))
    assert {"loss", "lr", "grad_norm", "samples_per_second", "host_memory"} <= {each["name"]
                                                                                for each in report["curves"]}


def test_a_deepspeed_script_restarts_and_goes_on_with_other_ranks(shardscope, package, run, tmp_path):
    done = shardscope("run", "--out", run, "--checkpoints", "saves", "--restarts", 1, "--json", "--",
                      *torchrun(2, "deepspeed_script.py", 12, 10))
    status = json.loads(done.stdout)
    assert (status["state"], status["step"], status["restarts"], status["alerts"]) == ("finished", 12, 1, [])
    assert json.loads((run / "attempts/2/attempt.json").read_text())["resume"] == str(tmp_path / "saves/global_step8")

    # The last checkpoint is lost, so one rank takes those steps again, and must come to the same loss.
    next((tmp_path / "saves/global_step12").glob("*optim_states.pt")).unlink()
    assert [alert.code for alert in package.status(run).alerts] == ["damaged_checkpoint"]
    again = package.run([Path(sys.executable).with_name("deepspeed"), "--num_accelerators", "1", "--master_addr",
                         "127.0.0.1", f"--master_port={free_port()}", SCRIPTS / "deepspeed_script.py", "12", "-1"],
                        out=run)
    assert (again.state, again.ranks, again.loss) == ("finished", 1, pytest.approx(status["loss"], rel=1e-5))
    assert "ended after step 12" in package.logs(run, rank=0)
    assert package.inspect(run / "attempts/3/resharded").topology.dp == 1


def test_a_trainer_script_stops_with_a_checkpoint_that_the_next_attempt_gets(shardscope, package, run, tmp_path):
    shardscope("run", "--out", run, "--detach", "--", *torchrun(2, "trainer_script.py", 10**5))
    status_when(package, run, lambda status: status.step > 10)
    status = package.stop(run)
    assert (status.state, status.steps, status.description) == ("stopped", 10**5, "LlamaForCausalLM, AdamW, DDP")
    assert status.checkpoint == str(tmp_path / f"output/checkpoint-{status.step}")
    assert json.loads(shardscope("run", "--out", run, "--dry-run", "--json").stdout)["resume"] == status.checkpoint
    assert [layer.layer for layer in package.layers(run).layers] == [
        "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
