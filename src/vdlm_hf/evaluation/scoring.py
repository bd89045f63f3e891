"""Generate for a run's held-out rows, and score the texts as `vdlm evaluate` does."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from datasets import Dataset

from ..data.examples import read_examples
from ..data.fitting import fit_to_window
from .grading import as_completions
from .own_data import problems_of
from .problems import Problem

logger = logging.getLogger(__name__)

# Scores are compared with one another, so they are never of samples.
ONE_TEXT = {"temperature": 0.0, "num_return_sequences": 1}

# The scores with the headline first, and a `prompt`, `reference` and `text` for each row.
Scored = tuple[dict[str, float], list[dict[str, str]]]


def prompted_problems(rows: Dataset) -> list[Problem]:
    """The rows that have prompts. Training needs no answers, so ones that cannot be scored do not stop it."""
    try:
        problems = problems_of(rows)
    except ValueError as error:
        if not (answer_columns := sorted({"answer", "choices"} & set(rows.column_names))):
            raise
        logger.warning(f"Whole texts are scored, and not answers. Among the held-out rows: {error}")
        problems = problems_of(rows.remove_columns(answer_columns))
    # Here a model writes its answer. It is not shown the options.
    return [replace(problem, choices=()) for problem in problems]


def scorable(rows: Dataset, bounds: tuple[int, int], model: Any) -> list[Problem]:
    """Plain text is scored on continuing the first half of its first passage, so a lone span has no score."""
    problems, slots = prompted_problems(rows), model.config.num_slots
    for example in fit_to_window(read_examples(rows, *bounds), model.encoder):
        if example.prompt is None and (middle := min(len(example.target.spans), slots) // 2):
            start, rest = example.target.part(0, middle), example.target.part(middle, slots)
            problems.append(Problem(str(start), str(rest), is_open_ended=True))
    return problems


def score(model: Any, problems: Sequence[Problem], **settings: Any) -> Scored:
    """A planner's scores, with some generation settings changed."""
    return _score(problems, lambda prompts: model.generate(prompts, **ONE_TEXT | settings).texts)


def score_rows(rows: Dataset, generate: Callable[[list[str]], list[str]]) -> Scored:
    """The scores of any model on rows with prompts. `generate` maps prompts to texts."""
    return _score(prompted_problems(rows), generate)


def _score(problems: Sequence[Problem], generate: Callable[[list[str]], list[str]]) -> Scored:
    if not problems:
        return {}, []
    prompts = list(dict.fromkeys(problem.prompt for problem in problems))
    text_of = dict(zip(prompts, generate(prompts), strict=True))
    predictions = [{"prompt": p.prompt, "reference": p.reference, "text": text_of[p.prompt]} for p in problems]
    return as_completions(problems, [row["text"] for row in predictions]).metrics, predictions
