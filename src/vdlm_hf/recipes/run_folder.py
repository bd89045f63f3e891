"""The output folder of `vdlm train`: whose run it holds, and how far that run got."""

import json
import shutil
from pathlib import Path
from typing import Any

from ..claiming import Claim
from ..hub.scores import read_metrics, write_metrics
from ..writing import json_lines, write_atomically

IDENTITY, PREDICTIONS, REPORT, WORK = "run.json", "predictions.jsonl", "report.html", "checkpoints"


class RunFolder:
    """`identity` holds everything that decides a run's result. Only the same run may write here again."""

    def __init__(self, path: str, identity: dict[str, Any]) -> None:
        self.path = Path(path)
        self.work, self.claim = self.path / WORK, Claim(self.path / IDENTITY, identity, "run")
        self.claim.check()

    def results(self) -> tuple[dict[str, Any], list[dict[str, str]]] | None:
        """The metrics and predictions, once the run has finished."""
        if not (metrics := read_metrics(self.path)):
            return None
        return metrics, [json.loads(line) for line in (self.path / PREDICTIONS).read_bytes().splitlines()]

    def finish(self, metrics: dict[str, Any], predictions: list[dict[str, str]]) -> None:
        """Called once the model is saved. The metrics come last, since they mark the run as finished."""
        write_atomically(self.path / PREDICTIONS, json_lines(predictions))
        write_metrics(self.path, metrics)
        shutil.rmtree(self.work)
