"""A user's script for the Trainer, with its default settings but for the CPU and the number of steps."""

import os
import sys

import shardscope
import torch
import transformers

torch.manual_seed(0)
config = transformers.LlamaConfig(vocab_size=48, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
                                  num_attention_heads=4)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 48, (240, 8))]
arguments = transformers.TrainingArguments("output", max_steps=int(sys.argv[1]), use_cpu=True)
trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=rows,
                               callbacks=[shardscope.TrainerCallback()])
trainer.train(resume_from_checkpoint=os.environ.get("SHARDSCOPE_RESUME"))
