"""Tell the user what was read and what was left out."""

import sys
from collections.abc import Iterable

MOST_LISTED = 12


def notify(message: str) -> None:
    print(message, file=sys.stderr)


def listed(items: Iterable[object]) -> str:
    """For a message, which should stay short whatever a file holds."""
    names = [str(item)[:200] for item in items]
    return ", ".join(names[:MOST_LISTED]) + (f" and {len(names) - MOST_LISTED} more" if names[MOST_LISTED:] else "")
