"""Choose a planner's default sampler on development rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..evaluation.problems import Problem
from ..evaluation.scoring import score

FIRST_SAMPLER = {"order": "confidence", "num_corrections": 10, "sequence_beam_width": 1, "best_of": 1}
# Each is tried in turn on the best settings so far, and kept only if it scores higher.
SAMPLER_CHANGES = (
    {"num_corrections": 0},
    {"num_corrections": 0, "sequence_beam_width": 4},
    {"order": "left_to_right"},
)
# The same for a renderer that reads its context. Where it works, the confidence order takes the fewest steps.
FIRST_CONTEXT_SAMPLER = {"order": "confidence", "sequence_beam_width": 1, "best_of": 1}
LEFT_TO_RIGHT, BEST_OF = {"order": "left_to_right"}, {"best_of": 16}
CONTEXT_SAMPLER_CHANGES = (LEFT_TO_RIGHT, {"sequence_beam_width": 4}, BEST_OF)
# Where many wordings are right, the likeliest is only the shortest, and every prompt would pay for the samples.
LEAST_EXACT_FOR_BEST_OF = 0.3
# Such a renderer has had the most practice from left to right, so that order wins a near tie, of this many prompts.
NEAR_TIE = 2


def best_sampler(model: Any, examples: Sequence[Problem]) -> dict[str, Any]:
    """The candidate settings with the highest sum of the three scores, on rows that were not trained on."""
    in_context = model.renders_in_context
    best_total, best = -1.0, FIRST_CONTEXT_SAMPLER if in_context else FIRST_SAMPLER
    changes: Sequence[Mapping[str, object]] = CONTEXT_SAMPLER_CHANGES if in_context else SAMPLER_CHANGES
    scores: dict[str, float] = {}
    for change in (best, *changes):
        if change is BEST_OF and scores["exact_match"] < LEAST_EXACT_FOR_BEST_OF:
            break
        candidate = best | dict(change)
        scores, _ = score(model, examples, **candidate)
        total = scores.get("answer_accuracy", 0) + scores["exact_match"] + scores["bleu"] / 100
        head_start = NEAR_TIE / len({example.prompt for example in examples}) if change is LEFT_TO_RIGHT else 0
        if total + head_start > best_total:
            best_total, best = total, candidate
        if scores["exact_match"] == 1:
            break
    return best
