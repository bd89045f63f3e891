"""The YAML block at the top of a card."""

import re
from typing import Any

import yaml

from .privacy import hub_id

FRONT_MATTER = re.compile(r"\A\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
PEFT_BASE_TAG = "base_model:adapter:"


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """The metadata and the text. A block that is no YAML mapping counts as text."""
    if found := FRONT_MATTER.match(card):
        try:
            metadata = yaml.safe_load(found[1]) or {}
        except yaml.YAMLError:
            return {}, card
        if isinstance(metadata, dict):
            return metadata, card[found.end() :]
    return {}, card


def with_fields(card: str, fields: dict[str, Any]) -> str:
    """The card with some fields set, or removed if they are `None`. If none changes, neither does a byte."""
    metadata, text = split_card(card)
    changed = {name: value for name, value in (metadata | fields).items() if value is not None or name not in fields}
    if changed == metadata:
        return card
    return f"---\n{yaml.safe_dump(changed, sort_keys=False, allow_unicode=True)}---\n{text}"


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def without_local_base(card: str) -> str:
    """PEFT writes the base model's path into any card beside an adapter that it saves."""
    metadata, fields = split_card(card)[0], {}
    is_public = {
        "base_model": hub_id,
        "tags": lambda tag: not str(tag).startswith(PEFT_BASE_TAG) or hub_id(tag.removeprefix(PEFT_BASE_TAG)),
    }
    for name, check in is_public.items():
        if (public := list(filter(check, listed(metadata.get(name))))) != listed(metadata.get(name)):
            fields[name] = public or None
    return with_fields(card, fields)
