"""Generate for evaluation rows, and score the result."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..data.examples import Example
from .metrics import bleu, match_rate

# Scores are compared with one another, so they are never of samples.
ONE_TEXT = {"temperature": 0.0, "num_return_sequences": 1}
FIRST_SAMPLER = {"order": "confidence", "num_corrections": 10, "sequence_beam_width": 1}
# Each is tried in turn on the best settings so far, and kept only if it scores higher.
SAMPLER_CHANGES = (
    {"num_corrections": 0},
    {"num_corrections": 0, "sequence_beam_width": 4},
    {"order": "left_to_right"},
)
# The same for a renderer that reads its context. Where it works, the confidence order takes the fewest steps.
FIRST_CONTEXT_SAMPLER = {"order": "confidence", "sequence_beam_width": 1}
LEFT_TO_RIGHT = {"order": "left_to_right"}
CONTEXT_SAMPLER_CHANGES = (LEFT_TO_RIGHT, {"sequence_beam_width": 4})
# Such a renderer has had the most practice from left to right, so that order wins a near tie, of this many prompts.
NEAR_TIE = 2


def scorable(examples: Sequence[Example], slots: int) -> list[Example]:
    """Plain text is scored on continuing the first half of its first passage, so a lone span has no score."""
    prompted = []
    for example in examples:
        if example.prompt is not None:
            prompted.append(example)
        elif middle := min(len(example.target.spans), slots) // 2:
            prompted.append(Example(str(example.target.part(0, middle)), example.target.part(middle, slots)))
    return prompted


def score(model: Any, examples: Sequence[Example], **settings: Any) -> tuple[dict[str, float], list[dict[str, str]]]:
    """The scores of `scorable` examples, and a prediction for each."""
    if not examples:
        return {}, []
    prompts, references = [e.prompt or "" for e in examples], [str(e.target) for e in examples]
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    output = model.generate(list(places), **ONE_TEXT | settings)
    texts, answers = [output.texts[places[p]] for p in prompts], [output.steps[places[p]][-1] for p in prompts]
    scores = {
        "answer_accuracy": match_rate(prompts, [example.target.spans[-1] for example in examples], answers),
        "exact_match": match_rate(prompts, references, texts),
        "bleu": bleu(prompts, references, texts),
    }
    names = ("prompt", "reference", "text")
    return scores, [dict(zip(names, row, strict=True)) for row in zip(prompts, references, texts, strict=True)]


def best_sampler(model: Any, examples: Sequence[Example]) -> dict[str, Any]:
    """The candidate settings with the highest sum of the three scores, on rows that were not trained on."""
    in_context = model.renders_in_context
    best_total, best = -1.0, FIRST_CONTEXT_SAMPLER if in_context else FIRST_SAMPLER
    changes: Sequence[Mapping[str, object]] = CONTEXT_SAMPLER_CHANGES if in_context else SAMPLER_CHANGES
    for change in (best, *changes):
        candidate = best | dict(change)
        scores, _ = score(model, examples, **candidate)
        total = scores["answer_accuracy"] + scores["exact_match"] + scores["bleu"] / 100
        head_start = NEAR_TIE / len({example.prompt for example in examples}) if change is LEFT_TO_RIGHT else 0
        if total + head_start > best_total:
            best_total, best = total, candidate
        if scores["exact_match"] == 1:
            break
    return best
