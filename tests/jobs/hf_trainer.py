"""A script with Hugging Face's Trainer, which knows nothing of rankwise. Usage: hf_trainer.py FOLDER."""

import sys

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

arguments = TrainingArguments(sys.argv[1], max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 64).train()
print(f"rank {arguments.process_index} of {arguments.world_size} is done")
