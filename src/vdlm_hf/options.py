"""Options as dataclass fields, from which the commands make their flags."""

from collections.abc import Iterable
from dataclasses import field, fields
from typing import Any


def option(default: Any, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


def given(options: object, *names: str) -> dict[str, Any]:
    """Those of the named options that were set."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def require_at_least(options: object, **lowest: float) -> None:
    for name, value in given(options, *lowest).items():
        if not value >= lowest[name]:
            raise ValueError(f"`{name}` must be at least {lowest[name]}, but is {value}.")


def refuse_unused(options: Any, names: Iterable[str], reason: str) -> None:
    """Raise if one of the named options differs from its default. `reason` says why it would have no effect."""
    defaults = {own.name: own.default for own in fields(options)}
    for name in names:
        if getattr(options, name) != defaults[name]:
            raise ValueError(f"`{name}` would have no effect, since {reason}. Leave it out.")
