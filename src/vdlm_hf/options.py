"""Options as dataclass fields, from which the commands make their flags."""

from dataclasses import field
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
