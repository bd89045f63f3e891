"""The texts one edit away from a text, as a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np

from .vocabulary import Ids, Vocabulary

REORDER, DELETE, INSERT, SUBSTITUTE = range(4)
# A long text has thousands of edits, so a sample of each kind is taken.
MOST_MOVES, MOST_SWAPS, MOST_PLACEMENTS = 350, 80, 500


@dataclass
class Edits:
    """`rows` are as `Vocabulary.matrix` makes them. `tokens` holds the token that each edit brings in, or -1."""

    rows: np.ndarray
    kinds: np.ndarray
    tokens: np.ndarray


def edits_of(text: Ids, tokens: Sequence[int], vocabulary: Vocabulary, limit: int, rng: np.random.Generator) -> Edits:
    """Moves of a block, swaps, deletions, and each of `tokens` put at each place. No text exceeds `limit` tokens."""
    length = len(text)
    source = np.array([*text, vocabulary.end, vocabulary.pad, -1])
    places, kinds = _single_edits(length)
    is_placement = kinds >= INSERT
    allowed = np.flatnonzero(is_placement & ((kinds != INSERT) | (length < limit)))
    chosen = _sample(np.arange(len(allowed) * len(tokens)), MOST_PLACEMENTS, rng)
    placed, brought = allowed[chosen % len(allowed)], np.array(tokens, dtype=np.int64)[chosen // len(allowed)]
    moves = _moved(_sample(_block_bounds(length), MOST_MOVES, rng), length)
    others = np.concatenate(
        [_sample(np.flatnonzero(kinds == kind), MOST_MOVES // 4, rng) for kind in (REORDER, DELETE)]
    )

    rows = source[np.concatenate([moves, places[others], places[placed]])]
    new = np.concatenate([np.full(len(moves) + len(others), -1), brought])
    rows = np.concatenate([np.full((len(rows), 1), vocabulary.start), np.where(rows < 0, new[:, None], rows)], 1)
    return Edits(rows, np.concatenate([np.full(len(moves), REORDER), kinds[others], kinds[placed]]), new)


def _sample(items: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    return items if len(items) <= most else items[rng.choice(len(items), most, replace=False)]


@lru_cache(maxsize=64)
def _block_bounds(length: int) -> np.ndarray:
    return np.array(list(combinations(range(length + 1), 3)), dtype=np.int16).reshape(-1, 3)


def _moved(bounds: np.ndarray, length: int) -> np.ndarray:
    """The order in which the blocks [a, b) and [b, c) have changed places."""
    (a, b, c), places = bounds.T[:, :, None], np.arange(length + 2)
    return places + np.where((places < a) | (places >= c), 0, np.where(places < a + c - b, b - a, b - c))


@lru_cache(maxsize=64)
def _single_edits(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each edit's kind, and its tokens as places in the text followed by the end, padding and a new token."""
    same, (end, pad, new) = list(range(length)), range(length, length + 3)
    edits = [(INSERT, [*same[:a], new, *same[a:]]) for a in range(length + 1)]
    edits += [(SUBSTITUTE, [*same[:a], new, *same[a + 1 :]]) for a in same]
    edits += [(DELETE, same[:a] + same[a + width :]) for width in (1, 2) for a in range(length - width + 1)]
    edits += [
        (REORDER, [*same[:a], b, *same[a + 1 : b], a, *same[b + 1 :]]) for a, b in combinations(same, 2) if b > a + 1
    ]
    places = [[*order, end, *[pad] * (length + 1 - len(order))] for _, order in edits]
    return np.array(places, dtype=np.int16), np.array([kind for kind, _ in edits])
