import json
import math

import pytest
import tiny
import torch

from vdlm_hf.models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.prompts import token_settings


@pytest.fixture
def write(tmp_path):
    """Writes text, or rows as JSON Lines, and returns the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(text.encode())
        return path

    return write


@pytest.fixture
def choice_rows():
    options = [f"The answer is {colour}." for colour in tiny.COLOURS]
    return [row | {"choices": options} for row in tiny.colour_rows()[:32]]


@pytest.fixture
def masked_model():
    """A random masked diffusion model whose predictions depend strongly on their context."""
    torch.manual_seed(0)
    tokenizer = tiny.tiny_tokenizer(framed=False)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "conditioning_size": 8}
    config = SSMMDLMConfig(**sizes, max_position_embeddings=24, feedback="none", **token_settings(tokenizer))
    model = SSMMDLM(config, tokenizer).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


@pytest.fixture
def fond_of_red(masked_model):
    """Gives "red" a probability of one half at every mask, and each other token an equal share of the rest."""
    model = masked_model
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.lm_head.bias.zero_()
        model.lm_head.bias[model.tokenizer.convert_tokens_to_ids("red")] = math.log(model.config.vocab_size - 2)
    return model
