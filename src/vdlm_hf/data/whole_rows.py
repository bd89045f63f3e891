"""Rows as an inverter learns them: each text whole, perhaps with the vector that was stored for it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset

from .columns import column_names, describe_columns, name_unused_once
from .examples import Example, as_dataset, as_text
from .splitting import SplitText
from .vectors import EMBEDDING, column_vectors

# Tried in this order. `ref` is E2E's.
TEXT_COLUMNS = ("text", "completion", "ref")


@dataclass(frozen=True)
class StoredExample(Example):
    embedding: np.ndarray = field(compare=False)


def embedding_column(names: list[str]) -> str | None:
    return next((name for name in names if name.casefold() == EMBEDDING), None)


def has_embeddings(rows: Any) -> bool:
    """For a data set, a stream, or a list of rows."""
    return bool(rows) and bool(embedding_column(column_names(as_dataset(rows) if hasattr(rows, "__len__") else rows)))


def text_column(rows: Dataset) -> str:
    if (name := next((name for name in TEXT_COLUMNS if name in rows.column_names), None)) is None:
        raise ValueError(f"There is no `text` column; name it with --text_column. {describe_columns(rows)}")
    return name


def texts_of(rows: Dataset) -> list[str]:
    name = text_column(rows)
    return [as_text(cell, name, number) for number, cell in enumerate(rows.with_format(None)[name][:], 1)]


def read_whole_rows(rows: Any) -> list[Example]:
    """One example of one span for each row, but for blank rows that have no `embedding`."""
    rows = as_dataset(rows)
    column = embedding_column(rows.column_names)
    name_unused_once(rows, (text_column(rows), column or EMBEDDING))
    targets = [SplitText((text.strip(),), ("", "")) for text in texts_of(rows)]
    if column is None:
        examples = [Example(None, target) for target in targets if target.spans[0]]
    elif blank := next((number for number, target in enumerate(targets, 1) if not target.spans[0]), None):
        raise ValueError(f"Row {blank} has an `{column}` but a blank text. Fill it in, or remove that row.")
    else:
        examples = [StoredExample(None, *pair) for pair in zip(targets, column_vectors(rows, column), strict=True)]
    if not examples:
        raise ValueError("The dataset is empty: every text in it is blank.")
    return examples
