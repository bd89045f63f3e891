"""The rows of each text format, with every cell as it was written."""

import csv
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TextIO

Row = dict[str, Any]
SEPARATORS = ",;\t|"


class _Decimal(float):
    """Remembers how a file spelt it: as an answer, 3.50 is not 3.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def spelt(cell: Any) -> Any:
    """Decimals as their text. A whole number stays one, since it may be the index of a choice."""
    if isinstance(cell, list):
        return [str(item) if type(item) is int else spelt(item) for item in cell]
    return cell.spelling if isinstance(cell, _Decimal) else cell


def _parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, parse_float=_Decimal)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON ({error.msg}). Repair or remove it.") from error


def _as_row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f'{place} is not a JSON object. Rows look like {{"prompt": "...", "completion": "..."}}.')
    return value


def _json_lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield _as_row(_parse_json(line.rstrip(), number), f"line {number}")


def _first_line(file: TextIO) -> str:
    line = next((line for line in file if line.strip()), "")
    file.seek(0)
    return line


def _json(file: TextIO) -> Iterator[Row]:
    if not _first_line(file).lstrip().startswith("["):
        return _json_lines(file)
    return (_as_row(item, f"item {number}") for number, item in enumerate(_parse_json(file.read()), 1))


def _csv(file: TextIO) -> Iterator[Row]:
    # Prose is full of commas and semicolons, so only the header is evidence of the separator.
    try:
        dialect = csv.Sniffer().sniff(_first_line(file).strip("\n"), SEPARATORS)
    except csv.Error:
        dialect = csv.excel
    return _table(file, dialect.delimiter, dialect.skipinitialspace)


def _table(file: TextIO, delimiter: str, spaced: bool = False) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    records = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(records, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise ValueError(f"the header has {repeated[0]!r} more than once. Give each column its own name.")
        for cells in records:
            if len(cells) != len(header):
                raise ValueError(
                    f"line {reader.line_num} has {len(cells)} cells, but the header has {len(header)}. The first "
                    f"line must be the header, and a cell that holds {delimiter!r} needs double quotes around it."
                )
            # Many TSV files use no quoting, and a cell of theirs that opens with a quote would swallow later rows.
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise ValueError(
                    f"the quoted cell that ends on line {reader.line_num} may be several rows. "
                    "Save the file as CSV or JSON Lines."
                )
            yield {name: cell for name, cell in zip(header, cells, strict=True) if name}
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} has broken quoting ({error}). Double a quote in a cell.") from error


def _text(file: TextIO) -> Iterator[Row]:
    return ({"text": line.removesuffix("\n")} for line in file if line.strip())


PARSERS: dict[str, Callable[[TextIO], Iterator[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": partial(_table, delimiter="\t"),
    ".txt": _text,
}
