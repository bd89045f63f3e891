"""The RL stage of `vdlm train`, whose result has to earn its place on held-out rows."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from ..data.answered import inferred_template, read_answers
from ..data.examples import read_examples, read_prompts
from ..evaluation.problems import Problem
from ..evaluation.scoring import score
from ..trainers.tracerl.answers import UnlikeAnswersError
from ..trainers.tracerl.arguments import LatentTraceRLTrainingArguments
from ..trainers.tracerl.trainer import LatentTraceRLTrainer
from .vdlm_options import VDLMOptions

# The planner has already learnt these rows' solutions, so a short stage gets what there is to get.
DEFAULT_STEPS = 200
GUARDED_SCORES = ("answer_accuracy", "exact_match")


class RLStage:
    """Checks the answers when it is made, before any training. `obstacle` says why it will not run, if it will not."""

    def __init__(self, options: VDLMOptions, rows: Dataset, bounds: tuple[int, int], folder: str) -> None:
        self.options, template = options, None
        self.obstacle = "rl_steps is 0" if options.rl_steps == 0 else None
        if options.planner_steps == 0 and options.rl_steps is None:
            self.obstacle = "planner_steps is 0"
        try:
            template = None if self.obstacle else _answer_template(rows, options.answer_template, bounds)
        except ValueError as error:
            if options.answer_template or options.rl_steps:
                raise ValueError(f"RL cannot run. {error} Or pass --rl_steps 0.") from error
            self.obstacle = (
                "the rows have no answers"
                if "answer" not in rows.column_names
                else "the answers do not suit it; --rl_steps 1 says why"
            )
        steps = options.rl_steps or options.max_steps or DEFAULT_STEPS
        self.args = options.for_stage(
            LatentTraceRLTrainingArguments, folder, steps, answer_template=template, learning_rate=None
        )

    def run(self, model: Any, rows: Dataset, development: Sequence[Problem], train: Callable[[str, Any], None]) -> str:
        """Post-train `model`, or leave it as it is. Returns what happened."""
        if self.obstacle or not development:
            return f"skipped: {self.obstacle or 'too few rows to hold some out'}"
        before, _ = score(model, development)
        if before.get("answer_accuracy") == 1 and not self.options.rl_steps:
            return "skipped: every held-out answer is right already"
        weights = copy.deepcopy(model.state_dict())
        try:
            trainer = LatentTraceRLTrainer(model, None, self.args, rows, sft_dataset=rows)
        except UnlikeAnswersError:
            return "skipped: the planner's final spans are still far from the answers"
        train("planner by RL", trainer)
        after, _ = score(model.eval(), development)
        guarded = [name for name in GUARDED_SCORES if name in before]
        change = ", ".join(f"{name} {before[name]:.3f} to {after[name]:.3f}" for name in guarded)
        if any(after[name] < before[name] for name in guarded):
            model.load_state_dict(weights)
            return f"undone: held-out {change}"
        return f"kept: held-out {change}"


def _answer_template(rows: Dataset, template: str | None, bounds: tuple[int, int]) -> str:
    """The given template or an inferred one, checked against the completions' last spans."""
    read_prompts(rows)
    answers, _ = read_answers(rows, template)
    wording = inferred_template(answers, [example.target.spans[-1] for example in read_examples(rows, *bounds)])
    if wording is None or (template and wording != "{}"):
        raise ValueError(
            f"Most completions do not end in their answer, such as {answers[0]!r}: check --answer_template."
        )
    return template or wording
