"""Rows from a spreadsheet's workbook."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from python_calamine import CalamineError, CalamineSheet, CellError, load_workbook

from ..decoding import errors_naming
from ..notices import listed
from ..tables import MAX_COLUMNS
from .base import HEAD_LINES, DataFile, Row
from .delimited import table_rows


def read_workbook(file: DataFile) -> Iterator[Row]:
    with errors_naming(file.path):
        try:
            with load_workbook(file.path) as book:
                read = partial(book.get_sheet_by_name, load_merged_cells=file.path.suffix.lower() != ".ods")
                sheets = [sheet for sheet in map(read, book.sheet_names) if sheet.height]
        except CalamineError as error:
            raise ValueError(f"it cannot be read as a workbook ({error}). Save its sheet as CSV.") from error
        tables = [sheet for sheet in sheets if _has_known_header(sheet, file)] or sheets
        if len(tables) > 1:
            names = listed(sheet.name for sheet in tables)
            raise ValueError(f"several sheets may hold the rows ({names}). Save each as a file of its own.")
        for sheet in tables:
            if others := [other.name for other in sheets if other is not sheet]:
                file.notes.add(f"the sheet {sheet.name}, not {listed(others)}")
            for (top, _), (bottom, _) in sheet.merged_cell_ranges or ():
                if bottom > top:
                    raise ValueError(f"rows {top + 1} to {bottom + 1} share a merged cell. Unmerge it and fill it in.")
            yield from table_rows(_sheet_records(sheet), file)


def _has_known_header(sheet: CalamineSheet, file: DataFile) -> bool:
    return any(file.knows(str(cell)) for cells in sheet.to_python(nrows=HEAD_LINES) for cell in cells)


def _sheet_records(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    if sheet.width > MAX_COLUMNS:
        raise ValueError(f"the sheet has {sheet.width:,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
    rows: Iterable[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for number, cells in enumerate(rows, 1):
        if error := next((cell for cell in cells if isinstance(cell, CellError)), None):
            raise ValueError(f"row {number} has the error {error.value}. Repair that cell, or format it as text.")
        yield number, [_shown(cell) for cell in cells]


def _shown(cell: object) -> str:
    """As a spreadsheet shows a cell that has no format."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell).upper() if isinstance(cell, bool) else str(cell)
