"""Read a file, a folder or a Hub data set as rows in which text stays text."""

import glob
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset, load_dataset, load_from_disk
from datasets.exceptions import DatasetGenerationError

from .decoding import open_text, suffix_of
from .folders import files_of_split
from .notices import listed, notify
from .parsers import PARSERS, DataFile, Row
from .tables import as_table_of_any_size

__all__ = ["has_no_splits", "load_rows", "open_text"]


def load_rows(
    source: str | Path,
    split: str = "train",
    config: str | None = None,
    streaming: bool = False,
    text_columns: Iterable[str] = (),
    held_apart: str | Path | None = None,
) -> Any:
    """A file's rows, or one split of a folder or Hub data set: a `Dataset`, or an `IterableDataset` if `streaming`.

    What was read, and what was not, is listed on standard error.

    Args:
        text_columns: In these, and in columns named for a role, a JSON file's decimals are read as they are spelt.
            They also tell a table's header from a title above it.
        held_apart: A file or folder inside the folder `source` that is not to be read, such as the evaluation data.
    """
    path, named = Path(source).expanduser(), {name.casefold() for name in text_columns}
    apart = None if held_apart is None else Path(held_apart).expanduser()
    is_saved = (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()
    if config and (path.is_file() or is_saved):
        raise ValueError(f"{source} has no configurations, so {config!r} means nothing. Leave --dataset_config out.")
    try:
        if path.is_file():
            dataset = _read_files([DataFile(path, named)], streaming)
        elif is_saved:
            dataset = _split_of(load_from_disk(str(path)), split, source)
        elif path.is_dir() and (paths := files_of_split(path, split, config, apart)):
            dataset = _read_files([DataFile(file, named) for file in paths], streaming)
        elif not path.exists() and (suffix_of(path) in PARSERS or path.is_absolute() or len(path.parts) > 2):
            raise ValueError(f"There is no file or folder {source}. Check the path.")
        else:
            name = str(path if path.is_dir() else source)
            dataset = _split_of(load_dataset(name, config, streaming=streaming), split, source)
    except DatasetGenerationError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"Cannot read {source} as one data set ({reason}). Name one of its files.") from error
    if next(iter(dataset), None) is None:
        raise ValueError(f"{source} is empty: it has no rows. Give a data set with at least one.")
    return dataset.to_iterable_dataset() if streaming and isinstance(dataset, Dataset) else dataset


def has_no_splits(source: str) -> bool:
    """Whether `load_rows` gives the same rows for any split."""
    path = Path(source).expanduser()
    return path.is_file() or (path / "state.json").is_file()


def _split_of(dataset: Any, split: str, source: str | Path) -> Any:
    notes = []
    if isinstance(dataset, dict):
        if split not in dataset:
            raise ValueError(f"{source} has no split {split!r}. Its splits are: {listed(dataset)}.")
        dataset, notes = dataset[split], [f"the split {split!r} among {listed(dataset)}"]
    _announce(source, len(dataset) if isinstance(dataset, Dataset) else None, notes)
    return dataset


def _announce(source: str | Path, count: int | None, notes: Iterable[str]) -> None:
    what = "Streaming" if count is None else f"Read {count:,} {'row' if count == 1 else 'rows'} from"
    notify(", ".join([f"{what} {source}", *sorted(notes)]))


def _read_files(files: list[DataFile], streaming: bool) -> Dataset | IterableDataset:
    for file in files:
        if suffix_of(file.path) not in PARSERS:
            raise ValueError(f"Cannot tell the format of {file.path}. Its name must end in {', '.join(PARSERS)}.")
    is_parquet = all(suffix_of(file.path) == ".parquet" for file in files)
    if len(files) > 1 or streaming or is_parquet:
        _require_same_columns(files)
    if is_parquet:
        patterns = [glob.escape(str(file.path)) for file in files]
        dataset = (IterableDataset if streaming else Dataset).from_parquet(patterns)
        _announce(listed(file.path for file in files), None if streaming else len(dataset), ())
        return dataset
    counts: Counter[Path] = Counter()
    rows = partial(_rows_of, files, counts)
    dataset = IterableDataset.from_generator(rows) if streaming else as_table_of_any_size(rows)
    for file in files:
        _announce(file.path, None if streaming else counts[file.path], file.notes)
    return dataset


def _require_same_columns(files: list[DataFile]) -> None:
    columns = {file.path: set(next(_rows_of([file], Counter()), ())) for file in files}
    # A row may leave out an optional column.
    for fewer, more in pairwise(sorted(columns, key=lambda path: len(columns[path]))):
        if not columns[fewer] <= columns[more]:
            both = " and ".join(f"{path} ({listed(sorted(columns[path]))})" for path in (fewer, more))
            raise ValueError(f"{both} have different columns, so they are not one data set. Name one file.")


def _rows_of(files: list[DataFile], counts: Counter[Path]) -> Iterator[Row]:
    for file in files:
        for number, row in enumerate(filter(None, PARSERS[suffix_of(file.path)](file)), 1):
            counts[file.path] = number
            yield row
