"""What may be published of a run: Hub ids and plain settings, never a local path or a token."""

import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
FILE_NAME = re.compile(r"\.(jsonl?|[ct]sv|txt|parquet|gz|ckpt|pt|bin|safetensors)$", re.IGNORECASE)
PATH_INSIDE = re.compile(r"(^|[\s=:'\"])(~|\.{0,2})[/\\]\S|\S[/\\]\S*[/\\]|\w:\\")
HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{8}")
PRIVATE_SETTING = re.compile(r"(^|_)(token|key|secret|password|dir|run_name|resume_from_checkpoint)$|^hub_")
SOURCE_SETTING = re.compile(r"(name|path|encoder|backbone|source|file|tokenizer|config)$")


def hub_id(name: object) -> str | None:
    """`name`, unless it is a local file or folder, or cannot be the id of a Hub repository."""
    if not isinstance(name, str) or not HUB_ID.fullmatch(name) or FILE_NAME.search(name):
        return None
    # `Path.exists` would raise for a name that is too long for the file system.
    return None if os.path.exists(name) else name  # noqa: PTH110


def public_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The settings that are set and safe to publish. Nested ones get dotted names."""
    for name, value in settings.items():
        value = value.value if isinstance(value, Enum) else value
        if isinstance(value, Mapping):
            yield from public_settings(value, f"{prefix}{name}.")
        elif not PRIVATE_SETTING.search(str(name)) and _is_public(str(name), value):
            yield f"{prefix}{name}", value


def without_private_text(content: Any) -> Any:
    """JSON content without the strings that hold a path, a file's name or a token."""
    if isinstance(content, dict):
        pairs = ((name, value) for name, value in content.items() if not (_is_private(name) or _is_private(value)))
        return {name: without_private_text(value) for name, value in pairs}
    if isinstance(content, list):
        return [without_private_text(item) for item in content if not _is_private(item)]
    return content


def _is_private(value: Any) -> bool:
    return isinstance(value, str) and any(pattern.search(value) for pattern in (HUB_TOKEN, PATH_INSIDE, FILE_NAME))


def _is_public(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_public(name, item) for item in value)
    if not isinstance(value, str):
        return isinstance(value, int | float)
    if HUB_TOKEN.search(value) or PATH_INSIDE.search(value):
        return False
    return hub_id(value) is not None if SOURCE_SETTING.search(name) or re.search(r"^\S+/\S+$", value) else True
