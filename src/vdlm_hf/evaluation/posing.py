"""From a task's name and options to its prompted problems and its grader."""

from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from ..data.columns import ColumnNames
from ..models.vdlm import VDLMConfig
from ..options import refuse_unused
from .execution import require_working_limits
from .generated import GENERATED_BENCHMARKS
from .grading import Grader, as_completions, as_inversions, by_running
from .options import EvaluationOptions
from .own_data import completion_problems, read_texts
from .problems import Problem, distinct_questions, with_shots
from .tasks import BENCHMARKS

KNOWN_TASKS = BENCHMARKS | GENERATED_BENCHMARKS
# These two read the user's own rows.
TASK_NAMES = (*KNOWN_TASKS, "inversion", "file")


@dataclass
class PosedTask:
    """`problems` are those to score, with their whole prompts. `scored` are the same, bare; `all_rows`, uncut."""

    problems: list[Problem]
    scored: list[Problem]
    all_rows: list[Problem]
    grade: Grader
    num_fewshot: int = 0
    stops: tuple[str, ...] = ()
    hub_id: str | None = None


def require_runnable(task: str, data: str | Path | None, options: EvaluationOptions) -> None:
    """The checks that need neither model nor data."""
    if task not in TASK_NAMES:
        raise ValueError(f"Unknown task {task!r}. Choose from: {', '.join(TASK_NAMES)}.")
    if task != "inversion" and (options.split_spans or options.unseen_in):
        raise ValueError("--split_spans and --unseen_in belong to the task `inversion`. Leave them out.")
    if task == "inversion" and options.num_fewshot:
        raise ValueError("Inversion has no prompts to put worked examples in. Leave out --num_fewshot.")
    if task == "inversion":
        refuse_unused(options, ["fewshot_data"], "inversion has no prompts")
    if task not in KNOWN_TASKS or KNOWN_TASKS[task].grade:
        refuse_unused(options, ["code_seconds", "code_megabytes"], f"the task `{task}` runs no code")
    if data and Path(data).expanduser().is_file() and (options.split or "") not in Path(data).name:
        refuse_unused(options, ["split"], "--data names one file")
    if task not in KNOWN_TASKS:
        if data is None:
            raise ValueError(f"The task `{task}` scores your own rows. Name them with --data.")
        return
    KNOWN_TASKS[task].source.require_rows(data)
    if named := [column.name for column in fields(ColumnNames) if getattr(options, column.name)]:
        raise ValueError(f"{task} has fixed columns, so --{named[0]} does not apply. Use --task file.")
    if KNOWN_TASKS[task].grade is None:
        if not options.allow_code_execution:
            raise ValueError(
                f"Scoring {task} runs generated code with your rights. Use a container or a throw-away machine, "
                "and pass --allow_code_execution."
            )
        require_working_limits(options.code_seconds, options.code_megabytes)


def pose(task: str, data: Any, options: EvaluationOptions, model: Any) -> PosedTask:
    if task == "inversion":
        rows = _inversion_rows(data, options, model)
        return PosedTask(scored := _first(rows, options.limit), scored, rows, as_inversions)
    # Texts that were written elsewhere need no worked examples, nor the file that holds them.
    default = KNOWN_TASKS[task].num_fewshot if model is not None and task != "file" else 0
    if not (count := default if options.num_fewshot is None else options.num_fewshot):
        refuse_unused(options, ["fewshot_data"], "`num_fewshot` is 0")
    if task == "file":
        rows = completion_problems(data, options.split or "test", options)
        pool = completion_problems(options.fewshot_data, "train", options) if options.fewshot_data else []
        problems = with_shots(scored := _first(rows, options.limit), pool, count, options.seed, in_order=False)
        return PosedTask(problems, scored, rows, as_completions, count)
    benchmark = KNOWN_TASKS[task]
    scored = _first(rows := benchmark.load(data, options.split), options.limit)
    problems = benchmark.prompted(scored, count, options.seed, data, options.fewshot_data)
    grade = benchmark.grade or partial(by_running, seconds=options.code_seconds, megabytes=options.code_megabytes)
    return PosedTask(problems, scored, rows, grade, count, benchmark.stops, None if data else benchmark.source.hub_id)


def _inversion_rows(data: str | Path, options: EvaluationOptions, model: Any) -> list[Problem]:
    config = model.config if model is not None and isinstance(model.config, VDLMConfig) else VDLMConfig
    bounds = (config.min_span_chars, config.max_span_chars) if options.split_spans else None
    encoder = getattr(model, "encoder", None)
    seen = set(read_texts(options.unseen_in, "train", options, bounds, encoder)) if options.unseen_in else set()
    texts = [text for text in read_texts(data, options.split or "test", options, bounds, encoder) if text not in seen]
    if not texts:
        raise ValueError(f"No text of {data} is left to invert. Give texts that are neither blank nor in --unseen_in.")
    return [Problem(text, text) for text in texts]


def _first(rows: list[Problem], limit: int | None) -> list[Problem]:
    """The rows of the first `limit` questions, so that a question keeps all its references."""
    kept = {problem.question for problem in distinct_questions(rows)[:limit]}
    return [problem for problem in rows if problem.question in kept]
