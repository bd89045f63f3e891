"""Rows with distinct prompts, from a function that draws one."""

from collections.abc import Callable

Row = dict[str, str]
Splits = dict[str, list[Row]]


def distinct_splits(draw: Callable[[int], Row], train_size: int, test_size: int) -> Splits:
    """`draw` gets the row's place. Test rows come first, so they are the same for every `train_size`."""
    rows: dict[str, Row] = {}
    while len(rows) < test_size + train_size:
        row = draw(len(rows))
        rows.setdefault(row["prompt"], row)
    ordered = list(rows.values())
    return {"train": ordered[test_size:], "test": ordered[:test_size]}
