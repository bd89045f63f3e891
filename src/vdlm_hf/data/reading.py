"""Read a file, a folder or a Hub data set as rows in which text stays text."""

import csv
import gzip
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetDict, load_dataset, load_from_disk

Row = dict[str, Any]


def load_rows(source: str | Path, split: str = "train", config: str | None = None) -> Dataset:
    """A file's rows, or one split of a folder or Hub data set."""
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_file():
        dataset = _read_file(path, suffix)
    elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        dataset = load_from_disk(str(path))
    elif not path.exists() and (suffix in (*PARSERS, ".parquet") or path.is_absolute() or len(path.parts) > 2):
        raise ValueError(f"There is no file or folder {source}. Check the path.")
    else:
        dataset = load_dataset(str(source), config)
    if isinstance(dataset, DatasetDict):
        if split not in dataset:
            raise ValueError(f"{source} has no split {split!r}. Its splits are: {', '.join(map(str, dataset))}.")
        dataset = dataset[split]
    if not len(dataset):
        raise ValueError(f"{source} has no rows. Give a data set with at least one.")
    return dataset


def _read_file(path: Path, suffix: str) -> Dataset:
    if suffix == ".parquet":
        return Dataset.from_parquet(str(path))
    if suffix not in PARSERS:
        raise ValueError(f"Cannot tell the format of {path}. Name it {', '.join(PARSERS)} or .parquet.")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        rows = [row for row in PARSERS[suffix](data.decode("utf-8-sig").replace("\r\n", "\n")) if row]
        names = dict.fromkeys(name for row in rows for name in row)
        return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(f"{path}: a column mixes kinds of value ({error}). Give each column one kind.") from error
    except (ValueError, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}: {error}") from error


def _parse_json(text: str, first_line: int = 1) -> Any:
    try:
        # Numbers keep their spelling, as in a CSV file: an answer of 3.50 is not 3.5.
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line} is not valid JSON ({error.msg}). Repair or remove it.") from error


def _as_row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f'{place} is not a JSON object. Rows look like {{"prompt": "...", "completion": "..."}}.')
    return value


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield _as_row(_parse_json(line, number), f"line {number}")


def _json(text: str) -> Iterator[Row]:
    if not text.lstrip().startswith("["):
        return _json_lines(text)
    return (_as_row(item, f"item {number}") for number, item in enumerate(_parse_json(text), 1))


def _table(text: str) -> Iterator[Row]:
    # Prose is full of commas and semicolons, so only the header is evidence of the separator.
    try:
        delimiter = csv.Sniffer().sniff(text.lstrip().partition("\n")[0], ",;\t|").delimiter
    except csv.Error:
        delimiter = ","
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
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
            yield {name: cell for name, cell in zip(header, cells, strict=True) if name}
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} has broken quoting ({error}). Double a quote in a cell.") from error


def _text(text: str) -> Iterator[Row]:
    return ({"text": line} for line in io.StringIO(text, newline=None).read().split("\n") if line.strip())


PARSERS: dict[str, Callable[[str], Iterator[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _text,
}
