"""Rows of Python values as a `Dataset`, with nothing lost."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from huggingface_hub import cached_assets_path

ROLES = ("prompt", "completion", "text", "messages", "steps", "answer", "choices")
# The columns of the Alpaca, Dolly and ShareGPT layouts.
INSTRUCTION, INPUTS, OUTPUTS = "instruction", ("input", "context"), ("output", "response")
CONVERSATIONS = ("conversations", "conversation")
KNOWN_COLUMNS = frozenset((*ROLES, INSTRUCTION, *INPUTS, *OUTPUTS, *CONVERSATIONS))

# Arrow stores every column and field for every row, however few rows have it.
MAX_COLUMNS = 512
# A column of objects with more fields, or more depth, is kept as JSON.
MAX_FIELDS, MAX_DEPTH = 256, 16
ROWS_PER_BATCH, MAX_BYTES_IN_MEMORY = 2048, 1 << 25
Rows = Sequence[dict[str, Any]]


def as_table(rows: Rows) -> Dataset:
    """A column for every key of any row. `Dataset.from_list` would look at the first row alone."""
    return Dataset(_arrow(rows))


def as_table_of_any_size(read: Callable[[], Iterable[dict[str, Any]]]) -> Dataset:
    """As `as_table`. Many rows are read twice, for their types and then into a memory-mapped file in the cache."""
    kept: list[dict[str, Any]] = []
    types: dict[str, pa.DataType] = {}
    size, digest = 0, hashlib.sha256()
    for rows in _batches(read()):
        table = _arrow(rows)
        types |= {field.name: _common_type(field, types.get(field.name, pa.null())) for field in table.schema}
        _require_few_columns(len(types))
        for part in (table.schema, *table.to_batches()):
            digest.update(part.serialize())
        if (size := size + table.nbytes) <= MAX_BYTES_IN_MEMORY:
            kept += rows
    if size <= MAX_BYTES_IN_MEMORY:
        return as_table(kept)
    kept.clear()
    path = cached_assets_path("vdlm_hf", "rows") / f"{digest.hexdigest()}.arrow"
    if not path.is_file():
        _write(read(), pa.schema(types), path)
    return Dataset.from_file(str(path))


def _write(rows: Iterable[dict[str, Any]], schema: pa.Schema, path: Path) -> None:
    # Several ranks may write at once, and any may be interrupted.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with pa.ipc.new_stream(str(partial := Path(folder, path.name)), schema) as writer:
            for batch in _batches(rows):
                writer.write(pa.table([_typed(field, batch) for field in schema], schema=schema))
        partial.replace(path)


def _typed(field: pa.Field, rows: Rows) -> pa.Array:
    cells = [row.get(field.name) for row in rows]
    try:
        return pa.array(cells, field.type, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return _as_strings(field.name, cells)


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, ROWS_PER_BATCH)), [])


def _common_type(field: pa.Field, other: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([field]), pa.schema([field.with_type(other)])]
    try:
        kind = pa.unify_schemas(schemas[::-1], promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.string()
    return kind if _count_fields(kind) <= MAX_FIELDS else pa.string()


def _count_fields(kind: pa.DataType, depth: int = 0) -> int:
    if depth > MAX_DEPTH:
        return MAX_FIELDS
    return 1 + sum(_count_fields(kind.field(index).type, depth + 1) for index in range(kind.num_fields))


def _require_few_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(f"The rows have over {MAX_COLUMNS:,} different keys, which is the limit. Remove some.")


def _arrow(rows: Rows) -> pa.Table:
    if (number := next((n for n, row in enumerate(rows, 1) if not hasattr(row, "get")), None)) is not None:
        raise ValueError(f'Row {number} is a {type(rows[number - 1]).__name__}, not a dict such as {{"text": "..."}}.')
    names = dict.fromkeys(name for row in rows for name in row)
    _require_few_columns(len(names))
    if odd := [name for name in names if not isinstance(name, str) or "\0" in name]:
        raise ValueError(f"A column's name must be text with no NUL character, but one is {odd[0]!r}. Rename it.")
    try:
        return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in names})
    except UnicodeEncodeError as error:
        place = error.object[max(0, error.start - 30) : error.end + 30]
        raise ValueError(f"The text {place!r} holds half a Unicode character. Remove it.") from error


def _column(name: str, cells: list[Any]) -> pa.Array:
    try:
        if _count_fields(pa.infer_type(cells, from_pandas=True)) <= MAX_FIELDS:
            return pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        pass
    return _as_strings(name, cells)


def _as_strings(name: str, cells: list[Any]) -> pa.Array:
    """Numbers among texts are texts. Anything else that Arrow cannot hold is kept as JSON."""
    # A conversation or a list is read back from JSON, as from a CSV file. A text would be trained on as JSON.
    odd = next((cell for cell in cells if isinstance(cell, list | dict)), None)
    if odd is not None and name.casefold() in ("prompt", "completion", "text", "answer"):
        raise ValueError(f"The column {name!r} mixes kinds of value, such as {str(odd)[:60]}. Give it one kind.")
    texts = [c if c is None or isinstance(c, str) else json.dumps(c, ensure_ascii=False, default=str) for c in cells]
    return pa.array(texts, pa.string())
