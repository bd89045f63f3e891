"""Find, before training, what a model's encoder cannot tell apart in the data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from ..data.examples import Example, distinct_spans
from ..models.encoder import SpanEncoder
from ..models.encoder.tokenization import excerpt

# Real data has a few rows that differ by a slip of case or spacing. More than this share is a pattern.
TOLERATED_SHARE = 0.02
OTHER_ENCODER = "choose an --encoder that reads them apart"
IN_CONTEXT = f"Let the renderer read the text itself, with --renderer_context true, or {OTHER_ENCODER}."


def _read_alike(texts: Iterable[str], encoder: SpanEncoder) -> list[list[str]]:
    """The groups of different texts that the encoder reads as the same tokens, each in the order given."""
    groups, distinct = defaultdict(list), list(dict.fromkeys(texts))
    for text, ids in zip(distinct, encoder.windows.ids(distinct), strict=True):
        groups[tuple(ids)].append(text)
    return [group for group in groups.values() if len(group) > 1]


def count_indistinguishable(spans: Sequence[str], encoder: SpanEncoder) -> int:
    """How many spans the encoder reads exactly as it reads another. No latent can tell those apart."""
    return sum(len(group) - 1 for group in _read_alike(spans, encoder))


def _require_few(lost: int, examples: Sequence[Example], alike: Sequence[str], cause: str, remedy: str) -> None:
    if lost > TOLERATED_SHARE * len(examples):
        raise ValueError(
            f"The encoder reads {excerpt(alike[0])} and {excerpt(alike[1])} alike, {cause}. The model would get at "
            f"least {lost} of {len(examples)} rows wrong for that reason. {remedy}"
        )


def _require_prompts_apart(
    examples: Sequence[Example], encoder: SpanEncoder, outcome: Callable[[Example], Hashable], cause: str, remedy: str
) -> None:
    outcomes: dict[str, Counter[Hashable]] = defaultdict(Counter)
    for example in examples:
        outcomes[example.prompt or ""][outcome(example)] += 1

    def lost(group: list[str]) -> int:
        """How many more rows the best outcome for each prompt would get right than the best one for them all."""
        together = sum((outcomes[prompt] for prompt in group), Counter[Hashable]())
        return sum(max(outcomes[prompt].values()) for prompt in group) - max(together.values())

    if groups := _read_alike(outcomes, encoder):
        _require_few(sum(map(lost, groups)), examples, max(groups, key=lost), cause, remedy)


def require_visible_lengths(examples: Sequence[Example], encoder: SpanEncoder) -> None:
    """Whatever the renderer reads, the planner alone decides the number of spans and the whitespace between them."""
    cause = "but their completions differ in their lines or sentences"
    remedy = f"Word the difference in the prompts, or {OTHER_ENCODER}."
    _require_prompts_apart(examples, encoder, lambda example: example.target.separators, cause, remedy)


def require_visible_text(examples: Sequence[Example], encoder: SpanEncoder) -> None:
    """For a renderer of latents alone, which knows of a prompt or a span only what the encoder read."""
    _require_prompts_apart(examples, encoder, lambda e: str(e.target), "but their completions differ", IN_CONTEXT)
    counts = Counter(span for example in examples for span in example.target.spans)
    # Of texts that are read alike, the commonest can still be learnt.
    spans = _read_alike((span for span, _ in counts.most_common()), encoder)
    characters = Counter(
        character for span in distinct_spans(examples) for character in span if not character.isspace()
    )
    ordered = [character for character, _ in characters.most_common()]
    unread = (encoder.windows.ids([""])[0], encoder.windows.ids([encoder.tokenizer.unk_token or ""])[0])
    unknown = [
        character for character, ids in zip(ordered, encoder.windows.ids(ordered), strict=True) if ids in unread
    ]
    lost_spans, lost_characters = {span for group in spans for span in group[1:]}, set(unknown[1:])
    lost = sum(
        any(span in lost_spans or not lost_characters.isdisjoint(span) for span in example.target.spans)
        for example in examples
    )
    alike = max(spans, key=lambda group: counts[group[1]], default=unknown)
    _require_few(lost, examples, alike, "so they have one latent", IN_CONTEXT)
