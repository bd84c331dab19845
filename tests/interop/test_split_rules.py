"""Tensor-parallel models of each family, cut here with PyTorch by the family's own conventions."""

import argparse
import json
import re
from types import SimpleNamespace

import pytest
import torch
from deepspeed.checkpoint.universal_checkpoint import SubparamShape, load_hp_checkpoint_state
from safetensors.torch import load_file

WIDTH, VOCABULARY = 8, 13


def cut(axis, *parts):
    def slice_of(tensor, rank, ranks):
        return torch.cat(
            [part.chunk(ranks, axis)[rank] for part in tensor.split(parts or tensor.shape[axis], axis)], axis
        )

    return slice_of


def copied(tensor, rank, ranks):
    return tensor


def summed(tensor, rank, ranks):
    return tensor if rank == 0 else torch.zeros_like(tensor)


def vocabulary(tensor, rank, ranks):
    return torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % (4 * ranks))).chunk(ranks)[rank]


def block(attention, qkv, qkv_rows, up, up_rows, down, bias):
    return {
        "input_layernorm.weight": ((WIDTH,), copied),
        f"{attention}.{qkv}.weight": ((sum(qkv_rows), WIDTH), cut(0, *qkv_rows)),
        f"mlp.{up}.weight": ((sum(up_rows), WIDTH), cut(0, *up_rows)),
        f"mlp.{up}.bias": ((sum(up_rows),), cut(0, *up_rows)),
        f"mlp.{down}.weight": ((WIDTH, 12), cut(1)),
        f"mlp.{down}.bias": ((WIDTH,), bias),
    }


def family(prefix, tensors, embedding, **client):
    tensors = {prefix + name: value for name, value in tensors.items()} | {embedding: ((VOCABULARY, WIDTH), vocabulary)}
    client.setdefault("args", argparse.Namespace(make_vocab_size_divisible_by=4))
    return SimpleNamespace(tensors=tensors, client={"checkpoint_info": {"original_vocab_size": VOCABULARY}} | client)


MEGATRON = ("self_attention", "query_key_value", [24], "dense_h_to_4h")
FAMILIES = {
    "bloom": family(
        "3.",
        block(*MEGATRON, [12], "dense_4h_to_h", copied) | {"word_embeddings.norm.weight": ((WIDTH,), copied)},
        "1.word_embeddings.weight",
    ),
    "megatron-deepspeed": family(
        "language_model.encoder.layers.0.",
        block(*MEGATRON, [12, 12], "dense_4h_to_h", copied),
        "language_model.embedding.word_embeddings.weight",
    ),
    "gpt-neox": family(
        "sequential.2.",
        block("attention", "query_key_value", [16, 8, 8], "linear1", [12, 12], "linear2", summed),
        "sequential.0.word_embeddings.weight",
        args={"make_vocab_size_divisible_by": 4, "gpt_j_residual": True, "num_attention_heads": 8, "num_kv_heads": 4},
    ),
    "megatron-core": family(
        "decoder.layers.0.",
        block("self_attention", "linear_qkv", [16], "linear_fc1", [12, 12], "linear_fc2", copied),
        "embedding.word_embeddings.weight",
    ),
    "declared": family(
        "h.",
        block("attn", "fused", [16, 4, 4], "up", [12, 12], "down", copied),
        "words",
        universal_checkpoint_info={
            "vocabulary_parameter_patterns": ["words"],
            "tp_replicated_parameter_patterns": [".*norm", ".*down.bias"],
            "parameter_with_2_sub_params_cat_dim_0": [".*up"],
            "parameter_with_row_parallelism_patterns": [".*down.weight"],
            "parameter_with_sub_params": [vars(SubparamShape([".*fused"], ((16, 4, 4), WIDTH), 0))],
        },
    ),
}


def whole_model(model):
    return {name: torch.randn(shape) for name, (shape, _) in model.tensors.items()}


def slices_of(model, whole, ranks):
    return [
        {name: slice_of(whole[name], rank, ranks).clone() for name, (_, slice_of) in model.tensors.items()}
        for rank in range(ranks)
    ]


def save(folder, modules, client):
    folder.mkdir()
    for rank, module in enumerate(modules):
        root = {"module": module, "dp_world_size": 1, "mp_world_size": len(modules), "global_steps": 1}
        torch.save(root | client, folder / f"mp_rank_{rank:02}_model_states.pt")
    return folder


def modules_in(folder, ranks):
    return [
        dict(torch.load(next(folder.glob(f"*/mp_rank_{rank:02}_model_states.pt")), weights_only=False)["module"])
        for rank in range(ranks)
    ]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("model", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("before, after", [(1, 4), (2, 1), (4, 2)])
def test_each_family_is_joined_and_cut_its_own_way(shardscope, tmp_path, model, before, after):
    whole = whole_model(model)
    source = save(tmp_path / "source", slices_of(model, whole, before), model.client)
    shardscope("merge", source, tmp_path / "merged.safetensors")
    assert_same(load_file(tmp_path / "merged.safetensors"), whole)
    shardscope("reshape", source, tmp_path / "out", "--tp", after)
    assert_same(modules_in(tmp_path / "out", after), slices_of(model, whole, after))


def test_deepspeed_cuts_our_universal_tensors_like_the_model(shardscope, tmp_path):
    model = FAMILIES["declared"]
    whole = whole_model(model)
    shardscope(
        "reshape",
        save(tmp_path / "source", slices_of(model, whole, 2), model.client),
        tmp_path / "out",
        "--format",
        "universal",
        "--names",
        json.dumps({"groups": [list(whole)]}),
    )
    for name, expected in slices_of(model, whole, 4)[3].items():
        parameter, loaded = torch.empty_like(expected), torch.empty(expected.numel())
        address = SimpleNamespace(start=0, numel=expected.numel())
        parameter._hp_mapping = SimpleNamespace(
            lp_fragment_address=address, get_hp_fragment=lambda loaded=loaded: loaded
        )
        load_hp_checkpoint_state(parameter, next(tmp_path.glob(f"out/*/zero/{name}")), 3, 4)
        assert_same(loaded, expected.flatten())


def test_replicas_are_summed_and_averaged_and_kept_at_the_same_degree(shardscope, tmp_path):
    model = FAMILIES["gpt-neox"]
    modules = slices_of(model, whole_model(model), 2)
    bias, norm = "sequential.2.mlp.linear2.bias", "sequential.2.input_layernorm.weight"
    modules[1] |= {bias: torch.randn(WIDTH), norm: torch.randn(WIDTH)}
    source = save(tmp_path / "source", modules, model.client)
    shardscope("merge", source, tmp_path / "merged.safetensors")
    merged = load_file(tmp_path / "merged.safetensors")
    assert_same(
        [merged[bias], merged[norm]], [modules[0][bias] + modules[1][bias], (modules[0][norm] + modules[1][norm]) / 2]
    )
    shardscope("reshape", source, tmp_path / "out", "--dp", 3)
    assert_same(modules_in(tmp_path / "out", 2), modules)


def test_the_user_decides_about_replicas_that_differ(shardscope, tmp_path):
    model, norm = FAMILIES["declared"], "h.input_layernorm.weight"
    modules = slices_of(model, whole_model(model) | {norm: torch.ones(WIDTH)}, 2)
    modules[1][norm][5] = 1.5
    arguments = ("merge", save(tmp_path / "source", modules, model.client), tmp_path / "out.safetensors", "--force")
    assert re.search(
        rf"{norm} .* by up to 0.5, at \[5\], between ranks 0 and 1", shardscope(*arguments, status=1).stderr
    )
    for choice, value in (("first", 1), ("mean", 1.25)):
        shardscope(*arguments, "--replicas", choice)
        assert load_file(tmp_path / "out.safetensors")[norm][5] == value


def with_rules(tmp_path, *rules):
    (tmp_path / "rules.json").write_text(json.dumps({"version": 1, "rules": rules}))
    return "--rules", tmp_path / "rules.json"


@pytest.mark.parametrize("drift", [0, 1e-3])
@pytest.mark.parametrize("copy", [torch.randn(4, WIDTH), torch.ones(4)], ids=["matrix", "constant"])
def test_undeclared_copies_are_not_joined(shardscope, tmp_path, copy, drift):
    model, out = FAMILIES["declared"], tmp_path / "out.safetensors"
    column = {"h.column.weight": torch.randn(6, WIDTH), "h.column.bias": torch.zeros(6)}
    modules = [
        module | {"h.router": copy + rank * drift} | {key: full.chunk(2)[rank].clone() for key, full in column.items()}
        for rank, module in enumerate(slices_of(model, whole_model(model), 2))
    ]
    source = save(tmp_path / "source", modules, model.client)
    assert "divides 1 tensor: h.router." in shardscope("merge", source, out, status=2).stderr
    shardscope("reshape", source, tmp_path / "same", "--dp", 2)
    assert_same(modules_in(tmp_path / "same", 2), modules)
    rules = with_rules(tmp_path, {"pattern": ".*router", "split": "replicated"})
    shardscope("merge", source, out, *rules, "--replicas", "first")
    assert_same({name: load_file(out)[name] for name in [*column, "h.router"]}, column | {"h.router": copy})


def test_no_rule_joins_equal_values_unless_it_says_so(shardscope, tmp_path):
    model, name = FAMILIES["megatron-core"], "decoder.layers.0.self_attention.linear_qkv.weight"
    modules = slices_of(model, whole_model(model), 2)
    modules[1][name] = modules[0][name]
    arguments = ("merge", save(tmp_path / "source", modules, model.client), tmp_path / "out.safetensors")
    assert name in shardscope(*arguments, status=2).stderr
    rule = {"pattern": ".*qkv.weight", "split": 0}
    assert "the same values" in shardscope(*arguments, *with_rules(tmp_path, rule), status=2).stderr
    shardscope(*arguments, *with_rules(tmp_path, rule | {"equal_slices": True}))
    assert_same(load_file(tmp_path / "out.safetensors")[name], modules[0][name].repeat(2, 1))


def test_stored_rules_may_begin_with_a_byte_order_mark(shardscope, tmp_path):
    weight = torch.randn(4, 6)
    client = {"shardscope_rules": '\ufeff{"rules": [{"pattern": "a.weight", "split": 1}]}'}
    source = save(tmp_path / "source", [{"a.weight": part.clone()} for part in weight.chunk(2, 1)], client)
    shardscope("merge", source, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors")["a.weight"], weight)


def test_copies_that_deepspeeds_converter_joined(shardscope, tmp_path):
    model, router = FAMILIES["declared"], torch.randn(4, WIDTH)
    modules = [module | {"h.router": router} for module in slices_of(model, whole_model(model), 2)]
    rules = with_rules(tmp_path, {"pattern": ".*router", "split": 0, "equal_slices": True})
    source, names = save(tmp_path / "source", modules, model.client), json.dumps({"groups": [list(modules[0])]})
    shardscope("reshape", source, tmp_path / "in", "--format", "universal", "--names", names, *rules)
    for file in tmp_path.glob("in/*/*model_states.pt"):
        root = torch.load(file, weights_only=False)
        del root["shardscope_rules"]
        torch.save(root, file)
    arguments = ("merge", tmp_path / "in", tmp_path / "out.safetensors")
    assert "h.router" in shardscope(*arguments, status=2).stderr
    shardscope(*arguments, *with_rules(tmp_path, {"pattern": ".*router", "split": "replicated"}))
    assert_same(load_file(tmp_path / "out.safetensors")["h.router"], router)


@pytest.mark.parametrize(
    "rules, complaint",
    [
        ([{"pattern": "mlp.up", "split": 0}], "'mlp.up' matches no tensor"),
        ([{"pattern": ".*up.*", "split": 0}, {"pattern": ".*up.bias", "split": 0, "parts": [1, 1]}], "never applies"),
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rule_without_effect_is_refused(shardscope, tmp_path, rules, complaint, ranks):
    model = FAMILIES["declared"]
    source = save(tmp_path / "source", slices_of(model, whole_model(model), ranks), model.client)
    arguments = ("reshape", source, tmp_path / "out", "--tp", 4, *with_rules(tmp_path, *rules))
    assert complaint in shardscope(*arguments, status=2).stderr


def test_a_missing_rule_prints_a_file_to_fill_in(shardscope, tmp_path):
    whole = {"a.weight": torch.randn(4, 6), "b.weight": torch.randn(6, 4)}
    modules = [
        {"a.weight": a, "b.weight": b}
        for a, b in zip(whole["a.weight"].chunk(2, 1), whole["b.weight"].chunk(2), strict=True)
    ]
    source = save(
        tmp_path / "source", [{name: value.clone() for name, value in module.items()} for module in modules], {}
    )
    shardscope("reshape", source, tmp_path / "same", "--dp", 2)
    assert_same(modules_in(tmp_path / "same", 2), modules)

    message = shardscope("merge", source, tmp_path / "out.safetensors", status=2).stderr
    template = message[message.index("{\n") :]
    assert [rule["split"] for rule in json.loads(template)["rules"]] == ["?", "?"]
    filled = template.replace('"?"', "1", 1).replace('"?"', "0", 1).replace("\n", " // mine\r\n")
    (tmp_path / "my rülés.json").write_text(filled, encoding="utf-8-sig")
    shardscope("reshape", source, tmp_path / "one", "--tp", 1, "--rules", tmp_path / "my rülés.json")
    shardscope("reshape", tmp_path / "one", tmp_path / "two", "--tp", 2)  # the output remembers its rules
    assert_same([modules_in(tmp_path / "one", 1), modules_in(tmp_path / "two", 2)], [[whole], modules])
