"""Scores of generated texts against references."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from sacrebleu.metrics import BLEU


def _by_prompt(prompts: Sequence[str], references: Sequence[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for prompt, reference in zip(prompts, references, strict=True):
        grouped[prompt].append(reference)
    return grouped


def match_rate(prompts: Sequence[str], references: Sequence[str], texts: Sequence[str]) -> float:
    """The share of rows whose text is exactly one of their prompt's references."""
    grouped = _by_prompt(prompts, references)
    return sum(text in grouped[prompt] for prompt, text in zip(prompts, texts, strict=True)) / len(texts)


def bleu(prompts: Sequence[str], references: Sequence[str], texts: Sequence[str]) -> float:
    """Lower-cased corpus sacreBLEU from 0 to 100: one text for each distinct prompt, against all its references."""
    grouped, text_of = _by_prompt(prompts, references), dict(zip(prompts, texts, strict=True))
    streams = list(zip_longest(*grouped.values()))
    result = BLEU(lowercase=True, force=True).corpus_score([text_of[prompt] for prompt in grouped], streams)
    # Rounding puts a perfect score just over 100.
    return min(result.score, 100.0)
