"""PEFT's LoRA under the real Trainer and under plain DeepSpeed, on CPU ranks.

A case folder has the base model in base/, the adapter's config in config/, and expected.safetensors with the trained
parameters and their moments from the live run. A run that resumes fails unless it holds exactly those values.
"""

import tempfile
from dataclasses import dataclass, field

import hf_oracle

# isort: split
import deepspeed
import ds_oracle
import peft
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file


@dataclass
class Job(hf_oracle.Job):
    # These are the arguments of LoraConfig. With None, there is no adapter and the first layer is frozen.
    adapter: dict | None = field(default_factory=dict)
    name: str = "default"
    # A script calls DeepSpeed itself, and may leave out the frozen parameters.
    script: bool = False
    exclude: bool = True


def base_model(options):
    return transformers.AutoModelForCausalLM.from_pretrained(options.case / "base")


def new_model(options, seed):
    model = base_model(options)
    torch.manual_seed(seed)
    if options.adapter is None:
        model.model.layers[0].requires_grad_(False)
        model.model.embed_tokens.requires_grad_(False)
        return model
    config = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**config | options.adapter), adapter_name=options.name)


def trained_model(options):
    """Returns the model that the run held when it saved."""
    model = new_model(options, seed=1)
    values = load_file(options.case / "expected.safetensors")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(values[name])
    return model.eval()


def record(options, values):
    if dist.get_rank() == 0:
        save_file(values, options.case / "expected.safetensors")


def script_rank(options, work):
    model = new_model(options, seed=1 if options.folder else 0)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": options.stage, **hf_oracle.BUCKETS}}
    if options.folder and not options.exclude:
        for parameter in model.parameters():
            parameter.data.zero_()
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if options.folder:
        engine.load_checkpoint(options.folder, load_module_strict=not options.exclude)
        hf_oracle.require_equal(hf_oracle.deepspeed_state(engine), options.case)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            torch.testing.assert_close(model.state_dict(), trained_model(options).state_dict(), rtol=0, atol=0)
    for sample in hf_oracle.samples(model)[:2]:
        engine.backward(engine(**{key: value[None] for key, value in sample.items()}).loss)
        engine.step()
    if not options.folder:
        engine.save_checkpoint(work, exclude_frozen_parameters=options.exclude)
        record(options, hf_oracle.deepspeed_state(engine))


def trainer_rank(options, work):
    hf_oracle.run_on_cpu(options)
    resume = options.folder and str(options.folder)
    arguments = transformers.TrainingArguments(
        output_dir=work, max_steps=6, save_steps=3, save_strategy="no" if resume else "steps", learning_rate=1e-2,
        per_device_train_batch_size=2, optim="adamw_torch", report_to=[], disable_tqdm=True,
        dataloader_pin_memory=False, **hf_oracle.engine_arguments(options))

    def live():
        if options.fsdp:
            return hf_oracle.torch_state(trainer.model, trainer.optimizer)
        return hf_oracle.deepspeed_state(trainer.model_wrapped)

    class Judge(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            if resume:
                hf_oracle.require_equal(live(), options.case)
                assert state.global_step == 3 and trainer.optimizer.param_groups[0]["lr"] == 5e-3

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step > 3

        def on_save(self, args, state, control, **_):
            control.should_training_stop = True
            record(options, live())

    model = new_model(options, seed=1 if resume else 0)
    trainer = transformers.Trainer(model, arguments, train_dataset=hf_oracle.samples(model), callbacks=[Judge()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.state.global_step == 3 + bool(resume)


def save(options):
    """Returns the checkpoint. `options.model` can give larger sizes."""
    hf_oracle.write_config(options.case / "base", **options.model)
    hf_oracle.new_model(options.case / "base", seed=0).save_pretrained(options.case / "base")
    if options.adapter is not None:
        new_model(options, seed=0).peft_config[options.name].save_pretrained(options.case / "config")
    ds_oracle.launch(options.ranks, script_rank if options.script else trainer_rank, options, options.case / "output")
    return options.case / ("output" if options.script else "output/checkpoint-3")


def resume(options):
    with tempfile.TemporaryDirectory() as work:
        ds_oracle.launch(options.ranks, script_rank if options.script else trainer_rank, options, work)
