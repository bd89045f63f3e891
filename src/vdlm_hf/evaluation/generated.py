"""The generated tasks as benchmarks."""

from functools import partial

from ..data.parsers import Row
from ..data.tasks import GENERATED_TASKS, GeneratedTask
from .grading import as_completions, by_verifier
from .problems import Problem
from .sources import Source
from .tasks import Benchmark

PUBLISHED_FILES = {"countdown": ("cd3_{}.jsonl*",), "countdown4": ("cd4_{}.jsonl*",)}


def _problem(task: GeneratedTask, row: Row) -> Problem:
    if task.verify and "input" in row:
        # Countdown's published rows, whose equations stand between commas.
        row = {"prompt": row["input"], "completion": row["output"].replace(",", "\n")}
    if task.verify and not task.verify(row["prompt"], row["completion"]):
        raise ValueError("its solution is wrong")
    return Problem(row["prompt"].strip(), row["completion"].strip())


GENERATED_BENCHMARKS = {
    name: Benchmark(
        Source(None, patterns=(*PUBLISHED_FILES.get(name, ()), "{}.*"), generated=task),
        partial(_problem, task),
        by_verifier(task.verify) if task.verify else as_completions,
    )
    for name, task in GENERATED_TASKS.items()
}
