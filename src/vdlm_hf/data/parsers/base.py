"""What the parsers share."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ..tables import KNOWN_COLUMNS

Row = dict[str, Any]
# A header is looked for in this many lines, so that a title may stand above it.
HEAD_LINES = 20


@dataclass
class DataFile:
    """
    Args:
        named: The columns that flags name, casefolded.
        notes: What a parser passed over or assumed, for the user to see.
    """

    path: Path
    named: Collection[str] = ()
    notes: set[str] = field(default_factory=set)

    def knows(self, column: str) -> bool:
        name = column.strip().casefold()
        return name in KNOWN_COLUMNS or name in self.named


def head_lines(text: TextIO) -> list[str]:
    """The first lines that are not blank."""
    lines = list(islice((line for line in text if line.strip()), HEAD_LINES))
    text.seek(0)
    return lines


def first_repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
