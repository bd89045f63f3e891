"""Tiny models and data that need no network."""

import itertools

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from vdlm_hf import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.prompts import token_settings

NAMES = ["Ava", "Ben", "Cy", "Di", "Eli", "Flo"]
COLOURS = ["red", "blue", "green", "pink"]
THINGS = ["cup", "hat", "pen", "box"]
WORDS = ["has", "a", "the", "it", "is", "answer", "what", "colour", "?", ".", "and", "sees", "too", "no", "yes"]

BACKBONES = {
    "bert": {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64, "hidden_size": 48},
    "t5": {"num_layers": 1, "num_heads": 2, "d_kv": 16, "d_ff": 64, "d_model": 48},
    "gpt2": {"n_layer": 1, "n_head": 2, "n_embd": 48, "bos_token_id": 3, "eos_token_id": 3},
}
PLANNER = {"hidden_size": 64, "num_hidden_layers": 2, "latent_size": 24}
RENDERER = {"renderer_hidden_size": 32, "renderer_num_layers": 1, "repeat_tokens": 2}
QUIET = {"per_device_train_batch_size": 32, "disable_tqdm": True, "bf16": False}


def tiny_tokenizer(framed=True, window=32):
    letters = [prefix + character for prefix in ("", "##") for character in "abcdefghijklmnopqrstuvwxyz0123456789"]
    words = dict.fromkeys(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *map(str.lower, NAMES), *COLOURS, *THINGS, *WORDS, *letters]
    )
    backend = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    if framed:
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    specials = {"pad_token": "[PAD]"} if framed else {"eos_token": "[SEP]"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", model_max_length=window, **specials)


def tiny_encoder_folder(folder, kind="bert", seed=0):
    """A random text model. Its word embeddings are large, so that different words get different states."""
    torch.manual_seed(seed)
    tokenizer = tiny_tokenizer(framed=kind != "gpt2")
    model = AutoModel.from_config(AutoConfig.for_model(kind, vocab_size=len(tokenizer), **BACKBONES[kind]))
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_ssm(**settings):
    """Random weights throughout: a fresh model's zero gates would hide most of the network from a test."""
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer(framed=False)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
    model = SSMMDLM(SSMMDLMConfig(**sizes | settings, **token_settings(tokenizer), dropout=0.0), tokenizer)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def colour_rows():
    """96 rows. Plans about hats have three spans, the second of them indented, and the rest have two."""
    rows = []
    for name, colour, thing in itertools.product(NAMES, COLOURS, THINGS):
        answer = f"The answer is {colour}."
        middle = "\n  It is a hat." if thing == "hat" else ""
        rows.append(
            {
                "prompt": f"{name} has a {colour} {thing}. What colour is it?",
                "completion": f"{name} sees the {thing}.{middle}\n{answer}",
                "answer": answer,
            }
        )
    return rows


def as_flags(*settings):
    return [str(part) for group in settings for name, value in group.items() for part in (f"--{name}", value)]
