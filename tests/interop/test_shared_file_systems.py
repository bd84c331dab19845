"""Runs and conversions go on where the file system behaves like NFS, which a preloaded library stands in for."""

import json
import os
import shutil
import subprocess

import pytest
from conftest import ROOT

ZERO2 = ROOT / "tests/data/checkpoints/zero2-bf16-dp3/checkpoint"


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    """Gives a function that turns on faults, and returns a folder that has them, with a checkpoint in `in`."""
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", ROOT / "tests/interop/shared_file_system.c", "-o",
                    tmp_path / "nfs.so"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "nfs.so"))
    shutil.copytree(ZERO2, tmp_path / "nfs/in")

    def with_faults(faults):
        monkeypatch.setenv("NFS_FAULTS", faults)
        return tmp_path / "nfs"

    return with_faults


@pytest.mark.parametrize("faults, writers", [("stale", 1), ("slow late", 3)])
def test_a_conversion_outlasts_the_faults(shardscope, nfs, faults, writers):
    folder = nfs(faults)
    shardscope("verify", "--deep", folder / "in")
    shardscope("reshape", folder / "in", folder / "out", "--dp", 5, "--ranks", writers)
    shardscope("diff", ZERO2, nfs("") / "out")


def test_a_server_that_stays_stale_is_not_taken_for_damage(shardscope, nfs):
    assert "Stale file handle" in shardscope("latest", nfs("dead") / "in", status=2).stderr


def test_writers_whose_locks_do_not_meet_never_mix_their_outputs(shardscope, build, nfs):
    folder = nfs("slow locks")
    writers = [
        subprocess.Popen([build / "bin/shardscope", "reshape", folder / "in", folder / "out", "--force", "--dp", dp])
        for dp in ("2", "4", "5", "7")
    ]
    assert 0 in [writer.wait() for writer in writers]
    shardscope("diff", ZERO2, folder / "out")
    shardscope("verify", "--deep", folder / "out")


def test_slurm_gets_our_flags_and_is_asked_on_the_cluster_that_it_chose(shardscope, tmp_path, monkeypatch):
    for name, answer in {"sbatch": "77;far", "squeue": "CLUSTER: far\nPENDING|Priority", "scancel": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/calls\necho "{answer}"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    shardscope(
        "run", "--out", tmp_path / "run", "--slurm", "--gpus", 8, "--partition", "ours", "--detach", "--", "true"
    )
    status = json.loads(shardscope("status", tmp_path / "run", "--json").stdout)
    assert (status["slurm_job"], status["activity"]) == ("77", "queued")
    shardscope("stop", tmp_path / "run")
    submitted, *later = (tmp_path / "calls").read_text().splitlines()
    assert {"--partition=ours", "--cpus-per-task=32"} <= set(submitted.split())
    assert "scancel --clusters=far 77" in later and all("--clusters=far" in call for call in later)


def test_an_old_checkpoint_that_someone_reads_does_not_end_the_run(shardscope, tmp_path, nfs):
    nfs("busy")
    (tmp_path / "config.json").write_text(f"""{{
        "model": {{"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 8, "vocab_size": 256}},
        "data": {{"train": "{ROOT / "README.md"}"}}, "train_batch_size": 2, "steps": 4, "save_interval": 1,
        "keep_checkpoints": 1}}""")
    train, saved = ["train", tmp_path / "config.json", "--out", tmp_path / "run"], tmp_path / "run/checkpoints"
    shardscope(*train, "--until", 1)
    (saved / "global_step1/.nfs0001").touch()
    shardscope(*train, "--resume", "--until", 3)
    assert list(saved.rglob(".nfs0001"))
    shardscope(*train, "--resume")
    assert sorted(name for name in os.listdir(saved) if name[0] != ".") == ["global_step4", "latest"]
