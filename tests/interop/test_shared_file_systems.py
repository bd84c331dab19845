"""A run goes on where the file system behaves like NFS, which a preloaded library stands in for."""

import os
import subprocess

from conftest import ROOT

# NFS renames a deleted file to .nfsXXXX while someone reads it, and that name cannot be removed.
BUSY_FILES = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int unlinkat(int folder, const char* name, int flags) {
    return strstr(name, ".nfs") ? (errno = EBUSY, -1) : syscall(SYS_unlinkat, folder, name, flags);
}
int remove(const char* path) {
    return unlinkat(AT_FDCWD, path, 0) == 0 ? 0 : errno == EISDIR ? rmdir(path) : -1;
}
"""


def test_an_old_checkpoint_that_someone_reads_does_not_end_the_run(shardscope, tmp_path, monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "nfs.so"], input=BUSY_FILES, text=True, check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "nfs.so"))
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
