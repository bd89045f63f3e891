"""Rows from a .txt file."""

import re
from collections.abc import Iterator
from typing import TextIO

from .base import DataFile, Row, head_lines
from .delimited import SEPARATORS, cells_of, read_tab_separated
from .json_rows import is_object, read_json


def read_plain_text(text: TextIO, file: DataFile) -> Iterator[Row]:
    """A row a line, unless the file is a table or JSON Lines: a spreadsheet names its tab-delimited export .txt."""
    head = head_lines(text)
    if any(_is_header(line, file, is_first=not place) for place, line in enumerate(head[:3])):
        file.notes.add("as a table")
        return read_tab_separated(text, file)
    if "text" not in file.named:
        if head and all(map(is_object, head)):
            file.notes.add("as JSON Lines")
            return read_json(text, file)
        if len(head) > 1 and len(tabs := {line.strip().count("\t") for line in head}) == 1 and tabs != {0}:
            raise ValueError(
                "it looks like a table, since every line has as many tabs. Give it a header, and name the columns "
                "with --prompt_column and --completion_column. To read whole lines, name the column `text`, as with "
                "--text_column text."
            )
    return ({"text": line.removesuffix("\n")} for line in text if line.strip())


def _is_header(line: str, file: DataFile, is_first: bool) -> bool:
    """Prose may mention a column's name, so only tabs may separate names of several words."""
    if not any(file.knows(cell.strip('" \n')) for cell in re.split(f"[{SEPARATORS}]", line)):
        return False
    is_names = re.fullmatch(rf'[\w"{SEPARATORS}]+\n?', line) and (is_first or re.search(f"[{SEPARATORS}]", line))
    return bool(is_names or ("\t" in line and any(map(file.knows, cells_of(line, "\t")))))
