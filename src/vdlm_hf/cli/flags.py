"""Flags from dataclass fields."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any, get_args


def add_flags(group: Any, classes: list[Any], skipped: Collection[str]) -> None:
    """A flag for each field of the dataclasses. They check the values themselves."""
    found = {field.name: field for owner in classes for field in fields(owner)}
    for name, field in found.items():
        if name not in skipped:
            kind = (get_args(field.type) or [field.type])[0]
            reading = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
            group.add_argument(f"--{name}", help=field.metadata.get("help"), **reading)
