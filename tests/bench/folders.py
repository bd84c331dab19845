"""Lets the real software save one input of the `folders` suite: folders.py NAME CASE."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "interop"))

import hf_oracle

# isort: split
import dcp_oracle
import ds_oracle
import lightning_oracle
import llama_oracle
import peft_oracle
import transformers
import variant_oracle
import verl_oracle

SIZES = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 8000, "head_dim": 128,
         "num_attention_heads": 8, "num_key_value_heads": 4}
TRAINERS = {"zero3": {"stage": 3}, "fsdp-sharded": {"fsdp": "SHARDED_STATE_DICT"},
            "fsdp-full": {"fsdp": "FULL_STATE_DICT"}, "plain": {"plain": True, "ranks": 1}}
VARIANTS = {"ulysses": {"sp": 2}, "autotp": {"tp": 2, "stage": 1}, "autoep": {"model": "mixtral", "ep": 2}}


def quantized(case, kind):
    hf_oracle.write_config(case / "base", **SIZES | {"num_hidden_layers": 32})
    hf_oracle.new_model(case / "base", seed=0).bfloat16().save_pretrained(case / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if kind == "nf4":
        return transformers.AutoModelForCausalLM.from_pretrained(
            case / "base", quantization_config=config, device_map="cpu").save_pretrained(case / "model")
    import test_quantized

    tensors = test_quantized.tensors_in(case / "base")
    for name in [name for name in tensors if "_proj" in name]:
        tensors |= test_quantized.fp8(name, tensors[name].float(), (128, 128))[0]
    return test_quantized.save(case / "model", tensors, quant_method="fp8", weight_block_size=[128, 128])


def save(name, case):
    kind, _, form = name.partition("-")
    if kind == "trainer":
        return hf_oracle.save(hf_oracle.Job(case, model=SIZES, **TRAINERS[form]))
    if kind == "lightning":
        return lightning_oracle.save(lightning_oracle.Job(case, form, width=2048, layers=12))
    if kind == "verl":
        job = verl_oracle.Job(case, strategy=form, expected=False)
        verl_oracle.write_config(case, **SIZES)
        verl_oracle.launch(2, job)
        return job.saved
    if kind == "torchtitan":
        return dcp_oracle.save_with_titan(dcp_oracle.Job(case, width=2048, layers=12))
    if kind == "lora":
        return peft_oracle.save(peft_oracle.Job(case, stage=3, model=SIZES, adapter={"r": 64}))
    if kind == "dcp":
        job = dcp_oracle.Job(case, width=2048, layers=12)
        dcp_oracle.save_as_safetensors(job, {"model": {"save_distributed": True}})
    elif kind == "llama":
        llama_oracle.launch(2, llama_oracle.Job(case, llama_oracle.THIRD | {"dim": 1024, "n_layers": 8}))
    elif kind in VARIANTS:
        sizes = SIZES | ({"num_hidden_layers": 3} if kind == "autoep" else {})
        run = variant_oracle.Run(dtype="fp32", steps=1, live=False, sizes=sizes, **VARIANTS[kind])
        ds_oracle.launch(2, variant_oracle.save, case, {".": run})
        return case / "checkpoint"
    else:
        quantized(case, kind)
    return case / "model"


if __name__ == "__main__":
    case = Path(sys.argv[2])
    case.mkdir(parents=True)
    checkpoint = save(sys.argv[1], case)
    for expected in case.glob("expected.*"):
        expected.unlink()
    (case / "case.json").write_text(json.dumps({"checkpoint": str(checkpoint.relative_to(case))}))
