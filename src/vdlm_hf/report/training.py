"""The report of a training run: scores, curves and samples."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from .charts import Chart, Point, line_chart
from .pages import write_page

SAMPLES_OF_EACH_KIND = 10
NOT_CURVES = ("step", "epoch", "runtime", "per_second", "flos", "preparation_time", "train_loss")


def write_training_report(
    path: str | Path,
    *,
    histories: dict[str, list[dict[str, Any]]],
    metrics: dict[str, Any],
    predictions: list[dict[str, Any]],
) -> None:
    """
    Args:
        histories: Each stage's `trainer.state.log_history`, by the stage's name.
        predictions: Rows with `prompt`, `reference` and `text`.
    """
    samples: dict[str, dict[str, Any]] = {}
    for row in predictions:
        samples.setdefault(row["prompt"], {**row, "references": []})["references"].append(row["reference"])
    groups: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    for sample in samples.values():
        groups[sample["text"] in sample["references"]].append(sample)
    write_page(
        path,
        "training.html",
        metrics={name: value for name, value in metrics.items() if isinstance(value, int | float)},
        stages={stage: _charts(history) for stage, history in histories.items()},
        groups={"Exactly a reference": groups[True], "Different from every reference": groups[False]},
        shown=SAMPLES_OF_EACH_KIND,
    )


def _charts(history: list[dict[str, Any]]) -> list[Chart]:
    """One chart for each logged figure, with its training and evaluation values together."""
    figures: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for entry in history:
        for name, value in entry.items():
            if isinstance(value, int | float) and not name.endswith(NOT_CURVES):
                split = "eval" if name.startswith("eval_") else "train"
                figures[name.removeprefix("eval_")][split].append((entry["step"], value))
    names = sorted(figures, key=lambda name: (name != "loss", name in ("grad_norm", "learning_rate")))
    return [line_chart(name, figures[name]) for name in names]
