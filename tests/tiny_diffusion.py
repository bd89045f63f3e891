"""Tiny models with random weights, for the tests of what surrounds a model."""

import tiny
import torch
from peft import LoraConfig, get_peft_model

from vdlm_hf import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.prompts import token_settings

PROMPT = "Ava has a red hat. What colour is it?"


def masked_model():
    torch.manual_seed(0)
    tokenizer = tiny.tiny_tokenizer(framed=False)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
    model = SSMMDLM(SSMMDLMConfig(**sizes, **token_settings(tokenizer)), tokenizer).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


def with_random_adapter(model):
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=64, target_modules=r"planner\..*\.\w+_proj", init_lora_weights=False)
    return get_peft_model(model, config).eval()
