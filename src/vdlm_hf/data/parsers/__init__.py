"""The rows of each file format, with every cell as it was written.

The loaders of `datasets` cannot do this, even with string features. Its JSON loader rewrites 3.50 and dates, and its
CSV loader drops or invents cells where rows are longer or shorter than the header.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TextIO

import pyarrow.parquet as pq

from ..decoding import WINDOWS, errors_naming, open_text
from .base import DataFile, Row
from .delimited import SEPARATORS, read_delimited, read_tab_separated
from .json_rows import read_json
from .plain_text import read_plain_text
from .workbooks import read_workbook

__all__ = ["PARSERS", "SEPARATORS", "DataFile", "Row"]

LFS_POINTER = "version https://git-lfs.github.com/spec/"


def _from_text(parse: Callable[[TextIO, DataFile], Iterator[Row]], file: DataFile) -> Iterator[Row]:
    with open_text(file.path) as text:
        if text.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
        text.seek(0)
        if text.encoding == WINDOWS:
            file.notes.add("as Windows-1252")
        yield from parse(text, file)


def _parquet(file: DataFile) -> Iterator[Row]:
    with errors_naming(file.path), pq.ParquetFile(file.path) as table:
        for batch in table.iter_batches(1024):
            yield from batch.to_pylist()


PARSERS: dict[str, Callable[[DataFile], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), partial(_from_text, read_json)),
    ".csv": partial(_from_text, read_delimited),
    ".tsv": partial(_from_text, read_tab_separated),
    ".txt": partial(_from_text, read_plain_text),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    ".parquet": _parquet,
}
