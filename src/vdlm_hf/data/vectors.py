"""Read stored vectors: NumPy, safetensors, or a column of any table that `load_rows` reads."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from safetensors import SafetensorError, safe_open

from .decoding import open_text, suffix_of
from .notices import listed, notify
from .parsers import PARSERS
from .reading import load_rows

EMBEDDING = "embedding"
# JSON that starts with a list, other than one of objects; and a cell that is a list of numbers.
BARE_LISTS, NUMBERS = re.compile(r"\s*\[\s*[^\s{\]]"), re.compile(r"\s*\[\s*[-\d]")


def read_vectors(path: str | Path, name: str | None = None) -> np.ndarray | torch.Tensor:
    """[rows, size] numbers in their stored type. `name` chooses among a file's tensors or columns."""
    path = Path(path).expanduser()
    if not path.exists():
        raise ValueError(f"Cannot read {path}: there is no such file. Check the path.")
    vectors: np.ndarray | torch.Tensor
    if path.suffix.lower() == ".safetensors":
        vectors = _read_safetensors(path, name)
    elif path.suffix.lower() == ".npy":
        _refuse_name(path, name)
        vectors = _read_npy(path)
    elif suffix_of(path) in (".json", ".jsonl", ".ndjson") and (lists := _read_bare_lists(path)):
        _refuse_name(path, name)
        vectors = as_vectors(lists, str(path))
    elif path.is_dir() or suffix_of(path) in PARSERS:
        vectors = _read_table(load_rows(path), name, path)
    else:
        raise ValueError(f"{path} must be a .npy, .safetensors, .parquet or .jsonl file. Save it with numpy.save.")
    if 0 in vectors.shape:
        raise ValueError(f"{path} holds no vectors. Give at least one.")
    return vectors


def column_vectors(rows: Dataset, column: str = EMBEDDING) -> np.ndarray:
    cells = rows.with_format("arrow")[:][column].combine_chunks()
    place = f"the column {column!r}"
    if pa.types.is_nested(cells.type) and not pa.types.is_struct(cells.type) and not cells.null_count:
        lengths, numbers = pc.list_value_length(cells), cells.flatten()
        if _is_numeric(numbers.type) and not numbers.null_count and len(lengths.unique()) == 1:
            return numbers.to_numpy(zero_copy_only=False).reshape(len(cells), -1)
    return as_vectors(cells.to_pylist(), place)


def as_vectors(cells: list[object], place: str) -> np.ndarray:
    """Lists of numbers, or their JSON as a CSV file holds it."""
    vectors: list[np.ndarray] = []
    for number, cell in enumerate(cells, 1):
        try:
            vector = np.array(json.loads(cell) if isinstance(cell, str) else cell)
        except (ValueError, RecursionError):
            vector = np.array(None)
        if vector.ndim != 1 or vector.dtype.kind not in "biuf":
            raise ValueError(f"Row {number} of {place} is {str(cell)[:40]!r}, not a list of numbers. Repair it.")
        if vectors and len(vector) != len(vectors[0]):
            raise ValueError(
                f"Row {number} of {place} has {len(vector)} numbers, but the first has {len(vectors[0])}. Repair it."
            )
        vectors.append(vector)
    return np.stack(vectors)


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _refuse_name(path: Path, name: str | None) -> None:
    if name is not None:
        raise ValueError(f"{path} holds one array, which has no name. Leave {name!r} out.")


def _read_npy(path: Path) -> np.ndarray:
    try:
        # Mapping refuses pickles, and a header that promises more than the file holds.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, EOFError, ValueError, OverflowError) as error:
        raise ValueError(f"Cannot read an array of numbers from {path} ({error}). Save it with numpy.save.") from error


def _read_safetensors(path: Path, name: str | None) -> torch.Tensor:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            if len(chosen := [own for own in names if name in (None, own)]) == 1:
                return file.get_tensor(chosen[0])
    except (OSError, SafetensorError) as error:
        raise ValueError(f"Cannot read a tensor from {path} ({error}). Save it again.") from error
    raise ValueError(f"Choose one of the tensors in {path} with --tensor: {listed(names)}.")


def _read_bare_lists(path: Path) -> list[object]:
    """A list on each line, or one list of lists. Empty for any other JSON."""
    with open_text(path) as text:
        if not BARE_LISTS.match(head := text.read(4096)):
            return []
        whole = head + text.read()
        lines = [line for line in whole.splitlines() if line.strip()]
        if lines[0].count("[") == lines[0].count("]") == 1:
            return list(lines)
        document = json.loads(whole)
        return document if isinstance(document[0], list) else [document]


def _read_table(rows: Dataset, name: str | None, path: Path) -> np.ndarray:
    names, first = rows.column_names, rows.with_format(None)[0]
    chosen = (
        [name]
        if name and name in names
        else [own for own in names if own.casefold() == (name or EMBEDDING).casefold()]
    )
    if not chosen and name is None:
        chosen = [own for own in names if NUMBERS.match(str(first[own]))]
    if len(chosen) != 1:
        raise ValueError(
            f"{path} needs a column with a list of numbers in each row. Name it with --column: {listed(names)}."
        )
    if len(names) > 1:
        notify(f"The vectors are the column {chosen[0]!r}, among {listed(names)}")
    return column_vectors(rows, chosen[0])
