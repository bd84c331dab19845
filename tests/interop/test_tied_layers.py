"""A TiedLayerSpec ties the weight only. Each stage of a real pipeline trains its own copy of the rest."""

import ds_jobs

# isort: split
import ds_oracle
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from ds_jobs import start, tokens_of
from safetensors.torch import load_file
from torch import nn

BIAS = "tied_modules.t.bias"


class Words(nn.Module):
    """Only the output head adds the bias."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(37, 8)), nn.Parameter(torch.randn(37))

    def forward(self, tokens):
        return self.weight[tokens]

    def logits(self, x):
        return x @ self.weight.T + self.bias


def layers_of(name):
    if name == "head":
        return [TiedLayerSpec("t", Words), LayerSpec(nn.Linear, 8, 8), LayerSpec(nn.LayerNorm, 8),
                TiedLayerSpec("t", Words, forward_fn=Words.logits)]
    tied = ["weight", "bias"] if name == "both-tied" else ["weight"]
    # The second use is the first layer of its stage.
    return [LayerSpec(nn.Embedding, 37, 8), TiedLayerSpec("t", nn.Linear, 8, 8, tied_weight_attr=tied),
            TiedLayerSpec("t", nn.Linear, 8, 8, tied_weight_attr=tied), LayerSpec(nn.Linear, 8, 37)]


def engine_of(name, stages, seed):
    torch.manual_seed(seed + dist.get_rank())
    model = PipelineModule(layers_of(name), stages, loss_fn=ds_oracle.token_loss, partition_method="uniform")
    return start(model, 1, "fp32", pipeline={"pipe_partitioned": False, "grad_partitioned": False})


def losses_of(engine, first):
    return [engine.train_batch(iter([(tokens_of(seed), tokens_of(seed + 50))])).item() for seed in (first, first + 1)]


def masters_of(engine):
    return {key: ds_oracle.ds_utils.safe_get_full_fp32_param(p).clone() for key, p in engine.module.named_parameters()}


def save(out):
    for name in ("own", "head", "both-tied"):
        engine = engine_of(name, 2, 0)
        losses_of(engine, 0)
        engine.save_checkpoint(out / name)
        torch.save((masters_of(engine), losses_of(engine, 2)), out / f"{name}-{engine.stage_id}.pt")


def resume(saves, out, names, stages):
    for name in names:
        engine = engine_of(name, stages, 7)
        engine.load_checkpoint(out / name)
        masters, losses = torch.load(saves / f"{name}-{engine.stage_id}.pt")
        if stages == 2:
            torch.testing.assert_close(masters_of(engine), masters, rtol=0, atol=0)
        if name != "head" or stages == 1:  # with no layer file, DeepSpeed restores a head's bias only as a master
            assert losses_of(engine, 2)[0] == pytest.approx(losses[0], rel=1e-5)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    out = tmp_path_factory.mktemp("tied")
    ds_jobs.launch(2, save, out)
    return out


def test_each_stage_keeps_its_own_copy(shardscope, saves, tmp_path):
    for name in ("own", "head"):
        shardscope("verify", saves / name, "--deep")
        shardscope("reshape", saves / name, tmp_path / name, "--dp", 2)
        shardscope("diff", saves / name, tmp_path / name)
        shardscope("verify", tmp_path / name, "--deep")
    ds_jobs.launch(4, resume, saves, tmp_path, ("own", "head"), 2)


@pytest.mark.parametrize(
    "command", [["merge"], ["reshape", "--pp", 1], ["reshape", "--format", "universal"], ["reshape", "--format", "dcp"]]
)
def test_one_copy_for_both_is_a_loss(shardscope, saves, tmp_path, command):
    arguments = (command[0], saves / "own", tmp_path / "out", *command[1:])
    assert f"own {BIAS}" in shardscope(*arguments, status=2).stderr
    shardscope(*arguments, "--allow-loss")
    shardscope("verify", tmp_path / "out", "--deep")
    assert BIAS in shardscope("diff", saves / "own", tmp_path / "out", "--weights-only", status=1).stdout


def test_diff_sees_a_change_in_a_later_stage(shardscope, saves, tmp_path):
    shardscope("reshape", saves / "own", tmp_path / "out")
    file = ds_jobs.shard(tmp_path / "out", 0, 1)
    root = torch.load(file, weights_only=False)
    start = root["optimizer_state_dict"]["param_slice_mappings"][0][BIAS].start
    root["optimizer_state_dict"]["single_partition_of_fp32_groups"][0][start] += 1
    torch.save(root, file)
    assert f"{BIAS} (copy 2)" in shardscope("diff", saves / "own", tmp_path / "out", status=1).stdout


def test_copies_that_are_equal_or_unused_are_no_loss(shardscope, saves, tmp_path):
    for name in ("head", "both-tied"):
        shardscope("merge", saves / name, tmp_path / f"{name}.safetensors")
        merged = load_file(tmp_path / f"{name}.safetensors")
        assert torch.equal(merged[BIAS], torch.load(saves / f"{name}-1.pt")[0][BIAS])
        shardscope("reshape", saves / name, tmp_path / name, "--pp", 1)
    ds_jobs.launch(1, resume, saves, tmp_path, ("head", "both-tied"), 1)
