"""Edits give the values that PyTorch computes, in every layout, and a script's own file keeps its structure."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

CASES = Path(__file__).resolve().parents[1] / "data/checkpoints"
PREFIXES = ("", "optimizer.exp_avg.", "optimizer.exp_avg_sq.")
# These hold the same model after the same steps, in other layouts and precisions.
SOURCES = ["zero2-bf16-dp3", "zero3-fp16-dp2", "zero1-fp32-dp12", "universal-from-zero3"]


def checkpoint(case):
    return CASES / case / "checkpoint"


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def edits_file(folder, *edits):
    (folder / "edits.json").write_text(json.dumps({"version": 1, "edits": edits}))
    return folder / "edits.json"


def merged(shardscope, source, out, *options):
    shardscope("merge", source, out, "--optimizer", "--drop-tied", "--no-sync", *options)
    return load_file(out)


class Reference:
    """Chooses edits that fit, and applies each to the weights and both moments with PyTorch."""

    def __init__(self, values, other, seed):
        self.values, self.other, self.random, self.made = dict(values), other, random.Random(seed), 0

    def names(self, fewest_axes=1):
        return [name for name, value in self.values.items() if name.startswith("blocks") and value.dim() >= fewest_axes]

    def change(self, olds, news, function):
        for prefix in PREFIXES:
            results = function(*(self.values.pop(prefix + old) for old in olds))
            self.values |= {prefix + new: result.contiguous() for new, result in zip(news, results, strict=True)}

    def fresh_name(self):
        self.made += 1
        return f"blocks.new{self.made}.weight"

    def pick(self, fewest_axes=1):
        name = self.random.choice(self.names(fewest_axes))
        return name, list(self.values[name].shape), self.random.randrange(self.values[name].dim())

    def transpose(self):
        name, shape, _ = self.pick()
        axes = self.random.sample(range(len(shape)), len(shape))
        self.change([name], [name], lambda x: [x.permute(axes)])
        return [{"edit": "transpose", "tensors": name, "axes": axes}]

    def slice(self):
        name, shape, axis = self.pick()
        begin, end = sorted(self.random.sample(range(shape[axis] + 1), 2))
        self.change([name], [name], lambda x: [x.narrow(axis, begin, end - begin)])
        return [{"edit": "slice", "tensors": name, "axis": axis - len(shape), "begin": begin, "end": end}]

    def reshape(self):
        name, shape, axis = self.pick()
        factor = next((n for n in (5, 3, 2) if shape[axis] % n == 0), 1)
        shape[axis:axis + 1] = [factor, -1]
        self.change([name], [name], lambda x: [x.reshape(shape)])
        return [{"edit": "reshape", "tensors": name, "shape": shape}]

    def split_and_swap(self):
        name, shape, axis = self.pick()
        if shape[axis] < 2:
            return []
        first = self.random.randrange(1, shape[axis])
        parts, sizes = [self.fresh_name(), self.fresh_name()], [first, shape[axis] - first]
        self.change([name], parts, lambda x: x.split(sizes, axis))
        edits = [{"edit": "split", "tensors": name, "into": parts, "axis": axis, "sizes": sizes}]
        if self.random.random() < 0.7:
            self.change(parts[::-1], [name], lambda *x: [torch.cat(x, axis)])
            edits.append({"edit": "concatenate", "tensors": parts[::-1], "into": name, "axis": axis})
        return edits

    def restack(self):
        name, shape, axis = self.pick()
        again = self.random.randrange(len(shape))
        self.change([name], [name], lambda x: [torch.stack(x.unbind(axis), again)])
        return [{"edit": "unstack", "tensors": name, "into": "part.#", "axis": axis},
                {"edit": "stack", "tensors": "part.#", "into": name, "axis": again}]

    def rename(self):
        name, new = self.pick()[0], self.fresh_name()
        self.change([name], [new], lambda x: [x])
        return [{"edit": "rename", "pattern": f"^{name}$", "replacement": new}]

    def drop(self):
        name = self.pick()[0]
        self.change([name], [], lambda _: [])
        return [{"edit": "drop", "tensors": name}]

    def take(self):
        name, shape, _ = self.pick()
        if name not in self.other or list(self.other[name].shape) != shape:
            return []
        self.values |= {prefix + name: self.other[prefix + name] for prefix in PREFIXES}
        return [{"edit": "take", "tensors": name, "from": "other"}]

    def edits(self, count):
        kinds = [self.transpose, self.slice, self.reshape, self.split_and_swap, self.restack, self.rename, self.drop,
                 self.take]
        return [edit for _ in range(count) for edit in self.random.choice(kinds)()]


@pytest.mark.parametrize("seed", range(24))
def test_random_edits_equal_pytorch(shardscope, tmp_path, seed):
    source, other = random.Random(seed).sample(SOURCES, 2)
    reference = Reference(merged(shardscope, checkpoint(source), tmp_path / "before.safetensors"),
                          load_file(CASES / other / "expected.safetensors") if "universal" not in other
                          else merged(shardscope, checkpoint(other), tmp_path / "other.safetensors"), seed)
    edits = edits_file(tmp_path, *reference.edits(12), {"edit": "order", "tensors": "*"})
    options = ["--edits", edits, "--input", f"other={checkpoint(other)}"]
    assert_same(merged(shardscope, checkpoint(source), tmp_path / "direct.safetensors", *options), reference.values)
    # Shards end in the middle of rows, so these read other regions than a merge does.
    target = [["--format", "deepspeed", "--zero-stage", 3, "--dp", 5], ["--format", "dcp", "--dp", 3],
              ["--format", "deepspeed", "--zero-stage", 2, "--dp", 7]][seed % 3]
    shardscope("reshape", checkpoint(source), tmp_path / "out", *target, *options, "--no-sync")
    assert_same(merged(shardscope, tmp_path / "out", tmp_path / "after.safetensors"), reference.values)
    shardscope("verify", tmp_path / "out", "--deep")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_tensors_of_many_chunks_are_rearranged(shardscope, tmp_path, dtype):
    values = {name: (torch.rand(shape) * 200).to(dtype) for name, shape in
              {"wide": (1031, 2503), "cube": (5, 601, 457), "q": (700, 300), "k": (700, 211)}.items()}
    save_file(values, tmp_path / "in.safetensors")
    edits = edits_file(tmp_path, {"edit": "transpose", "tensors": "wide"},
                       {"edit": "transpose", "tensors": "cube", "axes": [2, 0, 1]},
                       {"edit": "concatenate", "tensors": ["q", "k"], "into": "qk", "axis": 1})
    shardscope("edit", tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--edits", edits, "--no-sync")
    assert_same(load_file(tmp_path / "out.safetensors"), {"wide": values["wide"].T,
                                                          "cube": values["cube"].permute(2, 0, 1),
                                                          "qk": torch.cat([values["q"], values["k"]], 1)})


@pytest.mark.parametrize("weights", [None, (1, 0, 2.5, 3)])
def test_an_average_over_mixed_layouts_rounds_once(shardscope, tmp_path, weights):
    sources = [checkpoint(case) for case in SOURCES[:3]] + [tmp_path / "last.pt"]
    shardscope("merge", checkpoint(SOURCES[3]), sources[3], "--dtype", "bf16")
    values = [merged(shardscope, source, tmp_path / f"{index}.safetensors") for index, source in enumerate(sources)]
    shares = weights or (1,) * 4
    options = ["--weights", ",".join(map(str, weights))] if weights else []
    for dtype, name in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
        out = tmp_path / f"{name}.safetensors"
        shardscope("average", *sources, "--out", out, "--dtype", name, "--drop-tied", *options)
        assert_same(load_file(out), {
            key: (sum(share * each[key].double() for share, each in zip(shares, values, strict=True)) / sum(shares))
            .to(dtype) if last.is_floating_point() else last for key, last in values[3].items()})
        assert str(tmp_path).encode() not in out.read_bytes() and b"average" in out.read_bytes()


def test_an_exponential_average_is_that_of_pytorch(shardscope, tmp_path):
    model = nn.Sequential(nn.Linear(300, 400), nn.Linear(400, 3))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for step in range(0, 1500, 250):
        for parameter in model.parameters():
            parameter.data.normal_()
        average.update_parameters(model)
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        save_file(model.state_dict(), tmp_path / f"run/checkpoint-{step}/model.safetensors")
    shardscope("average", tmp_path / "run", "--ema", 0.8, "--out", tmp_path / "ema.pt")
    torch.testing.assert_close(dict(torch.load(tmp_path / "ema.pt")), dict(average.module.state_dict()))
    by_name = sorted((tmp_path / "run").iterdir())
    assert "alphabetical" in shardscope("average", *by_name, "--ema", 0.8, "--out", tmp_path / "x.pt", status=2).stderr


def new_job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Linear(7, 11))
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=1e-2)
    return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)


def take_step(model, optimizer, scheduler):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.arange(11)), torch.arange(11).roll(1)).backward()
    optimizer.step()
    scheduler.step()


@pytest.mark.parametrize("keys", [("model", "optimizer", "scheduler"), ("state_dict", "opt", "lr_scheduler"),
                                  ("generator", "optim_g", "schedule")])
def test_a_script_loads_its_own_edited_file(shardscope, tmp_path, keys):
    job = new_job()
    for _ in range(5):
        take_step(*job)
    saved = {key: part.state_dict() for key, part in zip(keys, job, strict=True)} | {"epoch": 2, "note": "mine"}
    torch.save(saved, tmp_path / "last.pt")
    shardscope("edit", tmp_path / "last.pt", tmp_path / "out.pt", "--set", "lr=1e-4", "--set", "betas=.8,.9")
    edited, resumed = torch.load(tmp_path / "out.pt"), new_job()
    assert (edited["epoch"], edited["note"]) == (2, "mine")
    assert edited[keys[0]]._metadata == saved[keys[0]]._metadata
    for key, part in zip(keys, resumed, strict=True):
        part.load_state_dict(edited[key])
    assert_same(resumed[0].state_dict(), job[0].state_dict())
    assert_same(resumed[1].state_dict()["state"], job[1].state_dict()["state"])
    factor = 1e-4 / job[2].get_last_lr()[0]
    assert resumed[2].get_last_lr() == [1e-4] and resumed[1].param_groups[0]["betas"] == (0.8, 0.9)
    take_step(*job), take_step(*resumed)
    assert resumed[2].get_last_lr() == pytest.approx([factor * job[2].get_last_lr()[0]])
    assert len(json.loads(shardscope("inspect", tmp_path / "out.pt", "--json").stdout)["edits"]) == 2
