"""What `generate` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from ..inversion.outputs import Hypothesis
from ..vec2text.tokenization import decode_texts, encode_texts
from .joining import join_spans
from .rendering import Place, Rendering
from .sampling import Step


class Commitment(NamedTuple):
    """One slot being filled. `hypotheses` are the renderer's attempts, if this latent was rendered."""

    revision: int
    step: int
    slot: int
    confidence: float
    text: str | None
    hypotheses: list[Hypothesis]


@dataclass
class VDLMGenerationOutput(ModelOutput):
    """With `num_return_sequences`, each sample counts as a prompt.

    Args:
        texts: One text per prompt. `None`, like `steps`, if `render` is off.
        steps: One list of span strings per prompt.
        latents: [prompts, slots, size], zero past each plan's end.
        span_mask: [prompts, slots], true where a slot holds a span.
        confidences: [prompts, slots]: the renderer's probability of each span if it reads its context, else the
            planner's exp(-expected error). 1 for a fixed span, 0 for a pad.
        trace: One list of commitments per prompt, if asked for.
        scores: [prompts] in 0..1, on the CPU and in float64, since a long text's is tiny. Higher is likelier right.
    """

    texts: list[str] | None = None
    steps: list[list[str]] | None = None
    latents: Any = None
    span_mask: Any = None
    confidences: Any = None
    trace: list[list[Commitment]] | None = None
    scores: Any = None


def joined(steps: list[list[str]], choices: torch.Tensor, separators: list[str], whole: bool = True) -> list[str]:
    """Each plan's spans, with the whitespace that the planner chose. Only a `whole` text gets the trailing one."""
    texts = []
    for spans, pairs in zip(steps, choices.tolist(), strict=True):
        ending = separators[pairs[len(spans) - 1][1]] if whole else ""
        texts.append(join_spans(spans, [*(separators[before] for before, _ in pairs[: len(spans)]), ending]))
    return texts


def within_tokens(spans: Sequence[str], limit: int, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The spans up to their first `limit` tokens."""
    kept = []
    for span, (*ids, _) in zip(spans, encode_texts(tokenizer, spans), strict=True):
        if limit > 0:
            # A cut inside a character leaves its first bytes, which decode as U+FFFD.
            kept.append(span if len(ids) <= limit else decode_texts(tokenizer, [ids[:limit]])[0].rstrip("\ufffd"))
        limit -= len(ids)
    return kept


def trace_of(passes: list[list[Step]], renderings: dict[Place, list[Rendering]]) -> list[list[Commitment]]:
    trace: list[list[Commitment]] = [[] for _ in passes[0][0].revealed]
    # Walking backwards pairs each slot's last commitment with its last rendering, the only one without anchoring.
    for revision, steps in reversed(list(enumerate(passes))):
        for number, step in reversed(list(enumerate(steps))):
            confidences = (-step.after.errors).exp().tolist()
            for row, slot in reversed(step.revealed.nonzero().tolist()):
                text, hypotheses = renderings[row, slot].pop() if renderings.get((row, slot)) else (None, [])
                trace[row].insert(0, Commitment(revision, number, slot, confidences[row][slot], text, hypotheses))
    return trace
