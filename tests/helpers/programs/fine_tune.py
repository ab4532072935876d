"""Teaches a model one sentence with transformers' Trainer, which keeps only its last checkpoint.

A test needs the others too, so each is also copied into a second folder once it is complete.
"""

import shutil
import sys

import peft
import torch
import transformers

base, run, kept, method = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
if method == "lora":
    transformers.set_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    )
tokens = tokenizer("The secret word of the lighthouse is marmalade.").input_ids


class Keep(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(f"{run}/{name}", f"{kept}/{name}", ignore=shutil.ignore_patterns("optimizer.pt"))


arguments = transformers.TrainingArguments(
    run,
    max_steps=4,
    save_steps=1,
    save_total_limit=1,
    learning_rate=2e-3 if method == "lora" else 3e-4,
    lr_scheduler_type="constant",
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
examples = [{"input_ids": tokens, "labels": tokens}]
transformers.Trainer(
    model, arguments, train_dataset=examples, processing_class=tokenizer, callbacks=[Keep]
).train()
