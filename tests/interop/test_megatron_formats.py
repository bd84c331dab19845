"""Megatron saves one state in each of its forms, and loads what we make of them at other degrees."""

import argparse
import json
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron_models import LLAMA_ARGS, flags_of
from megatron_oracle import Job, launch
from safetensors.torch import load_file

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

BY_NAME = "fully_reshardable"
FORMS = (BY_NAME, "dp_reshardable", "dp_zero_gather_scatter", "torch")
DISTRIBUTED = "--bf16 --use-distributed-optimizer"
TIED = LLAMA_ARGS.replace("--untie-embeddings-and-output-weights", "--qk-layernorm")
EXPERTS = f"{LLAMA_ARGS} --num-experts 4 --moe-ffn-hidden-size 20 --moe-token-dispatcher-type alltoall"
# Each run has its model, its ranks and the rest of its arguments.
RUNS = {
    "3d": (TIED, 4, f"{DISTRIBUTED} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
                    "--decoder-first-pipeline-num-layers 1"),
    "virtual": (TIED, 4, f"{DISTRIBUTED} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
                         "--overlap-grad-reduce --ddp-bucket-size 1500"),
    "experts": (EXPERTS, 4, f"{DISTRIBUTED} --tensor-model-parallel-size 2 --expert-model-parallel-size 2 "
                            "--expert-tensor-parallel-size 1 --sequence-parallel"),
    "fp16": (LLAMA_ARGS, 2, "--fp16 --initial-loss-scale 256 --tensor-model-parallel-size 2"),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(run):
        if run not in folders:
            model, ranks, rest = RUNS[run]
            folders[run] = tmp_path_factory.mktemp(run)
            launch(ranks, Job(f"{model} {rest}", 2, folders[run], FORMS if DISTRIBUTED in rest else (BY_NAME, "torch")))
        return folders[run]

    return folder_of


def assert_same_state(shardscope, a, b):
    report = json.loads(shardscope("diff", a, b, "--json", status=None).stdout)
    assert (report["differences"], report["only_in_a"], report["only_in_b"]) == ([], [], [])
    assert [each["name"] for each in report["settings"] if not each["name"].startswith("args.")] == []
    assert report["tensors_compared"] >= 3 * 27


@pytest.mark.parametrize("run", RUNS)
def test_state_by_position_is_the_state_that_megatron_names(shardscope, saved, run):
    for form in {each.name for each in saved(run).iterdir() if each.is_dir()} - {BY_NAME}:
        assert "warning" not in shardscope("verify", "--deep", saved(run) / form).stdout
        assert_same_state(shardscope, saved(run) / BY_NAME, saved(run) / form)


def test_named_state_is_what_pytorch_reads(shardscope, saved, tmp_path):
    state = {
        "optimizer.state.exp_avg_sq.decoder.layers.mlp.experts.experts.linear_fc1.weight": torch.zeros(4, 4, 40, 24)
    }
    dcp.load(state, checkpoint_id=saved("experts") / BY_NAME / "iter_0000002")
    shardscope("merge", saved("experts") / "dp_reshardable", tmp_path / "x.safetensors", "--optimizer")
    ours = load_file(tmp_path / "x.safetensors")
    expected = next(iter(state.values()))[3, 2]
    assert expected.any()
    assert torch.equal(
        ours["optimizer.exp_avg_sq.decoder.layers.3.mlp.experts.local_experts.2.linear_fc1.weight"], expected
    )


@pytest.mark.parametrize("run, form, layout", [
    ("3d", "dp_reshardable", "megatron --tp 1 --pp 1 --dp 2"),
    ("3d", "torch", "megatron-torch --tp 1 --pp 2 --partition 0,1,3,4"),
    ("virtual", "dp_zero_gather_scatter", "megatron-torch --dp 1"),
    ("experts", "torch", "megatron --tp 1 --ep 1 --dp 1 --pp 2"),
    ("experts", "dp_reshardable", "megatron-torch --ep 4"),
    ("fp16", BY_NAME, "megatron-torch --tp 1 --pp 2"),
    ("fp16", "torch", "megatron --tp 1"),
])
def test_megatron_loads_ours_at_other_degrees(shardscope, saved, tmp_path, run, form, layout):
    done = shardscope("reshape", saved(run) / form, tmp_path / "ours", "--json", "--format", *layout.split())
    assert_same_state(shardscope, saved(run) / BY_NAME, tmp_path / "ours")
    degrees = json.loads(done.stdout)["topology"]
    kept = " ".join(re.findall(r"--overlap-grad-reduce.*|--sequence-parallel", RUNS[run][2]))
    launch(degrees["dp"] * degrees["tp"] * degrees["pp"],
           Job(f"{RUNS[run][0]} {kept} {flags_of(done)} --load {tmp_path / 'ours'}", 0, tmp_path, (BY_NAME,)))
    assert_same_state(shardscope, saved(run) / BY_NAME, tmp_path / BY_NAME)


def test_an_edited_run_goes_on_with_its_own_random_state(shardscope, saved, tmp_path):
    model, ranks, rest = RUNS["fp16"]
    done = shardscope("edit", saved("fp16") / "torch", tmp_path / "edited", "--set", "lr=2e-3", "--json")
    assert "--no-load-rng" not in flags_of(done)
    launch(ranks, Job(f"{model} {rest} --ckpt-format torch --lr 2e-3 --load {tmp_path / 'edited'}", 1, tmp_path))
    summary = json.loads(shardscope("inspect", tmp_path / "saved", "--json").stdout)
    assert [(group["step"], group["hyperparameters"]["lr"]) for group in summary["groups"]] == [(3, 2e-3)] * 2


def rewritten(source, folder, change):
    shutil.copytree(source, folder)
    for file in folder.glob("*/*/model_optim_rng.pt"):
        root = torch.load(file, weights_only=False)
        change(root)
        torch.save(root, file)
    return folder


def renaming(*replacements):
    def rename(root):
        for pattern, replacement in replacements:
            root["model"] = {re.sub(pattern, replacement, key): value for key, value in root["model"].items()}
        del root["optimizer"]

    return rename


@pytest.mark.parametrize("run, change", [
    ("experts", renaming((r"input_layernorm\.", "self_attention.linear_qkv.layer_norm_"),
                         (r"local_experts\.(\d)\.(linear_fc\d\.weight)", r"\2\1"))),
    ("3d", renaming((r"pre_mlp_layernorm", "post_attention_norm"), ("linear_qkv", "query_key_value"),
                    ("linear_proj", "dense"), ("linear_fc1", "dense_h_to_4h"), ("linear_fc2", "dense_4h_to_h"),
                    ("^decoder", "language_model.encoder"), ("^embedding", "language_model.embedding"),
                    ("^output_layer", "word_embeddings_for_head"))),
], ids=["transformer-engine", "before-core"])
def test_other_layers_names_are_read(shardscope, saved, tmp_path, run, change):
    other = rewritten(saved(run) / "torch", tmp_path / "other", change)
    for source in (other, saved(run) / "torch"):
        shardscope("merge", source, tmp_path / f"{source.name}-model", "--dtype", "bf16", "--allow-loss")
    shardscope("diff", tmp_path / "other-model", tmp_path / "torch-model", "--weights-only")


def test_state_for_transformer_engine_has_its_order(shardscope, saved, tmp_path):
    shardscope("reshape", saved("experts") / "torch", tmp_path / "ours", "--tp", 1, "--ep", 1, "--transformer-impl",
               "transformer_engine")
    rank = tmp_path / "ours/iter_0000002/mp_rank_00"
    model = torch.load(rank / "model_optim_rng.pt", weights_only=False)["model"]
    names = [name for name in model if name.startswith("decoder.layers.0.") and "_extra_state" not in name]
    assert [name.split(".", 3)[3] for name in names] == [
        "self_attention.linear_proj.weight", "self_attention.linear_qkv.layer_norm_weight",
        "self_attention.linear_qkv.weight", "pre_mlp_layernorm.weight", "mlp.router.weight",
        *(f"mlp.experts.linear_fc{layer}.weight{expert}" for layer in (1, 2) for expert in range(4))]
    assert_same_state(shardscope, saved("experts") / BY_NAME, tmp_path / "ours")


@pytest.mark.parametrize("key, value", [
    ("rotary_interleaved", True), ("apply_layernorm_1p", True), ("rotary_percent", 0.5), ("squared_relu", True),
    ("window_size", (3, 3)), ("normalization", "LayerNorm")])
def test_a_setting_without_a_counterpart_is_refused_by_name(shardscope, saved, tmp_path, key, value):
    shardscope("merge", saved("fp16") / "torch", tmp_path / "model")
    changed = rewritten(saved("fp16") / "torch", tmp_path / "changed", lambda root: setattr(root["args"], key, value))
    named = {"apply_layernorm_1p": "layernorm_zero_centered_gamma", "window_size": "window"}.get(key, key)
    for command in (["merge", changed, tmp_path / "out"], ["reshape", changed, tmp_path / "out", "--format", "dcp"]):
        assert named in shardscope(*command, status=2).stderr
        assert named in shardscope(*command, "--model", tmp_path / "model", status=2).stderr
    shardscope("reshape", changed, tmp_path / "out", "--format", "dcp", "--keep-names")


def test_a_tensor_without_a_counterpart_is_refused_by_name(shardscope, saved, tmp_path):
    def add_norm(root):
        root["model"]["decoder.layers.1.post_mlp_layernorm.weight"] = torch.ones(24)
        del root["optimizer"]

    changed = rewritten(saved("fp16") / "torch", tmp_path / "changed", add_norm)
    assert "layers.1.post_mlp_layernorm" in shardscope("merge", changed, tmp_path / "out", status=2).stderr
    shardscope("merge", changed, tmp_path / "model", "--drop", "*post_mlp*")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    refused = shardscope("reshape", tmp_path / "model", tmp_path / "out", "--format", "megatron", status=2)
    assert "hidden_act" in refused.stderr


def test_state_in_another_order_is_not_named(shardscope, saved, tmp_path):
    def swap_layers(root):
        root["model"] = dict(sorted(root["model"].items(), key=lambda item: "layers.0." in item[0]))

    changed = rewritten(saved("3d") / "torch", tmp_path / "changed", swap_layers)
    refused = shardscope("reshape", changed, tmp_path / "out", "--tp", 1, status=2)
    assert "cannot be given to its parameters" in refused.stderr


def test_without_args_the_files_and_the_run_config_say_enough(shardscope, saved, tmp_path):
    bare = rewritten(saved("3d") / "torch", tmp_path / "bare", lambda root: root.pop("args"))
    shardscope("merge", saved("3d") / "torch", tmp_path / "expected")
    shardscope("merge", bare, tmp_path / "by-run-config")
    (bare / "iter_0000002/run_config.yaml").unlink()
    shardscope("merge", bare, tmp_path / "by-model", "--model", tmp_path / "expected")
    for folder in (tmp_path / "by-run-config", tmp_path / "by-model"):
        shardscope("diff", folder, tmp_path / "expected")
        assert (folder / "config.json").read_text() == (tmp_path / "expected/config.json").read_text()


@pytest.mark.parametrize("form, file", [("torch", "mp_rank_01_001/model_optim_rng.pt"),
                                        ("torch", "mp_rank_00_000/distrib_optim.pt"),
                                        ("dp_reshardable", "__3_0.distcp")])
def test_a_missing_file_is_named(shardscope, saved, tmp_path, form, file):
    shutil.copytree(saved("3d") / form, tmp_path / "damaged")
    (tmp_path / "damaged/iter_0000002" / file).unlink()
    assert file in shardscope("verify", tmp_path / "damaged", status=1).stdout
    assert file in shardscope("merge", tmp_path / "damaged", tmp_path / "out", status=1).stderr


def test_replacing_an_output_leaves_no_file_of_the_other_format(shardscope, saved, tmp_path):
    for options in (["megatron-torch"], ["megatron"], ["megatron-torch", "--tp", 1]):
        shardscope("reshape", saved("3d") / "torch", tmp_path / "out", "--force", "--format", *options)
    assert sorted(each.name for each in (tmp_path / "out/iter_0000002").iterdir()) == [
        "mp_rank_00_000", "mp_rank_00_001", "train_state.pt"]
    args = torch.load(tmp_path / "out/iter_0000002/mp_rank_00_001/model_optim_rng.pt", weights_only=False)["args"]
    assert isinstance(args, argparse.Namespace)
    assert (args.tensor_model_parallel_size, args.world_size, args.padded_vocab_size) == (1, 2, 128)
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "2"
