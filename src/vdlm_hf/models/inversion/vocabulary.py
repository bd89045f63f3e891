"""What a tokenizer alone says about text: which tokens are common, and which can follow which."""

import re
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

Ids = tuple[int, ...]

# Vocabularies list longer tokens by frequency, but often put all single characters first. These are their ranks.
FREQUENT_CHARACTERS, FREQUENT_RANK, ASCII_RANK, RARE_RANK = ".,'-?asi", 25, 200, 20_000
COMMON_TOKENS = 320
# In nats. A token's own cost follows Zipf's law, and tokens up to this rank are free.
FREE_RANK, REPEAT_COST, STUTTER_COST, STRAY_SUFFIX_COST = 30, 0.4, 3.0, 6.0
PLACEHOLDER = re.compile(r"\[unused\d+\]")
# Such as [UNK] and <0x0A>, which come first in a vocabulary and are rare in text.
MARKER = re.compile(r"\[\w+\]|<\w+>")


class Vocabulary:
    """Arrays by token id. Three more ids, `start`, `end` and `pad`, frame the rows of a matrix of texts.

    Attributes:
        usable: The ids that a text can hold, the most frequent first.
        common: The first of those.
        ranks: Each token's place by frequency, which is infinite for the unusable.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.size = size = min(size, len(tokenizer))
        self.start, self.end, self.pad = size, size + 1, size + 2
        word, after_symbol = (tokenizer(text, add_special_tokens=False).input_ids[-1] for text in ("a", ",a"))
        tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(range(size))]
        opening = len(tokenizer.convert_tokens_to_string([tokens[word]]))
        pieces = [tokenizer.convert_tokens_to_string([tokens[word], token])[opening:] for token in tokens]
        special = {*tokenizer.all_special_ids, *tokenizer("").input_ids} - {tokenizer.unk_token_id}
        is_usable = np.array([bool(t) and i not in special and not PLACEHOLDER.match(t) for i, t in enumerate(tokens)])

        is_long = np.array([len(piece.strip()) > 1 for piece in pieces]) & is_usable
        ranks = np.where(is_long, np.cumsum(is_long) + 10, [_character_rank(piece.strip()) for piece in pieces])
        ranks[[bool(MARKER.fullmatch(token)) for token in tokens]] = RARE_RANK
        self.ranks = np.where(is_usable, ranks, np.inf).astype(np.float32)
        self.usable = np.argsort(self.ranks, kind="stable")[: is_usable.sum()]
        self.common = self.usable[:COMMON_TOKENS]

        self._costs = np.pad(np.log(ranks / FREE_RANK).clip(min=0), (0, 3)).astype(np.float32)
        self._is_suffix = np.pad([piece[:1].isalnum() for piece in pieces], (0, 3))
        # WordPiece has no suffix after a symbol or at the start. Byte-level BPE has both.
        self._bars_suffix = np.pad([not piece[-1:].isalnum() for piece in pieces], (0, 3))
        self._bars_suffix &= not self._is_suffix[after_symbol]
        self._bars_suffix[self.start] = not self._is_suffix[word]

    def matrix(self, texts: Sequence[Ids]) -> np.ndarray:
        """[texts, longest + 2] ids: `start`, the text, `end`, and padding."""
        rows = np.full((len(texts), max(map(len, texts)) + 2), self.pad)
        for row, text in zip(rows, texts, strict=True):
            row[: len(text) + 2] = (self.start, *text, self.end)
        return rows

    def text(self, row: np.ndarray) -> Ids:
        """The inverse of `matrix`, for one row."""
        return tuple(row[row < self.size].tolist())

    def repeats(self, rows: np.ndarray) -> np.ndarray:
        """How many other places of its row hold each token."""
        return ((rows[:, :, None] == rows[:, None, :]).sum(2, dtype=np.int8) - 1) * (rows < self.size)

    def surprise(self, rows: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Minus the log of a crude prior over texts. It keeps rare tokens from being used to fit noise."""
        costs, before, after = self._costs[rows], rows[:, :-1], rows[:, 1:]
        stutters = ((before == after) & (after < self.size)).sum(1)
        strays = (self._bars_suffix[before] & self._is_suffix[after]).sum(1)
        tokens = (costs + repeats * (costs / 2 + REPEAT_COST)).sum(1)
        return tokens + STUTTER_COST * stutters + STRAY_SUFFIX_COST * strays

    def random_texts(self, count: int, length: int, rng: np.random.Generator) -> list[Ids]:
        """Independent tokens, drawn by Zipf's law."""
        weights = 1 / (np.arange(len(self.usable)) + 10.0)
        return list(map(tuple, rng.choice(self.usable, (count, length), p=weights / weights.sum()).tolist()))


def _character_rank(character: str) -> int:
    if character and character in FREQUENT_CHARACTERS:
        return FREQUENT_RANK
    return ASCII_RANK if character.isascii() else RARE_RANK
