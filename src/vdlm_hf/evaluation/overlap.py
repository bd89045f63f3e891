"""What a model has trained on, kept as hashes in its folder, so that no score passes off such rows as unseen."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from ..data.examples import READ_COLUMNS, as_text, prompt_and_completion
from ..data.holdout import fingerprint
from ..data.parsers import Row
from ..hub.scores import weights_digest
from ..writing import write_atomically

# It is never pushed, since it would let anyone test whether a guessed row is in the data.
RECORD_NAME = "trained_on.npz"
NOT_RECORDED = "Not all that this model has trained on is recorded, so evaluation rows may be among it."


@dataclass(frozen=True)
class TrainingRecord:
    """Fingerprints of prompts and of texts. It is not complete if the model also trained on unrecorded rows."""

    fingerprints: frozenset[int] = frozenset()
    is_complete: bool = True

    @classmethod
    def of_rows(cls, rows: Iterable[Row]) -> Self:
        pairs = (prompt_and_text(row, number) for number, row in enumerate(rows, 1))
        return cls(frozenset(_fingerprint(*key) for prompt, text in pairs for key in {(prompt, text), ("", text)}))

    @classmethod
    def of_model(cls, name: str | Path | None) -> Self:
        """The record in a model's folder. `None` names a new model."""
        if name is None:
            return cls()
        if not name or not (path := Path(name, RECORD_NAME)).is_file():
            return cls(is_complete=False)
        try:
            with np.load(path) as stored:
                is_current = stored["weights"].item() == weights_digest(path.parent)
                return cls(frozenset(stored["fingerprints"].tolist()), is_current and bool(stored["is_complete"]))
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}). Copy it again, or delete it.") from error

    def __or__(self, other: Self) -> Self:
        return type(self)(self.fingerprints | other.fingerprints, self.is_complete and other.is_complete)

    def holds(self, prompt: str, text: str) -> bool:
        """Whether the prompt was trained on; or, where there is none, the text."""
        return _fingerprint(prompt, text) in self.fingerprints

    def overlap(self, pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
        """For a result: how many of the distinct prompts were trained on, and whether that may be too few."""
        count = len({prompt or text for prompt, text in pairs if self.holds(prompt, text)})
        if self.is_complete:
            return {"overlapping_prompts": count}
        return {"overlapping_prompts": count or None, "overlap_note": NOT_RECORDED}

    def save(self, folder: str | Path) -> None:
        """Call it after the weights are saved, since it holds for those alone."""
        content, fingerprints = io.BytesIO(), np.array(sorted(self.fingerprints), np.uint64)
        np.savez(content, fingerprints=fingerprints, is_complete=self.is_complete, weights=str(weights_digest(folder)))
        write_atomically(Path(folder, RECORD_NAME), content.getbuffer())


def prompt_and_text(row: Row, number: int = 0) -> tuple[str, str]:
    """Either is empty if the row has none. A row without text, such as one of token ids, stands for itself."""
    if READ_COLUMNS.isdisjoint(row):
        return "", str(row)
    prompt, cell = prompt_and_completion(row, number)
    return prompt or "", "" if cell is None else as_text(cell, "completion", number)


def _fingerprint(prompt: str, text: str) -> int:
    return fingerprint(prompt, "prompt") if prompt else fingerprint(text, "text")
