"""What a PyTorch user would run in place of our commands, and an independent check of a merge."""

import json
import resource
import sys
import time
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def load(file):
    return list(tensors_in(torch.load(file, weights_only=False)))


def shards(folder):
    return sorted(Path(folder).rglob("*.pt"))


def verify(folder):
    for file in shards(folder):
        with zipfile.ZipFile(file) as archive:
            assert archive.testzip() is None


def diff(a, b):
    for first, second in zip(shards(a), shards(b), strict=True):
        assert all(torch.equal(x, y) for x, y in zip(load(first), load(second), strict=True))


def doctor(folder):
    for file in shards(folder):
        state = torch.load(file, weights_only=False)
        for tensor in tensors_in(state):
            if tensor.is_floating_point() and tensor.numel():
                assert tensor.norm().isfinite() and tensor.min() <= tensor.max()
        for moments in state.get("optimizer_state_dict", {}).get("base_optimizer_state", {}).get("state", {}).values():
            assert (moments["exp_avg"] / (moments["exp_avg_sq"].sqrt() + 1e-8)).abs().max() < 29


def same_weights(ours, theirs):
    merged = load_file(ours)
    expected = {name: value for file in Path(theirs).glob("*.bin") for name, value in torch.load(file).items()}
    assert merged.keys() == expected.keys()
    # zero_to_fp32.py turns integer buffers into floats.
    assert all(torch.equal(value.float(), expected[name].float()) for name, value in merged.items())


def average_shards(output, *folders):
    """Adds up each rank's masters, and leaves them in shards, which spares it the work of joining them."""
    for index, files in enumerate(zip(*(sorted(Path(f).rglob("*optim_states.pt")) for f in folders), strict=True)):
        sums = None
        for file in files:
            masters = torch.load(file, weights_only=False)["optimizer_state_dict"]["single_partition_of_fp32_groups"]
            sums = masters if sums is None else [a.data.add_(b.data) for a, b in zip(sums, masters, strict=True)]
        Path(output).mkdir(exist_ok=True)
        torch.save([each / len(files) for each in sums], Path(output) / f"{index}.pt")


def average_models(output, *folders):
    sums = {}
    for folder in folders:
        for name, value in load_file(Path(folder) / "model.safetensors").items():
            sums[name] = sums[name].add_(value) if name in sums else value.clone()
    torch.save({name: value / len(folders) for name, value in sums.items()}, output)


def make_models(folder):
    """Saves four Llamas of 305M parameters, and a LoRA adapter of rank 16 on all linear layers of the last."""
    import peft
    import transformers

    config = transformers.LlamaConfig(vocab_size=32000, hidden_size=1024, intermediate_size=3504, num_hidden_layers=16,
                                      num_attention_heads=16)
    for seed in range(4):
        torch.manual_seed(seed)
        model = transformers.LlamaForCausalLM(config)
        model.save_pretrained(Path(folder) / str(seed))
    adapter = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, adapter).save_pretrained(Path(folder) / "adapter")


def _timed(work):
    """Prints the seconds and the further megabytes that the work takes, without those of importing."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    values = work()
    seconds = time.perf_counter() - start
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6
    size = sum({each.data_ptr(): each.nbytes for each in values.values()}.values()) / 1e6
    total = sum(each.sum(dtype=torch.float64).item() for name, each in values.items() if name.endswith("weight"))
    print(json.dumps({"seconds": seconds, "grown": grown, "size": size, "sum": total}))


def deepspeeds_state_dict(checkpoint):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    _timed(lambda: get_fp32_state_dict_from_zero_checkpoint(checkpoint))


def our_state_dict(checkpoint):
    import shardscope

    _timed(lambda: dict(shardscope.open(checkpoint).state_dict()))


def accelerate(checkpoint, output):
    from accelerate.utils import merge_fsdp_weights  # This is what `accelerate merge-weights` calls.

    merge_fsdp_weights(f"{checkpoint}/pytorch_model_fsdp_0", output)


def dcp_to_torch_save(checkpoint, output):
    from torch.distributed.checkpoint import format_utils

    format_utils.dcp_to_torch_save(checkpoint, output)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
