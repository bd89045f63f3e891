"""Texts as windows of the encoder's token ids."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from .configuration import SpanEncoderConfig

# No vocabulary has longer tokens, so a text this many times its limit is refused before it is tokenized.
MAX_CHARACTERS_PER_TOKEN = 100


def excerpt(text: str) -> str:
    """The start of a text, quoted for an error message."""
    return repr(textwrap.shorten(text[:200], 60, placeholder="...") if len(text) > 60 else text)


def require_texts(texts: Sequence[str]) -> None:
    """A lone string is a sequence too, and would be encoded letter by letter."""
    if isinstance(texts, str):
        raise ValueError(f"The encoder takes a list of texts. Pass [{excerpt(texts)}].")
    if others := [type(text).__name__ for text in texts if not isinstance(text, str)]:
        raise ValueError(f"The encoder takes a list of texts, but one item is of type {others[0]}.")


class WindowTokenizer:
    """Keeps a text's own ids apart from the special tokens that frame each window."""

    def __init__(self, tokenizer: Any, config: SpanEncoderConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        bare, framed = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
        start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
        self.opening, self.closing = framed[:start], framed[start + len(bare) :]
        self.capacity = config.window - len(self.opening) - len(self.closing)
        self.pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        require_texts(texts)
        if not len(texts):
            return []
        texts = [self.config.prefix + text for text in texts]
        return self.tokenizer(
            [text.lower() for text in texts] if self.config.lowercase else texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        ).input_ids

    def ids_within(self, texts: Sequence[str], limit: int, remedy: str) -> list[list[int]]:
        """`ids`, or an error if a text has more than `limit` of them."""
        require_texts(texts)
        too_long = next((text for text in texts if len(text) > limit * MAX_CHARACTERS_PER_TOKEN), None)
        if too_long is None:
            rows = self.ids(texts)
            too_long = next((text for text, row in zip(texts, rows, strict=True) if len(row) > limit), None)
        if too_long is not None:
            raise ValueError(f"The text {excerpt(too_long)} is longer than the limit of {limit} tokens. {remedy}")
        return rows

    def frame(self, ids: Sequence[int]) -> list[int]:
        # A backbone cannot read nothing, which is what an empty text is without special tokens.
        return [*self.opening, *ids, *self.closing] or [self.pad_id]

    def unframe(self, ids: list[int]) -> list[int]:
        if ids[: len(self.opening)] == self.opening:
            ids = ids[len(self.opening) :]
        if self.closing and ids[-len(self.closing) :] == self.closing:
            ids = ids[: -len(self.closing)]
        return ids

    def windows(self, ids: Sequence[int]) -> list[list[int]]:
        """The fewest framed windows that hold every id, of even size so that none is left with little context."""
        count = max(1, math.ceil(len(ids) / self.capacity))
        return [self.frame(ids[len(ids) * i // count : len(ids) * (i + 1) // count]) for i in range(count)]
