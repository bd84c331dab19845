"""Experts together with tensor and pipeline parallelism, saved and resumed by real DeepSpeed."""

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import deepspeed
import pytest
from deepspeed.moe.layer import MoE
from ds_oracle import SumOverRanks, row_parallel, split_linear
from test_reshape import assert_merges_to_expected, flags, resume
from torch import nn

CASE = dict(model="pipe", stage=1, dtype="bf16", dp=2, tp=1, pp=1, ep=2, width=8, vocab=37, layers=2, seed=0, frozen=0,
            bf16_optimizer=0, sub_group_size=10**9, max_group_size=10**6, expected=1, cut=False, residual=False)


class Expert(nn.Module):
    def __init__(self, width, cut):
        super().__init__()
        self.cut = cut
        self.dense_h_to_4h = split_linear(width, 4 * width, 0) if cut else nn.Linear(width, 4 * width)
        self.dense_4h_to_h = split_linear(4 * width, width, 1) if cut else nn.Linear(4 * width, width)

    def forward(self, x):
        if not self.cut:
            return self.dense_4h_to_h(nn.functional.gelu(self.dense_h_to_4h(x)))
        hidden = self.dense_h_to_4h(SumOverRanks.apply(x, False))
        return row_parallel(self.dense_4h_to_h, nn.functional.gelu(hidden))


def block_with_experts(case):
    class ParallelBlock(ds_oracle.ParallelBlock):  # the oracle partitions by this name
        def __init__(self, width):
            super().__init__(width)
            self.mlp = MoE(width, Expert(width, case["cut"]), ds_oracle.EXPERTS, case["ep"], use_rts=False,
                           use_residual=case["residual"], enable_expert_tensor_parallelism=case["cut"])

        def feed_forward(self, x):
            return self.mlp(x)[0]

    return ParallelBlock


def split_axis_in_mlp(case, name):
    axes = {"dense_h_to_4h.weight": 0, "dense_h_to_4h.bias": 0, "dense_4h_to_h.weight": 1} if case["cut"] else {}
    return axes.get(".".join(name.split(".")[-2:]))


@pytest.fixture(autouse=True)
def with_experts(monkeypatch):
    """Gives the oracle's ranks, which are forked, blocks whose MLP is a mixture, as in Megatron-DeepSpeed."""
    dense_model, join_dense_slices = ds_oracle.pipeline_model, ds_oracle.join_tensor_slices
    gather = deepspeed.comm.all_gather_into_tensor

    def pipeline_model(case):
        ds_oracle.ParallelBlock = block_with_experts(case)
        model = dense_model(case)
        for name, parameter in model.named_parameters():
            if ".mlp." in name:
                parameter.tensor_model_parallel = split_axis_in_mlp(case, name) is not None
        state = ds_oracle.client_state(case)
        state["args"].enable_expert_tensor_parallelism = case["cut"]
        # With experts, DeepSpeed takes this from the model, and refuses it in the client state.
        model.universal_checkpoint_info = state.pop("universal_checkpoint_info")
        ds_oracle.client_state = lambda _: state
        return model

    def join_tensor_slices(case, name, value):
        if ".mlp." not in name:
            return join_dense_slices(case, name, value)
        axis = split_axis_in_mlp(case, name)
        return value if axis is None else ds_oracle.gather_slices(value, axis)

    monkeypatch.setattr(ds_oracle, "pipeline_model", pipeline_model)
    monkeypatch.setattr(ds_oracle, "join_tensor_slices", join_tensor_slices)
    # Gloo, unlike NCCL, wants the input to be as flat as the output.
    monkeypatch.setattr(deepspeed.comm, "all_gather_into_tensor", lambda to, x, group: gather(to, x.view(-1), group))


def saved(folder, **job):
    case = CASE | job
    folder.mkdir()
    ds_oracle.launch(case["dp"] * case["tp"] * case["pp"], ds_oracle.save, case, folder)
    return folder


@pytest.mark.parametrize(
    "saving, loading",
    [
        (dict(pp=2), dict(pp=1, ep=1)),
        (dict(pp=1), dict(pp=2)),
        (dict(tp=2, cut=True), dict(tp=1)),
        (dict(tp=2, cut=True, residual=True), dict(tp=4, dp=1, ep=1)),
        (dict(tp=1, cut=True), dict(tp=2)),
        (dict(tp=2, residual=True), dict(tp=1)),
        (dict(tp=2), dict(ep=4)),
        (dict(tp=2, ep=4), dict(ep=2, dp=1, pp=2)),
        (dict(tp=1, residual=True), dict(tp=2)),
    ],
    ids=str,
)
def test_deepspeed_resumes(shardscope, tmp_path, saving, loading):
    source = saved(tmp_path / "source", **saving)
    assert_merges_to_expected(shardscope, source, source / "checkpoint", tmp_path)
    shardscope("reshape", source / "checkpoint", tmp_path / "out", *flags(loading))
    resume(source, tmp_path / "out", **loading)
