"""Rows from JSON Lines and JSON."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from ..notices import listed
from .base import DataFile, Row, first_repeated, head_lines


class _Decimal(float):
    """Remembers how a file spelt it: as an answer, 3.50 is not 3.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _spelt(cell: Any) -> Any:
    """Decimals as their text. A whole number stays one, since it may be the index of a choice."""
    if isinstance(cell, list):
        return [str(item) if type(item) is int else _spelt(item) for item in cell]
    return cell.spelling if isinstance(cell, _Decimal) else cell


def _object(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {first_repeated(key for key, _ in pairs)!r} twice")
    return row


JSON_DECODER = json.JSONDecoder(parse_float=_Decimal, object_pairs_hook=_object)


def _parse_json(text: str, line: int | None = None) -> Any:
    try:
        # Files that were joined keep their byte-order marks.
        return JSON_DECODER.decode(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        reason = f"line {line or error.lineno} is not valid JSON ({error.msg}). Repair or remove it."
        raise ValueError(reason) from error
    except ValueError as error:
        raise ValueError(f"{f'in line {line}, ' if line else ''}{error}. Repair or remove that row.") from error


def _as_row(value: Any, place: str, file: DataFile) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f'{place} is not a JSON object. Rows look like {{"prompt": "...", "completion": "..."}}.')
    return {name: _spelt(cell) if file.knows(name) else cell for name, cell in value.items()}


def is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def read_json(text: TextIO, file: DataFile) -> Iterator[Row]:
    """An object on each line, or one document. People give either kind either name."""
    head = [line.strip() for line in head_lines(text)]
    if head and (head[0] == "{" or head[0].startswith("[") or _is_document(head)):
        items = _unwrapped(_parse_json(text.read()), file)
        return (_as_row(item, f"item {number}", file) for number, item in enumerate(items, 1))
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    return (_as_row(_parse_json(line, number), f"line {number}", file) for number, line in lines)


def _is_document(head: list[str]) -> bool:
    return head[0].startswith("{") and (len(head) == 1 or not any(map(is_object, head[:2])))


def _unwrapped(document: Any, file: DataFile) -> list[Any]:
    """The rows of a list, of an object around a list, or of an object that is a row itself."""
    if not isinstance(document, dict):
        return document
    tables = [key for key, value in document.items() if isinstance(value, list) and _holds_rows(value, file)]
    if not tables or any(file.knows(key) for key in document):
        return [document]
    if len(tables) > 1:
        raise ValueError(f"it holds several lists of rows ({listed(tables)}). Save each as a file of its own.")
    if others := [key for key in document if key not in tables]:
        file.notes.add(f"the list {tables[0]!r}, not {listed(others)}")
    return document[tables[0]]


def _holds_rows(items: list[Any], file: DataFile) -> bool:
    return bool(items) and isinstance(items[0], dict) and any(map(file.knows, items[0]))
