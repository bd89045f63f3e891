"""Write a file whole or not at all, and as readable as its neighbours."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: str | memoryview) -> None:
    """A crash or a full disk leaves `path` as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def match_config_mode(folder: str | os.PathLike[str]) -> None:
    """Give weights the permissions of the config beside them. safetensors ignores the umask, and writes 0600."""
    if config := next(Path(folder).glob("*config.json"), None):
        for path in Path(folder).glob("*.safetensors"):
            # Some file systems have one mode for all files, and refuse a change.
            if path.stat().st_mode != config.stat().st_mode and not path.is_symlink():
                shutil.copymode(config, path)
