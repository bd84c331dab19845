"""1-bit Adam beside Adam over a link of 100 Mbit/s, between two network namespaces of our own. It needs root."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from statistics import median

import numpy as np
from measure import Table
from suite_scripts import command_of
from suite_training import ends_in
from train_runs import STEP_MODEL, step_seconds, train

HOSTS = {"node-a": "10.77.0.1", "node-b": "10.77.0.2"}
OPTIMIZERS = {
    "Adam": ({"type": "Adam"}, 6),
    "1-bit Adam": ({"type": "OneBitAdam", "params": {"freeze_step": 2}}, 40),
}
SCRIPTS = {
    "DDP": ("ddp", 6),
    "DDP with PowerSGD at rank 4": ("powersgd", 20),
    "Shardscope, 1-bit Adam": ("onebit-0", 20),
}
FIRST_STEPS = 3


class Host:
    def __init__(self, pid):
        self.pid = pid
        self.prefix = ["nsenter", "-t", str(pid), "--net", "--uts", "--mount", "--wd=."]

    def run(self, script, *arguments):
        command = [*self.prefix, "sh", "-ec", script, "sh", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def bytes_sent(self):
        return json.loads(self.run("ip -statistics -json link show wire"))[0]["stats64"]["tx"]["bytes"]


@contextmanager
def host(name, hosts_file):
    """Its namespaces last as long as a `cat` that ends with us."""
    with subprocess.Popen(["unshare", "--net", "--uts", "--mount", "cat"], stdin=subprocess.PIPE) as holder:
        while os.path.basename(os.readlink(f"/proc/{holder.pid}/exe")) != "cat":
            time.sleep(0.01)
        made = Host(holder.pid)
        made.run('hostname "$1"; ip link set lo up; mount --bind "$2" /etc/hosts', name, hosts_file)
        yield made


def connect(options, stack):
    """The two hosts, and what starts a run on both."""
    names, slots, agent = (options.work / name for name in ("etc-hosts", "hostfile", "agent"))
    names.write_text("127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in HOSTS.items()))
    slots.write_text("".join(f"{name} slots=1\n" for name in HOSTS))
    first, second = (stack.enter_context(host(name, names)) for name in HOSTS)
    first.run('ip link add wire type veth peer name wire netns "$1"', second.pid)
    for end, address in zip((first, second), HOSTS.values(), strict=True):
        # Packets have a real wire's size, so that the counters include each one's headers.
        end.run(
            'ip address add "$1/24" dev wire; ip link set wire gso_max_segs 1 up;'
            "tc qdisc add dev wire root tbf rate 100mbit burst 32kb latency 50ms",
            address,
        )
    agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(second.prefix)} sh -c "$*"\n')
    agent.chmod(0o755)
    settings = [f"OMPI_MCA_plm_rsh_agent={agent}", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp", "OMP_NUM_THREADS=1"]
    return first, second, {"prefix": [*first.prefix, "env", *settings], "flags": ["--hostfile", slots]}


def config_of(optimizer, steps):
    return {
        "model": STEP_MODEL,
        "steps": steps,
        "train_batch_size": 4,
        "bf16": {"enabled": True},
        "optimizer": optimizer,
    }


def losses_of(events):
    return [step["loss"] for step in events.of("step")]


def measure_steps(options, first, launch, optimizer, steps):
    """Bytes and seconds of a step. A shorter run takes start-up, warm-up and the last save out of the counters."""
    sent = []
    for length in (FIRST_STEPS, FIRST_STEPS + steps):
        before = first.bytes_sent()
        events = train(options, config_of(optimizer, length), **launch)
        sent.append(first.bytes_sent() - before)
    shared_memory = train(options, config_of(optimizer, length), prefix=["env", "OMP_NUM_THREADS=1"])
    assert losses_of(events) == losses_of(shared_memory)
    return (sent[1] - sent[0]) / steps, median(step_seconds(events)[FIRST_STEPS - 1 :])


def measure_script(options, hosts, trainer, steps):
    """Seconds of a step of the Python model, once compression has begun."""
    ends = ends_in(options.work / trainer)
    place = ["env", "WORLD_SIZE=2", f"MASTER_ADDR={HOSTS['node-a']}", "MASTER_PORT=29500"]
    ranks = [subprocess.Popen([*each.prefix, *place, f"RANK={rank}", *command_of(options, trainer, steps)])
             for rank, each in enumerate(hosts)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    return median(np.diff(ends()[0])[FIRST_STEPS - 1:])


def run(options):
    title = "GPT 6 x 384 in bf16 over 100 Mbit/s, 2 x 128 tokens on each of 2 ranks"
    table = Table(title, "A step's", *OPTIMIZERS, "Ratio")
    if os.geteuid() != 0:
        table.row("bytes and time", "not measured: it needs root", "", "", target="15x, 3.5x", met=False)
        return
    with ExitStack() as stack:
        first, second, launch = connect(options, stack)
        results = [measure_steps(options, first, launch, *settings) for settings in OPTIMIZERS.values()]
        scripts = {title: measure_script(options, (first, second), *settings) for title, settings in SCRIPTS.items()}
    rows = (("bytes on the wire", 1e-6, "MB", 15), ("time", 1e3, "ms", 3.5))
    for (name, factor, unit, least), plain, compressed in zip(rows, *results, strict=True):
        cells = [f"{value * factor:.4g} {unit}" for value in (plain, compressed)]
        table.row(name, *cells, f"{plain / compressed:.1f}x", target=f"{least}x", met=plain >= least * compressed)
    table = Table("A Llama of 14M parameters in Python and fp32, over that link", "Trainer", "Step", "Faster than DDP")
    for title, seconds in scripts.items():
        table.row(title, f"{seconds * 1000:.0f} ms", f"{scripts['DDP'] / seconds:.1f}x")
