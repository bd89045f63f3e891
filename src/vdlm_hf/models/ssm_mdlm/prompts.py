"""Text in and out: the tokenizer's special tokens, prompts and decoded samples."""

import re
from collections.abc import Sequence

import torch
from tokenizers.models import WordPiece
from torch import Tensor
from transformers import AddedToken, PreTrainedTokenizerBase

from ..batching import pad_ids

MASK_TOKEN = "[MASK]"
SPACED_BREAK = re.compile(" ?\n ?")


def boundary_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """The ids that open and close a row."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise ValueError("The tokenizer has no end-of-text token. Set its eos_token.")
    return next(id for id in (tokenizer.bos_token_id, tokenizer.cls_token_id, end) if id is not None), end


def add_mask_token(tokenizer: PreTrainedTokenizerBase, takes_next_space: bool = False) -> None:
    # The space before a word is part of its token, so a blank takes that space with it.
    token = AddedToken(MASK_TOKEN, lstrip=True, rstrip=takes_next_space, special=True, normalized=False)
    tokenizer.add_special_tokens({"mask_token": token})


def token_settings(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The config fields that follow from a tokenizer. One that lacks a mask token is given `MASK_TOKEN`."""
    if tokenizer.mask_token is None:
        add_mask_token(tokenizer)
    start, end = boundary_ids(tokenizer)
    return {
        "vocab_size": len(tokenizer),
        "mask_token_id": tokenizer.mask_token_id,
        "bos_token_id": start,
        "eos_token_id": end,
    }


def has_blanks(tokenizer: PreTrainedTokenizerBase | None, text: str) -> bool:
    return tokenizer is not None and tokenizer.mask_token is not None and tokenizer.mask_token in text


def encode_literally(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Ids in which the name of a special token is text like any other, and never a mask or an end."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    return tokenizer(list(texts), verbose=False, **options).input_ids if texts else []


def encode_prompts(tokenizer: PreTrainedTokenizerBase | None, prompts: str | Sequence[str]) -> tuple[Tensor, Tensor]:
    """Ids and attention mask. Each row opens as training rows do, and the mask token's text is a blank to fill."""
    if tokenizer is None:
        raise ValueError("This model has no tokenizer. Pass input_ids, or call model.use_tokenizer.")
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ValueError("Prompts must be a string, a non-empty list of strings, or a tensor of ids.")
    start, end = boundary_ids(tokenizer)
    encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=False, verbose=False)
    rows = [[start, *ids] for ids in encoded.input_ids]
    return pad_ids(rows, end, torch.device("cpu"))


def decode_ids(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    text = tokenizer.decode(list(ids), skip_special_tokens=True)
    # WordPiece puts a space on both sides of a line break that was added to its vocabulary.
    is_word_piece = tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, WordPiece)
    return SPACED_BREAK.sub("\n", text) if is_word_piece else text


def special_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that decoding leaves out."""
    added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    return sorted({*tokenizer.all_special_ids, *added})
