"""A watched run's layers equal those of the gathered model, and watching changes no bit of the training."""

import collections
import math
import re

import ds_oracle  # This comes first, as it sets what DeepSpeed reads on import.

# isort: split
import deepspeed
import ds_jobs
import onebit_oracle
import pytest
import torch
import torch.distributed as dist
from deepspeed import utils as ds_utils
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

STEPS = 4
MOMENTS = ("exp_avg", "exp_avg_sq")


def new_model(**changes):
    return ds_jobs.seeded(0, ds_oracle.Dense,
                          {"model": "dense", "width": 13, "vocab": 37, "layers": 2, "frozen": 1} | changes)


def batch(step):
    return ds_jobs.tokens_of(100 * step + dist.get_rank())


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().double().clone()


def expected_layers(before, gradients, after, moments):
    """Each argument has the whole tensors by name, and `moments` has such a dict for each moment."""
    members = collections.defaultdict(list)
    for name in after:
        members[re.match(r".*?\.\d+(?=\.)|.*(?=\.)|.*", name)[0]].append(name)
    layers = {}
    for layer, names in members.items():
        def joined(tensors, names=names):
            return torch.cat([tensors[name].flatten() for name in names])

        mean, variance = (joined(each) for each in moments)
        layers[layer] = {
            "elements": len(mean), "weight_norm": joined(after).norm(), "gradient_norm": joined(gradients).norm(),
            "update_norm": (joined(after) - joined(before)).norm(), "exp_avg_min": mean.min(),
                         "exp_avg_max": mean.max(),
            "exp_avg_sq_min": variance.min(), "exp_avg_sq_max": variance.max(),
            "update_rms": (mean / (variance.sqrt() + 1e-8))[variance > 0].square().mean().sqrt()}
    return {layer: {key: float(value) for key, value in own.items()} for layer, own in layers.items()}


def require_layers(package, run, expected):
    got = package.layers(run)
    assert (got.step, got.incomplete) == (STEPS, [])
    assert [each.layer for each in got.layers] == list(expected)
    for layer in got.layers:
        assert {key: getattr(layer, key) for key in expected[layer.layer]} == pytest.approx(expected[layer.layer],
                                                                                            rel=1e-5)
    status = package.status(run)
    assert (status.state, status.step, status.alerts) == ("finished", STEPS, [])
    return status


def wrapped(model, kind):
    if kind == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp1":
        return FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    if kind in ("fsdp2", "hsdp"):
        shape, names = ((2, 2), ("replicate", "shard")) if kind == "hsdp" else ((dist.get_world_size(),), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    return model


def gathered(model, of):
    def tensors():
        return {re.sub(r"^module\.|_fsdp_wrapped_module\.", "", name): full(of(each))
                for name, each in model.named_parameters() if each.requires_grad}

    if not isinstance(model, FullyShardedDataParallel):
        return tensors()
    local = [None] * dist.get_world_size()
    dist.all_gather_object(local, tensors())
    return {name: torch.cat([each[name].flatten() for each in local]) for name in local[0]}


def train_in_torch(package, kind, run):
    model = wrapped(new_model(), kind)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    watcher = run and package.watch(model, optimizer, run=run, every=2)
    for step in range(STEPS):
        for micro in range(2):
            loss = model(batch(2 * step + micro))
            loss.backward()
            if watcher:
                watcher.log(loss=loss, twice=2 * loss)
        before = gathered(model, lambda each: each)
        gradients = gathered(model, lambda each: each if each.grad is None else each.grad)
        optimizer.step()
        optimizer.zero_grad()
    after = gathered(model, lambda each: each)
    moments = [gathered(model, lambda each, name=name: optimizer.state[each].get(name, each)) for name in MOMENTS]
    return after, torch.get_rng_state(), expected_layers(before, gradients, after, moments)


def watch_and_compare(train, package, folder, *arguments):
    plain, random_state, _ = train(package, *arguments, None)
    watched, watched_random_state, expected = train(package, *arguments, folder / "run")
    assert all(torch.equal(plain[name], watched[name]) for name in plain)
    assert torch.equal(random_state, watched_random_state)
    ds_jobs.keep(expected, folder / "expected.pt")


@pytest.mark.parametrize(("kind", "ranks"),
                         [("plain", 1), ("ddp", 2), ("fsdp2", 2), ("fsdp2", 3), ("hsdp", 4), ("fsdp1", 2)])
def test_pytorch(package, tmp_path, kind, ranks):
    ds_jobs.launch(ranks, watch_and_compare, train_in_torch, package, tmp_path, kind)
    assert require_layers(package, tmp_path / "run", torch.load(tmp_path / "expected.pt")).ranks == ranks


def train_in_deepspeed(package, stage, dtype, options, run):
    model = new_model()
    engine = ds_jobs.start(model, stage, dtype, gradient_accumulation_steps=2, **options)
    if run:
        package.watch(engine, run=run, every=2)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}

    def gather(of):
        return {name: full(of(each)) for name, each in trained.items()}

    for step in range(STEPS):
        if step == STEPS - 1:
            before, momentum = gather(master_of(engine)), gather(lambda each: moment_of(engine, each, "exp_avg"))
        for micro in range(2):
            engine.backward(engine(batch(2 * step + micro)))
            engine.step()
    after = gather(master_of(engine))
    moments = [gather(lambda each, name=name: moment_of(engine, each, name)) for name in MOMENTS]
    # The momentum shows what the optimizer got, after reducing, unscaling and clipping.
    gradients = {name: (moments[0][name] - 0.9 * momentum[name]) / 0.1 for name in trained}
    return after, torch.get_rng_state(), expected_layers(before, gradients, after, moments)


def updated_for(engine, parameter):
    """Without ZeRO, the optimizer updates each parameter or a master of it, which DeepSpeed has no function to get."""
    if engine.optimizer is engine.basic_optimizer:
        return parameter
    pairs = zip(engine.optimizer.fp16_groups[0], engine.optimizer.fp32_groups[0], strict=True)
    return next(master for each, master in pairs if each is parameter)


def master_of(engine):
    return ds_utils.safe_get_full_fp32_param if engine.zero_optimization() else lambda each: updated_for(engine, each)


def moment_of(engine, parameter, name):
    if engine.zero_optimization():
        return ds_utils.safe_get_full_optimizer_state(parameter, name)
    return engine.basic_optimizer.state[updated_for(engine, parameter)][name]


@pytest.mark.parametrize(("stage", "dtype", "ranks", "options"), [
    (0, "fp32", 2, {}), (0, "fp16", 2, {}), (1, "fp32", 2, {}), (1, "bf16", 2,
                                                                 {"data_types": {"grad_accum_dtype": "fp32"}}),
    (2, "bf16", 2, {}), (2, "fp16", 3, {}), (3, "bf16", 2, {}), (3, "fp32", 3, {"zero": {"sub_group_size": 500}}),
])
def test_deepspeed(package, tmp_path, stage, dtype, ranks, options):
    ds_jobs.launch(ranks, watch_and_compare, train_in_deepspeed, package, tmp_path, stage, dtype, options)
    status = require_layers(package, tmp_path / "run", torch.load(tmp_path / "expected.pt"))
    assert status.description == f"Dense, AdamW, ZeRO-{stage}" and math.isfinite(status.loss)


def train_experts(package, folder):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    model = new_model(model="moe", ep=2)
    groups = split({"params": [each for each in model.parameters() if each.requires_grad], "name": "all"})
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1, "reduce_bucket_size": 10**5}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]
    package.watch(engine, run=folder / "run")
    ds_jobs.train(engine, 1)
    squares = model.moe.deepspeed_moe.experts.deepspeed_experts[0].parameters()
    squares = sum(each.detach().double().square().sum() for each in squares)
    dist.all_reduce(squares)
    ds_jobs.keep(squares.sqrt().item(), folder / "expected.pt")


def test_experts_of_one_name_on_several_ranks_are_one_layer(package, tmp_path):
    ds_jobs.launch(2, train_experts, package, tmp_path)
    got = package.layers(tmp_path / "run")
    layer = next(each for each in got.layers if each.layer.endswith("deepspeed_experts.0"))
    assert (got.incomplete, layer.weight_norm) == ([], pytest.approx(torch.load(tmp_path / "expected.pt"), rel=1e-5))


def train_compressed(package, name, folder):
    onebit_oracle.compress_on_cpu()
    freeze = {"var_freeze_step": 3} if name == "ZeroOneAdam" else {"freeze_step": 3}
    optimizer = {"type": name, "params": {"lr": 1e-3, "eps": 1e-3, "comm_backend_name": "compressed", **freeze}}
    engine = ds_jobs.start(new_model(), 0, "fp16", optimizer=optimizer)
    package.watch(engine, run=folder / "run", every=1)
    for step in range(8):
        engine.backward(engine(batch(step)))
        engine.step()
    inner = engine.basic_optimizer
    errors = getattr(inner, "worker_errors", None) or [
        state["worker_error"][:each.numel()] for each, state in inner.state.items()]
    count = sum(each.numel() for each in engine.module.parameters() if each.requires_grad)
    masters = [each.detach().flatten() for each in inner.param_groups[0]["params"]]
    ds_jobs.keep(torch.cat(masters).double().norm().item(), folder / "weights.pt")
    torch.save(torch.cat(errors)[:count].double().norm().item(), folder / f"error-{dist.get_rank()}.pt")


@pytest.mark.parametrize("name", ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"])
def test_the_compression_error_is_deepspeeds(package, tmp_path, name):
    ds_jobs.launch(2, train_compressed, package, name, tmp_path)
    report = package._session.call("compression", {"run": str(tmp_path / "run")})
    assert report["absence"] == "" and report["frozen"]
    assert [rank["worker"] for rank in report["ranks"]] == pytest.approx(
        [torch.load(tmp_path / f"error-{rank}.pt") for rank in range(2)], rel=1e-5)
    norms = [layer.weight_norm for layer in package.layers(tmp_path / "run").layers]
    assert math.hypot(*norms) == pytest.approx(torch.load(tmp_path / "weights.pt"), rel=1e-5)
    assert "blocks.1" in report["map"]["rows"] and all(0 < value < 3 for value in report["map"]["values"])
