"""The output folder of `vdlm train`: whose run it holds, and how far that run got."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..claiming import Claim
from ..hub.files import METRICS, WEIGHTS, find_files
from ..hub.scores import read_metrics, write_metrics
from ..writing import json_lines, write_atomically

IDENTITY, PREDICTIONS, REPORT, WORK = "run.json", "predictions.jsonl", "report.html", "checkpoints"


class RunFolder:
    """`identity` holds everything that decides a run's result. Only the same run may write here again."""

    def __init__(self, path: str, identity: dict[str, Any]) -> None:
        self.path = Path(path).expanduser()
        self.work, self._claim = self.path / WORK, Claim(self.path / IDENTITY, identity, "run")
        self._claim.check()

    def results(self) -> tuple[dict[str, Any], list[dict[str, str]]] | None:
        """A finished run's metrics and predictions. `None` if there is work to do, as when the weights are gone."""
        if not find_files(self.path, WEIGHTS):
            return None
        if metrics := read_metrics(self.path):
            lines = (self.path / PREDICTIONS).read_bytes() if (self.path / PREDICTIONS).is_file() else b""
            return metrics, [json.loads(line) for line in lines.splitlines()]
        if not self.work.is_dir():
            raise ValueError(
                f"The run in {self.path} finished, but its model or its {METRICS} has changed since. Choose another "
                "--output_dir, or delete the weights there to train them again."
            )
        return None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep other runs out. The folder for checkpoints is there for as long as the run is unfinished."""
        with self._claim.held():
            self.work.mkdir(exist_ok=True)
            (self.path / METRICS).unlink(missing_ok=True)
            yield

    def finish(self, metrics: dict[str, Any], predictions: list[dict[str, str]]) -> None:
        """Called once the model is saved. The metrics come last, since they mark the run as finished."""
        write_atomically(self.path / PREDICTIONS, json_lines(predictions))
        write_metrics(self.path, metrics)
        shutil.rmtree(self.work)
