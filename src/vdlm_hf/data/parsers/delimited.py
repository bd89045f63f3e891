"""Rows from CSV and TSV."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

from ..tables import MAX_COLUMNS
from .base import HEAD_LINES, DataFile, Row, first_repeated, head_lines

SEPARATORS = ",;\t|"


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_place(head: list[list[str]], file: DataFile) -> int:
    """The first record that names a known column, or else the first that is more than a title or a comment."""
    known = (place for place, cells in enumerate(head) if any(map(file.knows, cells)))
    wide = (place for place, cells in enumerate(head) if _filled(cells) > 1 and not cells[0].startswith("# "))
    return next(chain(known, wide), 0)


def table_rows(records: Iterable[tuple[int, list[str]]], file: DataFile, advice: str = "") -> Iterator[Row]:
    """Rows from numbered records, among the first of which is the header."""
    records = (record for record in records if _filled(record[1]))
    if not (head := list(islice(records, HEAD_LINES))):
        return
    place = _header_place([cells for _, cells in head], file)
    if place:
        file.notes.add(f"from its header in line {head[place][0]}")
    header = [name.strip() for name in head[place][1]]
    if len(header) > MAX_COLUMNS:
        raise ValueError(f"the header has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
    if repeated := first_repeated(filter(None, header)):
        raise ValueError(f"the header has {repeated!r} more than once. Give each column its own name.")
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    for line, cells in chain(head[place + 1 :], records):
        if len(cells) != len(header):
            raise ValueError(
                f"line {line} has {len(cells)} cells, but the header in line {head[place][0]} has {len(header)}. "
                + advice
            )
        if cells == head[place][1] and len(cells) > 1:
            file.notes.add("without its repeated headers")
        else:
            yield {name: cell for name, own, cell in zip(names, header, cells, strict=True) if own or cell.strip()}


def cells_of(line: str, separator: str) -> list[str]:
    csv.field_size_limit(2**31 - 1)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def read_delimited(text: TextIO, file: DataFile, separators: str = SEPARATORS) -> Iterator[Row]:
    if not (head := head_lines(text)):
        return iter(())
    declared = re.fullmatch(r'"?sep=(.)"?\n?', head[0], re.IGNORECASE)

    # Prose is full of commas and semicolons, so only the header is evidence of the separator.
    def header_with(separator: str) -> tuple[tuple[bool, int, int], str, str]:
        records = [cells_of(line, separator) for line in head]
        cells = records[place := _header_place(records, file)]
        is_known = any(map(file.knows, cells))
        return (is_known, -place if is_known or len(cells) > 1 else -HEAD_LINES, len(cells)), separator, head[place]

    _, separator, header = max(map(header_with, declared[1] if declared else separators), key=lambda found: found[0])
    is_spaced = 0 < header.count(separator) == header.count(separator + " ")
    advice = f"A cell that holds {separator!r} or a line break needs double quotes around it."
    return table_rows(islice(_records(text, separator, is_spaced), bool(declared), None), file, advice)


def _records(text: TextIO, separator: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(text, delimiter=separator, skipinitialspace=is_spaced, strict=True), 1
    try:
        for cells in reader:
            # Many TSV files use no quoting, and a cell of theirs that opens with a quote would swallow later rows.
            if separator == "\t" and any("\n" in cell and ("\t" in cell or len(cells) == 1) for cell in cells):
                raise ValueError(
                    f"the quoted cell from line {line} to line {reader.line_num} may be several rows. "
                    "Save the file as CSV or JSON Lines."
                )
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has broken quoting ({error}). Double a quote in a cell.") from error


def read_tab_separated(text: TextIO, file: DataFile) -> Iterator[Row]:
    return read_delimited(text, file, "\t,;|")
