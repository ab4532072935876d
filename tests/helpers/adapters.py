"""Adapters as PEFT saves them, with random values in place of training."""

import copy

import peft
import torch


def adapted(base, seed=1, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * 0.1
    return model.eval()


def save_adapter(folder, base, seed=1, **settings):
    adapted(base, seed, **{"target_modules": ["q_proj", "v_proj"]} | settings).save_pretrained(folder)
    return folder
