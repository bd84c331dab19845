"""Real Accelerate on CPU ranks: `save_state` of two models, and `load_state` as the judge.

Each model has its own optimizer and scheduler. The Job is hf_oracle's, and the case folder gets a subfolder with the
expected values of each model.
"""

import hf_oracle  # This comes first, as it sets what the others read on import.

# isort: split
import ds_oracle
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from safetensors.torch import save_file
from torch import nn

STEPS = 2
MODELS = ("first", "second")


def new_models(seed):
    """Two layers of each have one shape, so that shapes do not give away the names."""
    torch.manual_seed(seed)
    return [nn.Sequential(nn.Linear(5, width), nn.Linear(width, width), nn.Linear(width, width)) for width in (7, 9)]


def names():
    """Gives what `--names` takes for the folder."""
    return {"models": [{"groups": [[name for name, _ in model.named_parameters()]]} for model in new_models(0)]}


def new_accelerator(options):
    hf_oracle.run_on_cpu(options)
    if options.plain:
        return Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    if options.fsdp:
        plugin = FullyShardedDataParallelPlugin(fsdp_version=options.fsdp_version, state_dict_type=options.fsdp,
                                                use_orig_params=options.fsdp_version == 1 or None)
        return Accelerator(fsdp_plugin=plugin, step_scheduler_with_optimizer=False)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1,
              "zero_optimization": {"stage": options.stage, **hf_oracle.BUCKETS}}
    plugins = {name: DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False) for name in MODELS}
    return Accelerator(deepspeed_plugins=plugins, step_scheduler_with_optimizer=False)


def rank(options):
    accelerator = new_accelerator(options)
    is_deepspeed = not (options.plain or options.fsdp)
    runs = []
    for number, model in enumerate(new_models(1 if options.folder else 0)):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / (number + 1))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        if is_deepspeed:
            accelerator.state.select_deepspeed_plugin(MODELS[number])
        runs.append(accelerator.prepare(model, optimizer, scheduler))

    def train():
        for model, optimizer, scheduler in runs:
            loss = model(torch.randn(3, 5)).square().mean()
            if is_deepspeed:
                model.backward(loss)
                model.step()
            else:
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()

    def live(model, optimizer):
        if is_deepspeed:
            return hf_oracle.deepspeed_state(model)
        return hf_oracle.torch_state(model.module if options.plain and options.ranks > 1 else model, optimizer)

    if options.folder:
        accelerator.load_state(str(options.folder))
        hf_oracle.require_marked_random_state()
        for name, (model, optimizer, _) in zip(MODELS, runs, strict=True):
            hf_oracle.require_equal(live(model, optimizer), options.case / name)
            assert hf_oracle.adam_steps(optimizer) <= {STEPS}
        train()
        assert [run[1].param_groups[0]["lr"] for run in runs] == [rate * 0.5 ** (STEPS + 1) for rate in (0.1, 0.05)]
        return
    for _ in range(STEPS):
        train()
    hf_oracle.mark_random_state()
    accelerator.save_state(str(options.case / "saved"))
    for name, (model, optimizer, _) in zip(MODELS, runs, strict=True):
        values = live(model, optimizer)
        if dist.get_rank() == 0:
            (options.case / name).mkdir()
            save_file(values, options.case / name / "expected.safetensors")


def save(options):
    """Returns the folder of `save_state`."""
    ds_oracle.launch(options.ranks, rank, options)
    return options.case / "saved"


def resume(options):
    ds_oracle.launch(options.ranks, rank, options)
