"""The inverse of splitting."""

from collections.abc import Sequence


def join_spans(spans: Sequence[str], separators: Sequence[str]) -> str:
    """`separators` has the whitespace before each span, then the whitespace after the last."""
    return "".join(separator + span for separator, span in zip(separators, [*spans, ""], strict=True))
