"""An evaluation's folder: answers are kept as they come, so that a repeated command continues."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from ..claiming import Claim
from ..writing import json_lines, write_atomically, write_json
from .answering import Record
from .problems import Problem, distinct_questions

PROTOCOL, RESULTS, PREDICTIONS, ANSWERS = "protocol.json", "results.json", "predictions.jsonl", "answers"


def weights_digest(model: Any) -> str:
    hashed = hashlib.sha256()
    for tensor in model.state_dict().values():
        hashed.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    return hashed.hexdigest()[:16]


class Journal:
    """With no folder, nothing is kept."""

    def __init__(self, folder: str | Path | None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()

    def claimed(self, protocol: dict[str, Any]) -> AbstractContextManager[None]:
        return Claim(self.folder / PROTOCOL, protocol, "evaluation").held() if self.folder else nullcontext()

    def answers(
        self, stage: str, problems: Sequence[Problem], answer: Callable[[Sequence[Problem]], list[Record]], size: int
    ) -> list[Record]:
        """A record for each problem. Each question is answered once, in batches of `size`."""
        questions = distinct_questions(problems)
        path = self.folder and self.folder / ANSWERS / f"{stage}.jsonl"
        records = _recover(path, size, len(questions)) if path else []
        with tqdm(total=len(questions), initial=len(records), desc=f"Evaluating the {stage}") as progress:
            for start in range(len(records), len(questions), size):
                records += (batch := answer(questions[start : start + size]))
                if path:
                    with path.open("a", encoding="utf-8") as file:
                        file.write(json_lines(batch))
                progress.update(len(batch))
        record_of = {problem.question: record for problem, record in zip(questions, records, strict=True)}
        return [record_of[problem.question] for problem in problems]

    def finish(self, results: dict[str, Any], predictions: list[Record]) -> None:
        if self.folder is not None:
            write_atomically(self.folder / PREDICTIONS, json_lines(predictions))
            write_json(self.folder / RESULTS, results)


def _recover(path: Path, size: int, total: int) -> list[Record]:
    """The whole batches in a file. A cut one is answered again, so that batches match an unbroken run's."""
    path.parent.mkdir(exist_ok=True)
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    records = [json.loads(line) for line in lines[: total if len(lines) == total else len(lines) // size * size]]
    write_atomically(path, json_lines(records))
    return records
