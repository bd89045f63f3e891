"""Rows of text as rows of token ids, for masked diffusion. No token is dropped."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..models.batching import IGNORED, pad_ids
from ..models.conversations import ConversationText, conversation_text
from ..models.ssm_mdlm.chat import encode_conversations
from ..models.ssm_mdlm.prompts import boundary_ids, encode_literally
from .columns import ColumnNames, column_names, describe_columns
from .examples import as_dataset, as_text, prompt_and_completion
from .streaming import is_stream

# Each group is packed on its own, and ends in one short block.
DOCUMENTS_PER_GROUP = 10_000
NOTHING_TO_SCORE = (
    "has no token to score: its prompt, padding and labels of -100 cover all of it. Repair or remove that row."
)

# A prompt, or `None` for plain text, and the text to learn.
Texts = tuple[str | None, str]


def pack_documents(documents: Iterable[Sequence[int]], block_size: int, start: int, end: int) -> list[list[int]]:
    """Join documents with `end`, cut them into blocks and wrap each in `start` and `end`. The last may be short."""
    if block_size < 3:
        raise ValueError(f"A block of {block_size} tokens has no room for text. Set max_length to 3 or more.")
    stream = [token for document in documents if document for token in (*document, end)][:-1]
    room = block_size - 2
    return [[start, *stream[offset : offset + room], end] for offset in range(0, len(stream), room)]


def tokenize_rows(
    rows: Dataset | Sequence[dict[str, Any]],
    tokenizer: PreTrainedTokenizerBase | None,
    max_length: int,
    use_template: bool = True,
    refuse_unknown: bool = False,
) -> Dataset:
    """Columns `input_ids` and `prompt_length`, which is 0 for packed text. Rows that have ids are left as they are.

    Each assistant's turn in `messages` becomes a row, since a turn must not see the ones after it.
    """
    dataset = ColumnNames().apply(rows) if is_stream(rows) else as_dataset(rows)
    columns = set(column_names(dataset))
    if "input_ids" in columns:
        return dataset
    _require_text_columns(dataset)
    if tokenizer is None:
        raise ValueError("Text needs a tokenizer. Pass processing_class, or give the rows an `input_ids` column.")
    tokenized = dataset.map(
        _tokenize_group,
        fn_kwargs={
            "tokenizer": tokenizer,
            "max_length": max_length,
            "use_template": use_template,
            "refuse_unknown": refuse_unknown,
        },
        with_indices=True,
        batched=True,
        batch_size=DOCUMENTS_PER_GROUP,
        remove_columns=list(columns),
    )
    if not is_stream(rows) and not len(tokenized):
        raise ValueError("The dataset holds no text. Give at least one row that is not blank.")
    return tokenized


def _require_text_columns(dataset: Dataset) -> None:
    if not {"text", "messages", "prompt"} & set(column_names(dataset)):
        raise ValueError(
            "Training needs a `text` column, `prompt` and `completion`, `messages` or `input_ids`. "
            + describe_columns(dataset)
        )


def read_texts(rows: Dataset) -> Iterator[Texts]:
    _require_text_columns(rows)
    for number, row in enumerate(rows, 1):
        yield _texts(row, number)


def _texts(row: dict[str, Any], number: int) -> Texts:
    prompt, target = prompt_and_completion(row, number)
    return prompt, as_text(target or "", "text", number) if prompt is None else as_text(target, "completion", number)


def _earlier_answers(prompt: str) -> Iterator[tuple[str, str]]:
    turns = prompt.turns if isinstance(prompt, ConversationText) else ()
    for index, turn in enumerate(turns):
        if index and turn["role"] == "assistant":
            yield conversation_text(turns[:index]), turn["content"]


def _tokenize_group(
    columns: dict[str, list],
    indices: list[int],
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    use_template: bool,
    refuse_unknown: bool,
) -> dict[str, list]:
    documents, pairs, conversations = [], [], []
    for index, *cells in zip(indices, *columns.values(), strict=True):
        prompt, target = _texts(row := dict(zip(columns, cells, strict=True)), index + 1)
        if prompt is None:
            documents.append(target)
        else:
            pairs.append((index + 1, prompt, target))
            # As in TRL, turns in a `prompt` column are context alone.
            conversations += [(index + 1, prompt)] * bool(row.get("messages"))

    start, end = boundary_ids(tokenizer)
    rows = pack_documents(encode_literally(tokenizer, documents), max_length, start, end)
    prompt_lengths = [0] * len(rows)

    def add(pairs: list[tuple[int, str, str]]) -> None:
        prompts = _encode_prompts(tokenizer, [prompt for _, prompt, _ in pairs], use_template)
        completions = encode_literally(tokenizer, [completion for _, _, completion in pairs])
        for (number, _, _), prompt, completion in zip(pairs, prompts, completions, strict=True):
            rows.append([*prompt, *completion, end])
            prompt_lengths.append(len(prompt))
            if len(rows[-1]) > max_length:
                raise ValueError(
                    f"Row {number} has {len(rows[-1])} tokens, but the limit is {max_length}. "
                    "Shorten or remove it, or raise max_length."
                )
            if refuse_unknown and tokenizer.unk_token_id in completion:
                raise ValueError(
                    f"The tokenizer cannot write the completion of row {number}. Call model.extend_vocabulary and "
                    "save the model first, or choose a backbone with a byte-level tokenizer."
                )

    add(pairs)
    # Only now, when no conversation is over the limit.
    add([(number, *earlier) for number, prompt in conversations for earlier in _earlier_answers(prompt)])
    return {"input_ids": rows, "prompt_length": prompt_lengths}


def _encode_prompts(tokenizer: PreTrainedTokenizerBase, prompts: list[str], use_template: bool) -> list[list[int]]:
    conversations = [prompt.turns for prompt in prompts if isinstance(prompt, ConversationText)]
    chats = iter(encode_conversations(tokenizer, conversations, use_template))
    plain = iter(
        encode_literally(tokenizer, [prompt for prompt in prompts if not isinstance(prompt, ConversationText)])
    )
    start = boundary_ids(tokenizer)[0]
    return [next(chats) if isinstance(prompt, ConversationText) else [start, *next(plain)] for prompt in prompts]


def require_scored_tokens(rows: Dataset, least_prompt_length: int = 0) -> None:
    """Raise for a row of ids that would teach nothing."""
    flags = [name for name in ("attention_mask", "labels") if name in rows.column_names]
    table, number = rows.with_format("arrow"), 0
    for batch in table.iter(DOCUMENTS_PER_GROUP):
        lengths = np.asarray(pc.list_value_length(batch["input_ids"]).fill_null(0))
        prompts = np.asarray(batch["prompt_length"].fill_null(0)) if "prompt_length" in batch.column_names else 0
        owners = np.repeat(np.arange(len(lengths)), lengths)
        columns = np.arange(len(owners)) - np.repeat(lengths.cumsum() - lengths, lengths)
        is_target = columns >= np.broadcast_to(np.maximum(prompts, least_prompt_length), lengths.shape)[owners]
        for name in flags:
            if len(values := np.asarray(pc.list_flatten(batch[name]))) != len(owners):
                raise ValueError(f"`{name}` must be as long as `input_ids` in every row.")
            is_target &= values != (IGNORED if name == "labels" else 0)
        if len(empty := np.flatnonzero(np.bincount(owners[is_target], minlength=len(lengths)) == 0)):
            raise ValueError(f"Row {number + empty[0] + 1} {NOTHING_TO_SCORE}")
        number += len(lengths)


def longest_completion(rows: Dataset) -> int:
    """In tokens, the closing one included; 0 if no row has a prompt."""
    prompt_lengths = np.asarray(rows.data["prompt_length"])
    lengths = np.asarray(pc.list_value_length(rows.data["input_ids"])) - prompt_lengths
    return int(lengths.max(initial=0, where=prompt_lengths > 0))


def fill_completions(rows: Dataset, length: int, max_length: int, multiple: int = 1) -> Dataset:
    """Repeat each completion's closing token up to `length` tokens and a `multiple`, or a row of `max_length`."""

    def fill(ids: list[int], prompt_length: int) -> dict[str, list[int]]:
        wanted = max(length, len(ids) - prompt_length)
        missing = min(prompt_length + wanted + -wanted % multiple, max_length) - len(ids) if prompt_length else 0
        return {"input_ids": ids + ids[-1:] * missing}

    return rows.map(fill, input_columns=["input_ids", "prompt_length"])


def collate_rows(rows: list[dict[str, Any]], padding_id: int) -> dict[str, torch.Tensor]:
    """Pad a batch on the right."""
    cpu = torch.device("cpu")
    ids, real = pad_ids([row["input_ids"] for row in rows], padding_id, cpu)
    batch = {"input_ids": ids, "attention_mask": real}
    for name, fill in {"attention_mask": 0, "labels": IGNORED, "token_type_ids": 0}.items():
        if name in rows[0]:
            batch[name] = pad_ids([row[name] for row in rows], fill, cpu)[0]
    return batch
