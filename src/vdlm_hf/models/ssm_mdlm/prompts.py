"""Text in and out: the tokenizer's special tokens, prompts and decoded samples."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from transformers import AddedToken, PreTrainedTokenizerBase

from ..batching import pad_ids

MASK_TOKEN = "[MASK]"


def boundary_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[int, int]:
    """The ids that open and close a row."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise ValueError("The tokenizer has no end-of-text token. Set its eos_token.")
    return next(id for id in (tokenizer.bos_token_id, tokenizer.cls_token_id, end) if id is not None), end


def add_mask_token(tokenizer: PreTrainedTokenizerBase) -> None:
    # The space before a word is part of its token, so a blank takes that space with it.
    tokenizer.add_special_tokens({"mask_token": AddedToken(MASK_TOKEN, lstrip=True, special=True, normalized=False)})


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


def decode_outputs(
    tokenizer: PreTrainedTokenizerBase, sequences: Tensor, real: Tensor, prompt_width: int, had_masks: Tensor
) -> list[str]:
    """Each prompt's continuation up to its end-of-text token; the whole row for infilling and free samples."""
    end = boundary_ids(tokenizer)[1]
    rows = []
    for row, is_real, is_infilled in zip(sequences.tolist(), real.tolist(), had_masks.tolist(), strict=True):
        ids, prompt_length = list(compress(row, is_real)), sum(is_real[:prompt_width])
        if not is_infilled and prompt_length > 1:
            ids = [*ids[prompt_length:], end]
            ids = ids[: ids.index(end)]
        rows.append(ids)
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]
