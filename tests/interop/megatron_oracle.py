#!/usr/bin/env python3
"""Megatron's own trainer on CPU ranks: it parses its arguments, builds, loads, trains and saves as it does on GPUs.

  megatron_oracle.py RANKS STEPS MEGATRON'S ARGUMENTS...
"""

import contextlib
import copy
import enum
import io
import logging
import os
import shlex
import signal
import sys
import tempfile
import typing
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import typing_extensions

# This is all that Megatron needs of Python 3.12. Early releases of 3.11 pickle an enum by its name.
typing.override = typing_extensions.override
enum.Enum.__reduce_ex__ = signal.Signals.__reduce_ex__ = lambda self, protocol: (type(self), (self.value,))
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core import mpu, tensor_parallel
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.enums import ModelType
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.rerun_state_machine import get_rerun_state_machine
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.utils import get_model_config, unwrap_model
    from megatron.training import argument_utils, arguments, checkpointing, global_vars, initialize, training

BATCH, LENGTH = 4, 8

# Without these, Megatron needs Transformer Engine, Apex or a GPU.
ON_CPU = """
--transformer-impl local --distributed-backend gloo --use-cpu-initialization --no-gradient-accumulation-fusion
--no-persist-layer-norm --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion
--no-rope-fusion --no-one-logger --tokenizer-type NullTokenizer
"""
# Dropout and auxiliary losses would keep another framework from taking the same step.
SCHEDULE = f"""
--seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {BATCH} --train-iters 100 --lr 1e-3
--lr-decay-style constant --clip-grad 0 --hidden-dropout 0 --attention-dropout 0 --eval-interval 100
--save-interval 100 --moe-router-bias-update-rate 0
"""


@dataclass
class Job:
    arguments: str
    steps: int = 0
    # It gets a folder for each of `forms`, and the logits before the first step and after the last.
    out: Path | None = None
    # Each is "torch", or a sharding type of torch_dist. The empty one is what the arguments ask for.
    forms: tuple = ("",)
    # The checkpoint before the last step is saved too.
    saves_twice: bool = False


def tokens_of(step, vocabulary):
    return torch.randint(vocabulary, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))


class Anything:
    """Stands for a stream, an event or a device's properties."""

    major, minor, total_memory = 8, 0, 1

    def __init__(self, *arguments, **keywords):
        pass

    def __getattr__(self, name):
        return Anything

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if keywords.get("device") == 0 or "cuda" in str(keywords.get("device")):
            keywords["device"] = "cpu"
        keywords.pop("pin_memory", None)
        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.Tensor.to:
            arguments = ["cpu" if isinstance(each, int | str | torch.device) and each is not True
                         and each is not False else each for each in arguments]
        if function is torch.Tensor.type and len(arguments) == 1 and not keywords:
            return function(*arguments).replace("torch.", "torch.cuda.")
        return function(*arguments, **keywords)


def point_cuda_at_cpu():
    cuda = torch.cuda
    cuda.current_device = lambda: 0
    cuda.is_available = lambda: False
    cuda.device_count = lambda: 1
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_device_capability = lambda *device: (8, 0)
    for name in ("set_device", "synchronize", "empty_cache", "Stream", "stream", "current_stream", "default_stream",
                 "Event", "get_device_properties"):
        setattr(cuda, name, Anything)
    cuda.manual_seed = torch.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *device: torch.set_rng_state(state)
    tensor_parallel.random._set_cuda_rng_state = lambda state, *others, **keywords: torch.set_rng_state(state)
    training.report_memory = Anything
    # Megatron turns the sizes into numbers only as it takes them off a GPU.
    exchange = dist.all_to_all_single
    dist.all_to_all_single = lambda output, given, output_split_sizes=None, input_split_sizes=None, **keywords: (
        exchange(
            output,
            given,
            *(None if sizes is None else sizes.tolist() for sizes in (output_split_sizes, input_split_sizes)),
            **keywords,
        )
    )
    OnCpu().__enter__()


def stand_in_for_transformer_engine():
    """Megatron's own attention lacks narrower values, and its own norm lacks sequence parallelism."""
    make_attention, make_norm = DotProductAttention.__init__, WrappedTorchNorm.__new__

    def attention(self, *arguments, k_channels=None, v_channels=None, **keywords):
        make_attention(self, *arguments, **keywords)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    def norm(cls, config, *arguments, **keywords):
        alone = copy.copy(config)
        alone.sequence_parallel = False
        module = make_norm(cls, alone, *arguments, **keywords)
        for parameter in module.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return module

    DotProductAttention.__init__, WrappedTorchNorm.__new__ = attention, norm
    multi_latent_attention.QuantizedTensor = Anything


def stand_in_for_apex():
    """With PyTorch's Adam, Megatron cannot describe an optimizer before its first step, and loads one tensor as the
    step of all parameters, in which each of them then counts."""
    describe, load = DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict

    def state_dict(self):
        for parameter in (each for group in self.optimizer.param_groups for each in group["params"]):
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state.setdefault(parameter, moments | {"step": torch.zeros(())})
        return describe(self)

    def load_state_dict(self, saved):
        load(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict = state_dict, load_state_dict


def forward(vocabulary, logits, rows, model):
    row = next(rows)
    tokens = row[None, :-1]
    positions = torch.arange(LENGTH)[None]
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)

    def loss_of(output):
        # transformers has no rows of padding, so they get no probability here either.
        full = tensor_parallel.gather_from_tensor_model_parallel_region(output)[0, :, :vocabulary].float()
        logits.append(full.detach())
        loss = torch.nn.functional.cross_entropy(full, row[1:])
        return loss, {"loss": loss.detach()}

    return model(tokens, positions, mask), loss_of


def run_passes(model, step, vocabulary, forward_only):
    rows = tokens_of(step, vocabulary).chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
    logits = []
    get_forward_backward_func()(
        forward_step_func=partial(forward, vocabulary, logits), data_iterator=[iter(rows) for _ in model], model=model,
        num_microbatches=len(rows), seq_length=LENGTH, micro_batch_size=1, forward_only=forward_only)
    return logits


def save_logits(model, vocabulary, file):
    with torch.no_grad():
        logits = run_passes(model, 0, vocabulary, True)
    if logits and mpu.get_data_parallel_rank() == mpu.get_tensor_model_parallel_rank() == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.stack(logits), file)


def save(job, iteration, *state):
    describe = checkpointing._build_sharded_state_dict_metadata
    for form in job.forms:
        chosen = {"distrib_optim_sharding_type": form} if form else {}
        checkpointing._build_sharded_state_dict_metadata = lambda chosen=chosen, **given: describe(**given) | chosen
        checkpointing.save_checkpoint(iteration, *state, 0, save=job.out and str(job.out / (form or "saved")),
                                      ckpt_format=("torch" if form == "torch" else "torch_dist") if form else None)
    checkpointing._build_sharded_state_dict_metadata = describe


def run(job):
    sys.argv = ["pretrain_gpt.py", *shlex.split(f"{ON_CPU} {SCHEDULE} {job.arguments}")]
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_run_config(config)
    config.validate()
    groups = initialize.initialize_megatron(allow_no_cuda=True, training=True, skip_dependency_compilation=True)
    model, optimizer, scheduler = training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder, checkpointing_context={}, cfg_container=config, pg_collection=groups)
    get_model_config(model[0]).finalize_model_grads_func = finalize_model_grads
    get_model_config(model[0]).grad_scale_func = optimizer and optimizer.scale_loss
    state = global_vars.get_train_state()
    if job.out:
        save_logits(model, args.vocab_size, job.out / "before.pt")
    if not args.load:
        # Norms and biases start as constants, which would hide a mix-up among them.
        for chunk in unwrap_model(model):
            for name, parameter in chunk.named_parameters():
                if parameter.dim() == 1:
                    generator = torch.Generator().manual_seed(sum(name.encode()))
                    parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
        optimizer.reload_model_params()
    for step in range(job.steps):
        if job.saves_twice and step == job.steps - 1:
            save(job, state.iteration, model, optimizer, scheduler)
        while get_rerun_state_machine().should_run_forward_backward(None):
            for chunk in model:
                chunk.zero_grad_buffer()
            optimizer.zero_grad()
            run_passes(model, state.iteration, args.vocab_size, False)
        optimizer.step()
        scheduler.step(increment=BATCH)
        state.iteration += 1
        state.consumed_train_samples += BATCH
    if job.out:
        save_logits(model, args.vocab_size, job.out / "after.pt")
    if job.out or args.save:
        save(job, state.iteration, model, optimizer, scheduler)


def rank_main(rank, ranks, folder, job):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_DEVICE_MAX_CONNECTIONS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    point_cuda_at_cpu()
    stand_in_for_transformer_engine()
    stand_in_for_apex()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            run(job)
        except SystemExit:
            # Megatron exits with status 0 when it cannot load a checkpoint.
            raise RuntimeError(printed.getvalue()[-500:]) from None
    dist.barrier()


def launch(ranks, job):
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(rank_main, (ranks, folder, job), ranks, start_method="fork")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    launch(int(sys.argv[1]), Job(shlex.join(sys.argv[3:]), int(sys.argv[2])))
