"""The GPU checks, on a finished build. tests/gpu/run builds and then starts this."""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "bench"))
import kernel_peers

SKIP_STATUS = 77
TRAJECTORIES = Path(__file__).resolve().parents[1] / "data/onebit"
TIMED_ELEMENTS = 2**29

# Ranks talk only within this machine.
ENVIRONMENT = {
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMP_NUM_THREADS": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
}

# NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
OWN_HOST = """#!/bin/sh
if [ "$1" = --devices ]; then echo "$CLAIMED_DEVICES"; exit; fi
export NCCL_HOSTID="rank-$OMPI_COMM_WORLD_RANK" NCCL_MNNVL_ENABLE=0 NCCL_NVLS_ENABLE=0
exec "$RANK_PROGRAM" "$@"
"""

CONFIG = {
    "model": {"model_type": "gpt2", "n_layer": 2, "n_embd": 48, "n_head": 3, "n_positions": 163, "vocab_size": 131},
    "data": {"train": "text.txt", "sequence_length": 160, "validation_sequences": 4},
    "steps": 12,
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1,
    "diagnostics_interval": 3,
    "timeout_seconds": 90,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "eps": 1e-6, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 3, "warmup_type": "linear"}},
    "zero_optimization": {"reduce_bucket_size": 10000, "stage3_param_persistence_threshold": 100},
}
BF16 = ["bf16.enabled=true"]
FP16 = ["fp16.enabled=true", "fp16.initial_scale_power=8"]
DROPOUT = ["model.resid_pdrop=0.1", "model.attn_pdrop=0.1", "activation_checkpointing=true"]
EXPERTS = ["moe.num_experts=4", "moe.top_k=2", "moe.ep_size=2", "zero_optimization.stage=2"]
ONE_BIT_ADAM = ["optimizer.type=OneBitAdam", "optimizer.params.freeze_step=6", "optimizer.params.lr=3e-4"]


def stage(number):
    return [f"zero_optimization.stage={number}"]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(holds, message):
    """A comparison with NaN does not hold. The message also serves as the report of a pass."""
    if not holds:
        raise Failed(message)
    return message


class Machine:
    """Starts the built programs. A `backend` is nccl or mpi, on GPUs, or cpu."""

    def __init__(self, build, scratch, rehearsal):
        self.build, self.scratch, self.rehearsal = build, scratch, rehearsal
        self.worker = build / "bin/shardscope-worker"
        self.devices = json.loads(self.run(self.worker, "--devices").stdout)
        self.own_host = scratch / "own-host"
        self.own_host.write_text(OWN_HOST)
        self.own_host.chmod(0o755)
        (scratch / "text.txt").write_text(
            "".join(f"{n % 17} times {n % 13} is {n % 17 * (n % 13)}.\n" for n in range(3000))
        )
        (scratch / "config.json").write_text(json.dumps(CONFIG))

    def run(self, *words, environment=None, allowed=(0,)):
        words = [str(word) for word in words]
        environment = os.environ | ENVIRONMENT | (environment or {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(words, env=environment, text=True, errors="replace", **pipes) as process:
            try:
                output, errors = process.communicate(timeout=600 if self.rehearsal else 150)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGTERM)  # mpirun and train take their ranks with them
                time.sleep(5)
                process.kill()
                raise Failed(f"{' '.join(words)} did not end in time") from None
        if process.returncode not in allowed:
            raise Failed(f"{' '.join(words)} exited with {process.returncode}\n{(output + errors)[-3000:]}")
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def helper(self, name):
        return self.build / "tests/bin" / name

    def rank_program(self, program, ranks, backend):
        """What to start as a rank, and its environment."""
        gpus = self.devices["gpus"]
        if backend != "nccl" or ranks <= len(gpus):
            return program, {}
        claimed = json.dumps(self.devices | {"gpus": gpus[:1] * ranks})
        return self.own_host, {"RANK_PROGRAM": str(program), "CLAIMED_DEVICES": claimed}

    def on_ranks(self, ranks, helper, backend, *words, allowed=(0,)):
        backend = "cpu" if self.rehearsal else backend
        program, environment = self.rank_program(self.helper(helper), ranks, backend)
        mpirun = [shutil.which("mpirun.openmpi") or "mpirun", "--allow-run-as-root", "--oversubscribe"]
        mpirun += ["--bind-to", "none", "-np", ranks]
        return self.run(*mpirun, program, backend, *words, environment=environment, allowed=allowed)

    def figures(self, *arguments):
        """A helper's lines of "label number"."""
        lines = [line.split() for line in self.on_ranks(*arguments).stdout.splitlines()]
        return {words[0]: float(words[1]) for words in lines if len(words) == 2}

    def shardscope(self, *words, **options):
        return self.run(self.build / "bin/shardscope", *words, **options)

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch)) / "run"

    def train(self, out, ranks, backend, settings, *flags, allowed=(0,)):
        backend = "cpu" if self.rehearsal else backend
        worker, environment = self.rank_program(self.worker, ranks, backend)
        words = ["train", self.scratch / "config.json", "--out", out, "--ranks", ranks, *flags]
        words += ["--device", "cpu" if backend == "cpu" else "cuda"]
        for setting in [*settings, f"optimizer.params.comm_backend_name={'nccl' if backend == 'nccl' else 'mpi'}"]:
            words += ["--set", setting]
        return self.shardscope(*words, environment=environment | {"SHARDSCOPE_WORKER": str(worker)}, allowed=allowed)

    def results(self, out):
        self.shardscope("merge", out / "checkpoints", out.parent / "merged.pt")
        return json.loads(self.shardscope("status", out, "--json").stdout), torch.load(out.parent / "merged.pt")


def kernels_match(machine):
    counts = [0, 1, 3, 7, 8, 9, 31, 33, 255, 256, 257, 511, 513, 2048, 4099, 200_003]
    machine.run(machine.helper("gpu_kernels"), "compare", *counts)


def kernels_match_beyond_31_bits(machine):
    result = machine.run(machine.helper("gpu_kernels"), "large", 2**31, allowed=(0, SKIP_STATUS))
    if result.returncode == SKIP_STATUS:
        raise Skipped(result.stdout.strip())


def sanitizer_is_silent(tool, machine):
    if not shutil.which("compute-sanitizer"):
        raise Skipped("compute-sanitizer is not on PATH")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, machine.helper("gpu_kernels")]
    try:
        machine.run(*sanitizer, "bounds", 1, 9, 33, 255, 256, 257, 513, 4099, 20_001)
        machine.run(*sanitizer, "compare", 4099)
    except Failed as failure:
        if "Device not supported" in str(failure):
            raise Skipped("compute-sanitizer does not support this device") from None
        raise


def seconds_of(peer):
    """The median of eleven steps after a first one, as gpu_kernels times its own."""
    step = peer(TIMED_ELEMENTS, "cuda")
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        step()
        mark.record()
    torch.cuda.synchronize()
    del step
    torch.cuda.empty_cache()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])) / 1000


def speed_targets_are_met(machine):
    output = machine.run(machine.helper("gpu_kernels"), "time", TIMED_ELEMENTS).stdout
    rows = [line.split() for line in output.splitlines()]
    seconds = {name: float(taken) for name, _, taken in rows}
    rates = {name: float(moved) / float(taken) for name, moved, taken in rows}
    copy = rates.pop("copy")
    ratios = [(f"{name}, of a copy's bandwidth", rate / copy, 0.85) for name, rate in rates.items()]
    eager = seconds_of(kernel_peers.Compression)
    ratios.append(("compression against eager PyTorch", eager / (seconds["compensate"] + seconds["compress"]), 4))
    ratios.append(("AdamW against PyTorch", seconds_of(kernel_peers.AdamW) / seconds["adamw"], 1.3))
    lines = [f"a copy moves {copy / 1e12:.2f} TB/s"]
    lines += [
        f"  {name:45} {ratio:5.2f}, target {target}{'' if ratio >= target else '  MISSED'}"
        for name, ratio, target in ratios
    ]
    return require(all(ratio >= target for _, ratio, target in ratios), "\n".join(lines))


def trajectory_is_reproduced(optimizer, ranks, backend, machine):
    file = TRAJECTORIES / f"{optimizer}-w{ranks}.safetensors"
    difference = machine.figures(ranks, "training_probe", backend, "replay", file)[optimizer]
    return require(difference <= 1e-5, f"{difference:.1e} from DeepSpeed, limit 1e-5")


def collectives_match_the_host(ranks, backend, machine):
    machine.on_ranks(ranks, "gpu_engine", backend, "collectives")


def a_step_waits_once(ranks, machine):
    waits = machine.figures(ranks, "gpu_engine", "nccl", "waits")
    return require(list(waits.values()) == [1] * 5, ", ".join(f"{name} {count:g}" for name, count in waits.items()))


def a_stall_is_aborted(machine):
    result = machine.on_ranks(2, "gpu_engine", "nccl", "stall", allowed=(0, 1))
    said = result.stdout + result.stderr
    require("all_reduce did not finish" in said and "went on" not in said, said)


def awkward_model_resumes(ranks, backend, machine):
    figures = machine.figures(ranks, "training_probe", backend, "awkward", machine.folder())
    wrong = {label: value for label, value in figures.items() if not value <= (0 if "resumed" in label else 1e-6)}
    require(figures and not wrong, f"differences: {wrong}")


def follows_the_cpu(ranks, backend, settings, precision, machine):
    """The CPU trains in fp32. Rounding to 16 bits or to a sign, and routing, part the weights but not the losses."""
    runs = machine.folder(), machine.folder()
    machine.train(runs[0], ranks, backend, settings + precision)
    machine.train(runs[1], ranks, "cpu", settings)
    (status, weights), (cpu_status, cpu_weights) = map(machine.results, runs)
    loss = torch.tensor([float(status[key]) - float(cpu_status[key]) for key in ("loss", "val_loss")]).abs().max()
    if precision or EXPERTS[0] in settings or ONE_BIT_ADAM[0] in settings:
        return require(loss <= 0.02, f"losses differ by {loss:.1e}, limit 0.02")
    weight = torch.stack([(weights[name] - wanted).abs().max() for name, wanted in cpu_weights.items()]).max()
    return require(
        loss <= 1e-4 and weight <= 1e-3, f"losses differ by {loss:.1e}, limit 1e-4; weights by {weight:.1e}, limit 1e-3"
    )


def resumes_exactly(ranks, backend, settings, machine):
    unbroken, broken = machine.folder(), machine.folder()
    machine.train(unbroken, ranks, backend, settings)
    machine.train(broken, ranks, backend, settings, "--until", 8)
    machine.train(broken, ranks, backend, settings, "--resume")
    machine.shardscope("diff", unbroken / "checkpoints", broken / "checkpoints")


def out_of_memory_is_explained(machine):
    # The logits would take a terabyte.
    settings = ["model.vocab_size=1000000", "train_batch_size=3200"]
    result = machine.train(machine.folder(), 1, "nccl", settings, allowed=(1,))
    said = result.stdout + result.stderr
    require(all(words in said for words in ("rank 0", "out of GPU memory in phase forward", "ZeRO stage 1")), said)


# These need the whole GPU.
ALONE = {
    "kernels: speed": speed_targets_are_met,
    "kernels: beyond 2^31 elements": kernels_match_beyond_31_bits,
}


def watching_does_not_wait(machine):
    script = Path(__file__).with_name("watched_steps.py")
    machine.run(sys.executable, "-B", script, machine.scratch / "watched",
                environment={"PYTHONPATH": str(machine.build / "python")})
    return "no wait between samples"


def python_model_trains(ranks, machine):
    if not (machine.build / "python/shardscope/_torch_release.py").exists():
        raise Skipped("this Python has no headers, so shardscope.torch was not built")
    program, environment = (
        (sys.executable, {}) if machine.rehearsal else machine.rank_program(sys.executable, ranks, "nccl")
    )
    environment |= {"PYTHONPATH": str(machine.build / "python"), "GLOO_SOCKET_IFNAME": "lo"}
    mpirun = [shutil.which("mpirun.openmpi") or "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", ranks]
    machine.run(
        *mpirun,
        program,
        "-B",
        Path(__file__).with_name("script_steps.py"),
        machine.scratch / f"script-{ranks}",
        environment=environment | ({"CUDA_VISIBLE_DEVICES": ""} if machine.rehearsal else {}),
    )
    return "it follows AdamW and resumes exactly at each stage"


def shared_checks():
    """By name. Those that a rehearsal can run on CPUs start with "training"."""
    checks = {"kernels: against the scalar reference": kernels_match}
    for tool in ("memcheck", "racecheck", "synccheck"):
        checks[f"kernels: {tool}"] = partial(sanitizer_is_silent, tool)
    checks["engine: host waits in a step, 1 rank"] = partial(a_step_waits_once, 1)
    checks["engine: host waits in a step, 2 ranks, nccl"] = partial(a_step_waits_once, 2)
    checks["engine: a stalled rank, nccl"] = a_stall_is_aborted
    checks["watch: host waits in a step"] = watching_does_not_wait
    checks["engine: out of memory"] = out_of_memory_is_explained
    for backend, oracle_ranks in (("mpi", 4), ("nccl", 3)):
        checks[f"engine: collectives, 3 ranks, {backend}"] = partial(collectives_match_the_host, 3, backend)
        checks[f"training: awkward model, 2 ranks, {backend}"] = partial(awkward_model_resumes, 2, backend)
        for optimizer in ("OnebitAdam", "OnebitLamb", "ZeroOneAdam"):
            name = f"training: {optimizer} trajectory, {oracle_ranks} ranks, {backend}"
            checks[name] = partial(trajectory_is_reproduced, optimizer, oracle_ranks, backend)
    for name, *case in (
        ("AdamW, 1 rank", 1, "nccl", [], []),
        ("LAMB, bf16, 1 rank", 1, "nccl", ["optimizer.type=Lamb"], BF16),
        ("ZeRO-2, 2 ranks, mpi", 2, "mpi", stage(2), []),
        ("ZeRO-1, fp16, 2 ranks, nccl", 2, "nccl", stage(1), FP16),
        ("ZeRO-3, 2 ranks, nccl", 2, "nccl", stage(3), []),
        ("experts, 2 ranks, nccl", 2, "nccl", EXPERTS, []),
        ("1-bit Adam, 2 ranks, nccl", 2, "nccl", ONE_BIT_ADAM, []),
    ):
        checks[f"training: follows the CPU, {name}"] = partial(follows_the_cpu, *case)
    for name, *case in (
        ("bf16, dropout, 1 rank", 1, "nccl", BF16 + DROPOUT),
        ("1-bit Adam, ZeRO-1, 2 ranks, mpi", 2, "mpi", ONE_BIT_ADAM + stage(1) + BF16),
        ("ZeRO-3, dropout, 2 ranks, nccl", 2, "nccl", stage(3) + DROPOUT),
        ("experts, fp16, 2 ranks, nccl", 2, "nccl", EXPERTS + FP16),
    ):
        checks[f"training: exact resume, {name}"] = partial(resumes_exactly, *case)
    checks["training: a Python model, 1 rank"] = partial(python_model_trains, 1)
    checks["training: a Python model, 2 ranks, nccl"] = partial(python_model_trains, 2)
    return checks


def verdict_of(machine, name, check):
    started = time.monotonic()
    try:
        verdict, detail = "passed", check(machine)
    except Skipped as reason:
        verdict, detail = "SKIPPED", reason
    except Exception as error:  # one broken check must not hide the others
        verdict, detail = "FAILED", error if isinstance(error, Failed) else repr(error)
    print(
        f"{verdict:8}{name} ({time.monotonic() - started:.0f} s){f': {detail}' if detail else ''}\n", end="", flush=True
    )
    return verdict


def main():
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description="Builds the worker and checks it on a GPU.")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks whose name has this text")
    parser.add_argument("--jobs", type=int, default=max(1, min(4, os.cpu_count() // 4)), help="checks at a time")
    parser.add_argument("--rehearse", action="store_true", help="run the training checks on CPUs, to try this script")
    options = parser.parse_args()

    def chosen(checks):
        prefix = "training" if options.rehearse else ""
        return [(name, check) for name, check in checks.items() if options.only in name and name.startswith(prefix)]

    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(options.build.resolve(), Path(scratch), options.rehearse)
        if not machine.devices["gpus"] and not options.rehearse:
            print(f"Ran nothing: {machine.devices['problem']}.")
            # A GPU that PyTorch can use and the worker cannot is a fault, and no reason to skip.
            return 1 if torch.cuda.is_available() else SKIP_STATUS
        cards = ", ".join(gpu["name"] for gpu in machine.devices["gpus"])
        print(f"{'A rehearsal on CPUs' if options.rehearse else cards}, PyTorch {torch.__version__}", flush=True)
        verdicts = [verdict_of(machine, *entry) for entry in chosen(ALONE)]
        with ThreadPoolExecutor(options.jobs) as pool:
            verdicts += pool.map(lambda entry: verdict_of(machine, *entry), chosen(shared_checks()))
    print(", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in ("passed", "FAILED", "SKIPPED")))
    return 1 if "FAILED" in verdicts else 0 if "passed" in verdicts else SKIP_STATUS


if __name__ == "__main__":
    sys.exit(main())
