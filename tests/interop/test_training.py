"""PyTorch, transformers and DeepSpeed judge our training.

The training data is exactly one batch long, so every step sees all of it, in whatever order, and the judges need not
know how we shuffle.
"""

import json
import os
import shutil
import subprocess

import gpt2_oracle
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

BATCH, LENGTH, VOCABULARY, STEPS = 12, 8, 61, 8
ADAM = {"lr": 3e-3, "betas": [0.9, 0.99], "eps": 1e-6, "weight_decay": 0.1}
CLIP = 0.8
MODELS = {
    "gpt2": transformers.GPT2Config(
        n_layer=2, n_embd=20, n_head=4, n_positions=16, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0,
        embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, initializer_range=0.2,
    ),
    "llama": transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=37, num_attention_heads=4, num_key_value_heads=2,
        max_position_embeddings=64, vocab_size=VOCABULARY, initializer_range=0.2,
        rope_parameters={"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0,
                         "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    ),
}  # fmt: skip


def write_inputs(folder):
    torch.manual_seed(0)
    for name, config in MODELS.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    np.save(folder / "ids.npy", torch.randint(VOCABULARY, (BATCH * LENGTH + 1,)).numpy())
    return folder


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def write_config(path, inputs, model="gpt2", stage=0, optimizer="AdamW", **keys):
    ids = str(inputs / "ids.npy")
    params = ADAM | ({"adam_w_mode": False} if optimizer == "Adam" else {})
    config = {
        "model": str(inputs / model),
        "data": {"train": ids, "validation": ids, "sequence_length": LENGTH},
        "steps": STEPS,
        "train_batch_size": BATCH,
        "gradient_clipping": CLIP,
        "optimizer": {"type": optimizer, "params": params},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, "stage3_param_persistence_threshold": 0},
    }
    path.write_text(json.dumps(config | keys))
    return path


def losses_of(run, kind="step"):
    lines = [line for file in sorted(run.glob("attempts/*/rank-0.jsonl")) for line in file.read_text().splitlines()]
    return [event["loss"] for event in map(json.loads, lines) if event["type"] == kind]


def merged(shardscope, checkpoint, out):
    shardscope("merge", checkpoint, out, "--optimizer", "--drop-tied")
    return load_file(out)


class Lamb(torch.optim.Optimizer):
    """The rule of DeepSpeed's FusedLamb, which runs only on GPUs."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, settings)

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        beta1, beta2 = group["betas"]
        for weight in group["params"]:
            state = self.state[weight]
            step = state["step"] = state.get("step", 0) + 1
            m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * weight.grad
            v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * weight.grad**2
            update = m / (v.sqrt() + group["eps"]) + group["weight_decay"] * weight
            trust = (weight.norm() / update.norm()).clamp(0.01, 10) if weight.any() and update.any() else 1
            weight -= group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step) * trust * update


def train_in_pytorch(inputs, model_name, optimizer_name):
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / model_name)
    make = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW, "Lamb": Lamb}[optimizer_name]
    optimizer = make(model.parameters(), **ADAM)
    windows = torch.from_numpy(np.load(inputs / "ids.npy")).unfold(0, LENGTH + 1, LENGTH)
    losses = []
    for step in range(STEPS + 1):  # the last pass is the validation
        loss = torch.nn.functional.cross_entropy(model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())
        losses.append(loss.item())
        if step < STEPS:
            optimizer.zero_grad()
            loss.backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP or step > 0
            optimizer.step()
    state = {name: weight.detach() for name, weight in model.named_parameters()}
    for name, weight in model.named_parameters():
        state |= {f"optimizer.{key}.{name}": optimizer.state[weight][key] for key in ("exp_avg", "exp_avg_sq")}
    return losses, state


@pytest.mark.parametrize(
    ("model", "optimizer", "stage", "ranks", "recompute"),
    [
        ("gpt2", "AdamW", 0, 2, False),
        ("gpt2", "AdamW", 1, 3, False),
        ("gpt2", "AdamW", 2, 2, False),
        ("gpt2", "AdamW", 3, 3, True),
        ("llama", "Adam", 3, 2, False),
        ("llama", "Lamb", 2, 3, True),
    ],
)
def test_follows_single_process_pytorch(shardscope, inputs, tmp_path, model, optimizer, stage, ranks, recompute):
    keys = {"gradient_accumulation_steps": 2, "activation_checkpointing": recompute}
    config = write_config(tmp_path / "config.json", inputs, model, stage, optimizer, **keys)
    run = tmp_path / "run"
    shardscope("train", config, "--out", run, "--ranks", ranks, "--device", "cpu")
    losses, state = train_in_pytorch(inputs, model, optimizer)
    assert losses_of(run) == pytest.approx(losses[:-1], abs=1e-5)
    assert losses_of(run, "validation") == pytest.approx([losses[0], losses[-1]], abs=1e-5)
    ours = merged(shardscope, run / "checkpoints", tmp_path / "ours.safetensors")
    torch.testing.assert_close(ours, state, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("stage", "scheduler", "params"),
    [
        (0, "WarmupDecayLR", {"total_num_steps": STEPS, "warmup_max_lr": 3e-3}),
        (2, "WarmupCosineLR", {"total_num_steps": STEPS, "warmup_min_ratio": 0.2, "warmup_type": "linear"}),
        (3, "WarmupLR", {"warmup_min_lr": 1e-3, "warmup_max_lr": 3e-3}),
    ],
)
def test_deepspeed_takes_over_and_hands_back(shardscope, inputs, tmp_path, stage, scheduler, params):
    schedule = {"type": scheduler, "params": params | {"warmup_num_steps": 4}}
    config = write_config(tmp_path / "config.json", inputs, stage=stage, scheduler=schedule)
    train = ["train", config, "--device", "cpu", "--out"]
    unbroken, first, last, judge = (tmp_path / name for name in ("unbroken", "first", "last", "judge"))
    shardscope(*train, unbroken, "--ranks", 2)
    shardscope(*train, first, "--ranks", 2, "--until", 3)

    theirs = gpt2_oracle.take_over(config, first / "checkpoints", judge, steps=6)
    saved = merged(shardscope, first / "checkpoints", tmp_path / "first.safetensors")
    torch.testing.assert_close(load_file(judge / "loaded.safetensors"), saved, rtol=0, atol=0)

    shardscope(*train, last, "--ranks", 3, "--resume", judge / "checkpoint")
    assert losses_of(first) + theirs + losses_of(last) == pytest.approx(losses_of(unbroken), abs=1e-5)
    ends = [merged(shardscope, run / "checkpoints", run / "end.safetensors") for run in (last, unbroken)]
    torch.testing.assert_close(*ends, rtol=0, atol=2e-4)


def test_a_fine_tuned_model_keeps_its_tokenizer_files_and_code(shardscope, inputs, tmp_path):
    folder = shutil.copytree(inputs / "gpt2", tmp_path / "pretrained")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    carried = {
        "chat_template.jinja": "{{ messages }}",
        "added_tokens.json": '{"<tool>": 60}',
        "modeling_own.py": "from .layers import Base\n\nclass OwnModel(Base):\n    pass\n",
        "layers.py": "from transformers import GPT2LMHeadModel as Base\n",
    }
    for name, text in (carried | {"private.py": ""}).items():
        (folder / name).write_text(text)
    config_file = write_config(tmp_path / "config.json", inputs, folder, steps=2, save_interval=1)
    shardscope("train", config_file, "--out", tmp_path / "run", "--device", "cpu")
    shutil.rmtree(folder)
    shardscope("merge", tmp_path / "run/checkpoints", tmp_path / "tuned")

    for output in ("run/checkpoints/global_step1", "run/checkpoints/global_step2", "tuned"):
        assert {name: (tmp_path / output / name).read_text() for name in carried} == carried
        assert json.loads((tmp_path / output / "config.json").read_text())["auto_map"] == config["auto_map"]
        assert not (tmp_path / output / "private.py").exists()


def test_distilgpt2_is_fine_tuned_merged_and_loaded(shardscope, build, tmp_path):
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    try:
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    alone = os.environ | {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}
    probe = [build / "tests/bin/training_probe", "cpu", "logits", folder, tmp_path / "logits"]
    subprocess.run(probe, check=True, env=alone, timeout=600)
    ours = torch.from_numpy(np.fromfile(tmp_path / "logits", np.float32)).view(16, -1)
    torch.testing.assert_close(ours, original(torch.arange(16)[None] * 7).logits[0].detach(), rtol=0, atol=1e-3)

    text = "A shard is a slice of a flat buffer, and each rank keeps the moments of its own shard only. " * 2
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids[:33])
    ids.numpy().astype(np.uint16).tofile(tmp_path / "ids.bin")
    config = {
        "model": folder,
        "data": {"train": "ids.bin", "validation": "ids.bin", "sequence_length": 16},
        "steps": 3,
        "train_batch_size": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    shardscope("train", tmp_path / "config.json", "--out", tmp_path / "run", "--ranks", 2, "--device", "cpu")
    shardscope("merge", tmp_path / "run/checkpoints", tmp_path / "tuned")
    tuned, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    windows = ids.unfold(0, 17, 16)
    before, after = (model(windows, labels=windows).loss.item() for model in (original, tuned))
    assert after == pytest.approx(losses_of(tmp_path / "run", "validation")[-1], abs=1e-3)
    assert after < before - 0.5
