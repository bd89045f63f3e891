"""Generate for evaluation rows, and score the result."""

from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset

from ..data.examples import Example, read_examples
from ..data.splitting import split_text
from .metrics import bleu, match_rate

# Scores are compared with one another, so they are never of samples.
ONE_TEXT = {"temperature": 0.0, "num_return_sequences": 1}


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


def score_rows(
    rows: Dataset, generate: Callable[[list[str]], list[str]]
) -> tuple[dict[str, float], list[dict[str, str]]]:
    """The scores of any model on rows with prompts, and a prediction for each. `generate` maps prompts to texts."""
    examples = [example for example in read_examples(rows, 4, 160) if example.prompt is not None]
    if not examples:
        return {}, []
    prompts, references = [e.prompt or "" for e in examples], [str(e.target) for e in examples]
    distinct = list(dict.fromkeys(prompts))
    generated = dict(zip(distinct, generate(distinct), strict=True))
    texts = [generated[prompt] for prompt in prompts]
    answers = [(split_text(text, 4, 160).spans or [""])[-1] for text in texts]
    scores = {
        "answer_accuracy": match_rate(prompts, [example.target.spans[-1] for example in examples], answers),
        "exact_match": match_rate(prompts, references, texts),
        "bleu": bleu(prompts, references, texts),
    }
    names = ("prompt", "reference", "text")
    return scores, [dict(zip(names, row, strict=True)) for row in zip(prompts, references, texts, strict=True)]
