"""Rows of Python values as a `Dataset`, with nothing lost."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from datasets import Dataset

ROLES = ("prompt", "completion", "text", "messages", "steps", "answer", "choices")


def as_table(rows: Sequence[dict[str, Any]]) -> Dataset:
    """A column for every key of any row. `Dataset.from_list` would look at the first row alone."""
    names = dict.fromkeys(name for row in rows for name in row)
    return Dataset(pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names}))


def _column(name: str, cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except UnicodeError as error:
        raise ValueError(f"The column {name!r} holds half a Unicode character ({error}). Remove it.") from error
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
        if name.casefold() in ROLES and any(isinstance(cell, list | dict) for cell in cells):
            raise ValueError(f"The column {name!r} mixes kinds of value ({error}). Give it one kind.") from error
        # Numbers among texts are texts. Anything else that Arrow cannot hold is kept as JSON.
        return pa.array([c if c is None or isinstance(c, str) else json.dumps(c, default=str) for c in cells])
