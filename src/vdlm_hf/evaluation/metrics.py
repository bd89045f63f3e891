"""Scores of generated texts against references."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from sacrebleu.metrics import BLEU


def _by_prompt(prompts: Sequence[str], references: Sequence[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for prompt, reference in dict.fromkeys(zip(prompts, references, strict=True)):
        grouped[prompt].append(reference)
    return grouped


def matches(prompts: Sequence[str], references: Sequence[str], texts: Sequence[str]) -> list[bool]:
    """For each row, whether its text is one of its prompt's references, but for space at either end."""
    accepted = {(prompt, reference.strip()) for prompt, reference in zip(prompts, references, strict=True)}
    return [(prompt, text.strip()) in accepted for prompt, text in zip(prompts, texts, strict=True)]


def match_rate(prompts: Sequence[str], references: Sequence[str], texts: Sequence[str]) -> float:
    return sum(matches(prompts, references, texts)) / len(texts)


def bleu(prompts: Sequence[str], references: Sequence[str], texts: Sequence[str]) -> float:
    """Lower-cased corpus sacreBLEU from 0 to 100: each distinct text of a prompt, against all its references."""
    grouped, written = _by_prompt(prompts, references), dict.fromkeys(zip(prompts, texts, strict=True))
    streams = list(zip_longest(*(grouped[prompt] for prompt, _ in written)))
    result = BLEU(lowercase=True, force=True).corpus_score([text for _, text in written], streams)
    # Rounding puts a perfect score just over 100.
    return min(result.score, 100.0)
