"""Tiny models with random weights, for the tests of what surrounds a model."""

import tiny
import torch
from peft import LoraConfig, get_peft_model

from vdlm_hf import SSMMDLM, SpanEncoder, SSMMDLMConfig, VDLMForLatentDiffusion, Vec2TextCorrector
from vdlm_hf.models.ssm_mdlm.prompts import token_settings

PROMPT = "Ava has a red hat. What colour is it?"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * '0'}\nsize 12345\n"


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


def untrained_planner(encoder_folder, **encoder_options):
    encoder = SpanEncoder.from_backbone(encoder_folder, **encoder_options)
    encoder.fit_projection([], None)
    model = VDLMForLatentDiffusion.from_encoder(encoder, hidden_size=32, num_attention_heads=2, num_hidden_layers=2)
    model.attach_renderer(Vec2TextCorrector.from_scratch(encoder, [PROMPT], hidden_size=32, num_layers=1))
    return model


def cut(path, share=0.5):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
