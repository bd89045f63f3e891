"""The RL stage of `vdlm train`, whose result has to earn its place on held-out rows."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from ..data.answered import inferred_template, read_answers
from ..data.examples import Example, read_examples
from ..evaluation.scoring import score
from .rl.answers import UnlikeAnswersError
from .tracerl import LatentTraceRLTrainer
from .tracerl_arguments import LatentTraceRLTrainingArguments
from .whole_run_options import WholeRunOptions

# The planner has already learnt these rows' solutions, so a short stage gets what there is to get.
DEFAULT_STEPS = 200
GUARDED_SCORES = ("answer_accuracy", "exact_match")


class RLStage:
    """Checks the answers when it is made, before any training. `obstacle` says why it will not run, if it will not."""

    def __init__(self, options: WholeRunOptions, rows: Dataset, bounds: tuple[int, int], folder: str) -> None:
        self.options, self.rows, self.obstacle = options, rows, None
        template, asked_for = options.answer_template, bool(options.answer_template or options.rl_steps)
        if options.rl_steps == 0:
            self.obstacle = "rl_steps is 0"
        elif not asked_for and not (
            "answer" in rows.column_names and all(a not in (None, "") for a in rows["answer"])
        ):
            self.obstacle = "not every row has an answer"
        else:
            answers, _ = read_answers(rows, template)
            wording = inferred_template(
                answers, [example.target.spans[-1] for example in read_examples(rows, *bounds)]
            )
            if wording is None or (template and wording != "{}"):
                self.obstacle = (
                    f"most completions do not end in a span that words their answer, such as {answers[0]!r}"
                )
            template = template or wording
        if self.obstacle and asked_for and options.rl_steps != 0:
            raise ValueError(f"RL cannot run: {self.obstacle}. Check --answer_template, or pass --rl_steps 0.")
        steps = options.rl_steps or options.max_steps or DEFAULT_STEPS
        self.args = options.for_stage(
            LatentTraceRLTrainingArguments, folder, steps, answer_template=template, learning_rate=None
        )

    def run(self, model: Any, development: Sequence[Example], train: Callable[[str, Any], None]) -> str:
        """Post-train `model`, or leave it as it is. Returns what happened."""
        if self.obstacle or not development:
            return f"skipped: {self.obstacle or 'too few rows to hold some out'}"
        before, _ = score(model, development)
        if before["answer_accuracy"] == 1 and not self.options.rl_steps:
            return "skipped: every held-out answer is right already"
        weights = copy.deepcopy(model.planner.state_dict())
        try:
            trainer = LatentTraceRLTrainer(model, None, self.args, self.rows, sft_dataset=self.rows)
        except UnlikeAnswersError:
            return "skipped: the planner's final spans are still far from the answers"
        train("planner by RL", trainer)
        after, _ = score(model.eval(), development)
        change = ", ".join(f"{name} {before[name]:.3f} to {after[name]:.3f}" for name in GUARDED_SCORES)
        if any(after[name] < before[name] for name in GUARDED_SCORES):
            model.planner.load_state_dict(weights)
            return f"undone: held-out {change}"
        return f"kept: held-out {change}"
