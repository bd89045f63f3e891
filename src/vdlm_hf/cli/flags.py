"""Flags from dataclass fields, and the paths that are given to flags."""

import argparse
import os
from collections.abc import Collection
from dataclasses import fields
from typing import Any, get_args

# Their values are the user's words, in which ~ is only a character.
TEXT_FLAG_ENDINGS = ("prompt", "column", "template", "message", "prefix")


def with_home_expanded(argv: list[str]) -> list[str]:
    """A shell leaves the ~ of `--flag=~/path` as it is, and Windows' leaves every one."""
    expanded = []
    for previous, word in zip(["", *argv], argv, strict=False):
        flag, _, value = word.partition("=") if word.startswith("--") else (previous, "", word)
        is_text = flag.startswith("--") and flag.endswith(TEXT_FLAG_ENDINGS)
        # Unlike pathlib's, this leaves all that names no home folder as it is.
        path = os.path.expanduser(value)  # noqa: PTH111
        expanded.append(word if is_text else word.removesuffix(value) + path)
    return expanded


def add_flags(group: Any, classes: list[Any], skipped: Collection[str]) -> None:
    """A flag for each field of the dataclasses. They check the values themselves."""
    found = {field.name: field for owner in classes for field in fields(owner)}
    for name, field in found.items():
        if name not in skipped:
            kind = (get_args(field.type) or [field.type])[0]
            reading = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
            group.add_argument(f"--{name}", help=field.metadata.get("help"), **reading)
