"""Rows of text as rows of token ids, for masked diffusion. No token is dropped."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..models.batching import length_mask, pad_ids
from ..models.ssm_mdlm.prompts import boundary_ids
from .columns import ColumnNames, column_names, describe_columns
from .examples import as_dataset, as_text, prompt_and_completion
from .streaming import is_stream

# Each group is packed on its own, and ends in one short block.
DOCUMENTS_PER_GROUP = 10_000


def pack_documents(documents: Iterable[Sequence[int]], block_size: int, start: int, end: int) -> list[list[int]]:
    """Join documents with `end`, cut them into blocks and wrap each in `start` and `end`. The last may be short."""
    if block_size < 3:
        raise ValueError(f"A block of {block_size} tokens has no room for text. Set max_length to 3 or more.")
    stream = [token for document in documents if document for token in (*document, end)][:-1]
    room = block_size - 2
    return [[start, *stream[offset : offset + room], end] for offset in range(0, len(stream), room)]


def tokenize_rows(
    rows: Dataset | Sequence[dict[str, Any]], tokenizer: PreTrainedTokenizerBase | None, max_length: int
) -> Dataset:
    """Columns `input_ids` and `prompt_length`, which is 0 for packed text. Rows that have ids are left as they are."""
    dataset = ColumnNames().apply(rows) if is_stream(rows) else as_dataset(rows)
    columns = set(column_names(dataset))
    if "input_ids" in columns:
        return dataset
    if not (columns & {"text", "messages"} or {"prompt", "completion"} <= columns):
        raise ValueError(
            "Training needs a `text` column, `prompt` and `completion`, `messages` or `input_ids`. "
            + describe_columns(dataset)
        )
    if tokenizer is None:
        raise ValueError("Text needs a tokenizer. Pass processing_class, or give the rows an `input_ids` column.")
    tokenized = dataset.map(
        _tokenize_group,
        fn_kwargs={"tokenizer": tokenizer, "max_length": max_length},
        with_indices=True,
        batched=True,
        batch_size=DOCUMENTS_PER_GROUP,
        remove_columns=list(columns),
    )
    if not is_stream(rows) and not len(tokenized):
        raise ValueError("The dataset holds no text. Give at least one row that is not blank.")
    return tokenized


def _tokenize_group(
    columns: dict[str, list], indices: list[int], tokenizer: PreTrainedTokenizerBase, max_length: int
) -> dict[str, list]:
    documents, numbers, prompts, completions = [], [], [], []
    for index, *cells in zip(indices, *columns.values(), strict=True):
        prompt, target = prompt_and_completion(dict(zip(columns, cells, strict=True)), index + 1)
        if prompt is None:
            documents.append(as_text(target or "", "text", index + 1))
        else:
            numbers.append(index + 1)
            prompts.append(prompt)
            completions.append(as_text(target, "completion", index + 1))

    start, end = boundary_ids(tokenizer)
    rows = pack_documents(_encode(documents, tokenizer), max_length, start, end)
    prompt_lengths = [0] * len(rows)
    pairs = zip(numbers, _encode(prompts, tokenizer), _encode(completions, tokenizer), strict=True)
    for number, prompt_ids, completion_ids in pairs:
        rows.append([start, *prompt_ids, *completion_ids, end])
        prompt_lengths.append(1 + len(prompt_ids))
        if len(rows[-1]) > max_length:
            raise ValueError(
                f"Row {number} has {len(rows[-1])} tokens, but the limit is {max_length}. "
                "Shorten or remove it, or raise max_length."
            )
    return {"input_ids": rows, "prompt_length": prompt_lengths}


def _encode(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    # A text that mentions the mask token must not get a mask.
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    return tokenizer(texts, verbose=False, **options).input_ids if texts else []


def longest_completion(rows: Dataset) -> int:
    """In tokens, the closing one included; 0 if no row has a prompt."""
    prompt_lengths = np.asarray(rows.data["prompt_length"])
    lengths = np.asarray(pc.list_value_length(rows.data["input_ids"])) - prompt_lengths
    return int(lengths.max(initial=0, where=prompt_lengths > 0))


def fill_completions(rows: Dataset, length: int, max_length: int) -> Dataset:
    """Repeat each completion's closing token until it has `length` tokens, or its row has `max_length`."""

    def fill(ids: list[int], prompt_length: int) -> dict[str, list[int]]:
        missing = min(prompt_length + length, max_length) - len(ids) if prompt_length else 0
        return {"input_ids": ids + ids[-1:] * missing}

    return rows.map(fill, input_columns=["input_ids", "prompt_length"])


def collate_rows(rows: list[dict[str, Any]], padding_id: int) -> dict[str, torch.Tensor]:
    """Pad a batch. `is_target` marks the tokens that may be masked and scored: neither prompt nor padding."""
    cpu = torch.device("cpu")
    ids, real = pad_ids([row["input_ids"] for row in rows], padding_id, cpu)
    if "attention_mask" in rows[0]:
        real = pad_ids([row["attention_mask"] for row in rows], 0, cpu)[0].bool()
    in_prompt = length_mask(torch.tensor([row.get("prompt_length", 0) for row in rows]), ids.shape[1])
    batch = {"input_ids": ids, "is_target": real & ~in_prompt}
    # With no mask at all, attention takes its fastest kernel and need not ask the device whether it may.
    return batch if real.all() else batch | {"attention_mask": real}
