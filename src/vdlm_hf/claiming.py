"""An output folder that only one job, repeated or continued, may write to."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .writing import write_json


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:16]


@dataclass
class Claim:
    """The file `record` holds the job's `identity`: all that decides its result. `kind` names the job in errors."""

    record: Path
    identity: dict[str, Any]
    kind: str

    def check(self) -> None:
        """Raise unless the folder is new, empty or this job's."""
        folder, remedy = self.record.parent, "Choose another --output_dir, or delete this one."
        if folder.is_file():
            raise ValueError(f"{folder} is a file, not a folder. Choose another --output_dir.")
        if self.record.is_file():
            try:
                stored, own = dict(json.loads(self.record.read_bytes())), json.loads(json.dumps(self.identity))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{self.record} is damaged, or another program's. {remedy}") from error
            if differing := ", ".join(name for name in stored | own if stored.get(name) != own.get(name)):
                raise ValueError(f"{folder} holds a different {self.kind}, which differs in {differing}. {remedy}")
        elif any(path.is_file() for entry in folder.glob("[!.]*") for path in chain([entry], entry.rglob("*"))):
            raise ValueError(f"{folder} holds other files. {remedy}")

    @contextmanager
    def held(self) -> Iterator[None]:
        folder = self.record.parent
        self.check()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise ValueError(f"Another {self.kind} is writing to {folder}. Wait for it, or stop it.") from error
        with lock:
            # Another job may have come and gone since the first check.
            self.check()
            write_json(self.record, self.identity)
            yield
