"""Tiny pretrained language models with random weights, saved as real ones are."""

import json
from pathlib import Path

import tiny
import torch
from safetensors.torch import save_file
from tokenizers import decoders
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 48}
WIDE = {"intermediate_size": 48}
MASKED = {
    "bert": WIDE,
    "distilbert": {"hidden_dim": 48},
    "roberta": WIDE | {"pad_token_id": 0},
    # Its second layer sees two tokens to either side.
    "modernbert": WIDE | {"local_attention": 4, "pad_token_id": 0, "cls_token_id": 2, "sep_token_id": 3},
    # It adds a bias after its output layer.
    "esm": WIDE | {"pad_token_id": 0, "token_dropout": False},
}
CAUSAL = {"gpt2": {}, "llama": WIDE | {"num_key_value_heads": 1, "tie_word_embeddings": True}}
# It is causal whatever its mask says.
OTHERS = {"gpt_neo": {"attention_types": [[["global"], 2]]}}
ARCHITECTURES = [*MASKED, *CAUSAL]

OWN_CODE = """
import os
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

from .configuration_toy import ToyConfig

Path(os.environ["TOY_MARKER"]).touch()


class ToyModel(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, 16)
        self.blocks = nn.ModuleList([nn.Linear(16, 16)])
        self.out = nn.Linear(16, config.vocab_size)
        self.post_init()

    def get_input_embeddings(self):
        return self.embed_tokens

    def forward(self, input_ids=None, attention_mask=None, inputs_embeds=None):
        states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        return MaskedLMOutput(logits=self.out(states + self.blocks[0](states.mean(1, keepdim=True))))
"""
OWN_CONFIG = """
from transformers import PreTrainedConfig


class ToyConfig(PreTrainedConfig):
    model_type = "toy_diffusion"
"""


def word_piece_tokenizer(with_mask):
    tokenizer = tiny.tiny_tokenizer(framed=False, window=512)
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(
        {"cls_token": "[CLS]", "pad_token": "[PAD]"} | {"mask_token": "[MASK]"} if with_mask else {}
    )
    return tokenizer


def backbone_folder(folder, architecture):
    torch.manual_seed(0)
    tokenizer = word_piece_tokenizer(with_mask=architecture in MASKED)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(architecture, **SIZES, **tokens, **(MASKED | CAUSAL | OTHERS)[architecture])
    model = (AutoModelForMaskedLM if architecture in MASKED else AutoModelForCausalLM).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def own_code_folder(folder):
    """A diffusion LM that is stored as LLaDA and Dream are. Importing its code creates the file at $TOY_MARKER."""
    torch.manual_seed(0)
    tokenizer = word_piece_tokenizer(with_mask=False)
    tokenizer.add_tokens("<|hole|>", special_tokens=True)
    tokenizer.save_pretrained(folder)
    size = len(tokenizer) + 3
    shapes = {"embed_tokens.weight": (size, 16), "blocks.0.weight": (16, 16), "blocks.0.bias": (16,)}
    shapes |= {"out.weight": (size, 16), "out.bias": (size,)}
    save_file({name: torch.randn(shape) for name, shape in shapes.items()}, Path(folder, "model.safetensors"))
    classes = {"AutoConfig": "configuration_toy.ToyConfig", "AutoModel": "modeling_toy.ToyModel"}
    config = {"model_type": "toy_diffusion", "auto_map": classes, "vocab_size": size, "max_sequence_length": 80}
    config |= {"mask_token_id": len(tokenizer) - 1, "right_shift_logits": True}
    for name, text in {
        "config.json": json.dumps(config),
        "modeling_toy.py": OWN_CODE,
        "configuration_toy.py": OWN_CONFIG,
    }.items():
        Path(folder, name).write_text(text)
    return str(folder)
