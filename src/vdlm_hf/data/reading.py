"""Read a file, a folder or a Hub data set as rows in which text stays text."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

from datasets import BuilderConfig, Dataset, IterableDataset, load_dataset, load_dataset_builder, load_from_disk
from datasets.exceptions import DatasetGenerationError

from .parsers import PARSERS, SEPARATORS, Row, spelt
from .tables import ROLES, as_table


def load_rows(
    source: str | Path,
    split: str = "train",
    config: str | None = None,
    streaming: bool = False,
    text_columns: Iterable[str] = (),
) -> Any:
    """A file's rows, or one split of a folder or Hub data set: a `Dataset`, or an `IterableDataset` if `streaming`.

    In `text_columns`, and in columns named for a role, a JSON file's decimals are read as they are spelt.
    """
    path = Path(source).expanduser()
    suffix, text_columns = _suffix(path), {name.casefold() for name in (*ROLES, *text_columns)}
    if path.is_file():
        dataset = _read_files([path], streaming, text_columns)
    elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        dataset = load_from_disk(str(path))
    elif files := _text_files_of(path, split, config):
        dataset = _read_files(files, streaming, text_columns)
    elif not path.exists() and (suffix in (*PARSERS, ".parquet") or path.is_absolute() or len(path.parts) > 2):
        raise ValueError(f"There is no file or folder {source}. Check the path.")
    else:
        try:
            dataset = load_dataset(str(source), config, streaming=streaming)
        except DatasetGenerationError as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(f"Cannot read {source} as one data set ({reason}). Name one of its files.") from error
    if isinstance(dataset, dict):
        if split not in dataset:
            raise ValueError(f"{source} has no split {split!r}. Its splits are: {', '.join(map(str, dataset))}.")
        dataset = dataset[split]
    if next(iter(dataset), None) is None:
        raise ValueError(f"{source} is empty: it has no rows. Give a data set with at least one.")
    return dataset.to_iterable_dataset() if streaming and isinstance(dataset, Dataset) else dataset


def has_no_splits(source: str) -> bool:
    """Whether `load_rows` gives the same rows for any split."""
    path = Path(source).expanduser()
    return path.is_file() or (path / "state.json").is_file()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _text_files_of(folder: Path, split: str, config: str | None) -> list[Path]:
    """A split's files, if they are ours to parse: `datasets` would turn a cell such as 007 into a number."""
    if not folder.is_dir():
        return []
    settings = load_dataset_builder(str(folder), config).config
    files = list(map(Path, (settings.data_files or {}).get(split, ())))
    if not all(_suffix(file) in PARSERS for file in files) or _has_parsing_options(settings):
        return []
    # A row may leave out an optional column.
    columns = sorted((set(next(_rows_of([file], set()), ())) for file in files), key=len)
    if not all(fewer <= more for fewer, more in pairwise(columns)):
        raise ValueError(f"The files in {folder} have different columns, so they are not one data set. Name one file.")
    return files


def _has_parsing_options(settings: BuilderConfig) -> bool:
    """Whether a folder's card asks for a way of parsing that only `datasets` knows."""
    followed = {field.name for field in fields(BuilderConfig)} | {"features"}
    followed |= {name for name in ("sep", "delimiter") if getattr(settings, name, None) in tuple(SEPARATORS)}
    return any(getattr(settings, f.name) != f.default for f in fields(settings) if f.name not in followed)


def _read_files(paths: list[Path], streaming: bool, text_columns: set[str]) -> Dataset | IterableDataset:
    if _suffix(paths[0]) == ".parquet":
        return (IterableDataset if streaming else Dataset).from_parquet(str(paths[0]))
    if _suffix(paths[0]) not in PARSERS:
        raise ValueError(f"Cannot tell the format of {paths[0]}. Name it {', '.join(PARSERS)} or .parquet.")
    rows = partial(_rows_of, paths, text_columns)
    return IterableDataset.from_generator(rows) if streaming else as_table(list(rows()))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file, perhaps gzipped. Whatever goes wrong while it is read is reported with its name."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}). Fetch or compress it again.") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _rows_of(paths: list[Path], text_columns: set[str]) -> Iterator[Row]:
    for path in paths:
        with open_text(path) as file:
            for row in filter(None, PARSERS[_suffix(path)](file)):
                yield {name: spelt(cell) if name.casefold() in text_columns else cell for name, cell in row.items()}
