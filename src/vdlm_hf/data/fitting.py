"""Fit examples to a model: each span to the encoder's window, and each target to the planner's slots."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..models.encoder import SpanEncoder
from .examples import Example, distinct_spans
from .splitting import SplitText, cut_to_fit, merge_to_fit


def fit_to_window(examples: Sequence[Example], encoder: SpanEncoder) -> list[Example]:
    """Cut the spans that have more tokens than the encoder reads at once. A Korean syllable can be three."""
    capacity, spans = encoder.windows.capacity, distinct_spans(examples)
    too_long = {span for span, size in zip(spans, _sizes(spans, encoder), strict=True) if size > capacity}

    def cut(target: SplitText) -> SplitText:
        return cut_to_fit(target, lambda span: _sizes([span], encoder)[0] <= capacity)

    return [e if too_long.isdisjoint(e.target.spans) else replace(e, target=cut(e.target)) for e in examples]


def slots_to_hold(examples: Iterable[Example], encoder: SpanEncoder, least: int, most: int) -> int:
    """The fewest slots, from `least` to `most`, in which no completion's merged spans outgrow the window."""
    for example in examples:
        while example.prompt is not None and least < most and _merged(example.target, least, encoder) is None:
            least += 1
    return least


def fit_to_slots(
    examples: Iterable[Example], slots: int, seed: int, encoder: SpanEncoder | None = None
) -> Iterator[Example]:
    """Examples whose targets fit a plan, and whose spans fit the `encoder`, with no text lost.

    A completion's surplus spans are merged. Plain text is cut into passages; each is a target once with no prompt,
    and once after a random leading part of it, which is the prompt.
    """
    rng = random.Random(seed)
    for example in examples if encoder is None else fit_to_window(list(examples), encoder):
        if example.prompt is not None:
            yield replace(example, target=_completion_in(slots, example, encoder))
            continue
        for start in range(0, len(example.target.spans), slots):
            passage = example.target.part(start, start + slots)
            yield Example("", passage)
            if len(passage.spans) > 1:
                cut = rng.randrange(1, len(passage.spans))
                yield Example(str(passage.part(0, cut)), passage.part(cut, slots))


def _completion_in(slots: int, example: Example, encoder: SpanEncoder | None) -> SplitText:
    if encoder is None:
        return merge_to_fit(example.target, slots)
    if (merged := _merged(example.target, slots, encoder)) is None:
        raise ValueError(
            f"The completion that starts {example.target.spans[0][:40]!r} does not fit {slots} slots of "
            f"{encoder.windows.capacity} tokens, which is all the encoder reads at once. Raise `num_slots`, choose an "
            "encoder with a longer window, or shorten that row."
        )
    return merged


def _merged(target: SplitText, slots: int, encoder: SpanEncoder) -> SplitText | None:
    """`None` if a merged span would outgrow the window."""
    if len(target.spans) <= slots:
        return target
    # Even lengths suit the renderer. Only where scripts are mixed do tokens need evening out instead.
    for sizes in (None, _sizes(target.spans, encoder)):
        merged = merge_to_fit(target, slots, sizes)
        if max(_sizes(merged.spans, encoder)) <= encoder.windows.capacity:
            return merged
    return None


def _sizes(spans: Sequence[str], encoder: SpanEncoder) -> list[int]:
    return [len(ids) for ids in encoder.windows.ids(spans)]
