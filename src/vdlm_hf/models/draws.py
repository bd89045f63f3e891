"""Random numbers that depend on a row's key alone, not on its batch, process or device."""

import copy
import math

import numpy as np
import torch
from numpy.typing import ArrayLike

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 output function (Steele, Lea and Flood, 2014)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class RowDraws:
    """One stream a row. Each call moves every stream on."""

    def __init__(self, seed: int, keys: ArrayLike) -> None:
        self.states = _mix(_mix(np.asarray(keys, dtype=np.uint64) + GOLDEN_GAMMA) + np.uint64(seed % 2**64))

    def repeated(self, count: int) -> "RowDraws":
        """`count` consecutive copies of each stream."""
        copies = copy.copy(self)
        copies.states = self.states.repeat(count)
        return copies

    def uniform(self, *shape: int, among: list[int] | slice = slice(None)) -> torch.Tensor:
        """[rows, *shape], strictly between 0 and 1. With `among`, only those rows draw, and the others wait."""
        states = self.states[among, None] + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * GOLDEN_GAMMA
        self.states[among] = states[:, -1]
        bits = (_mix(states) >> np.uint64(41)).astype(np.float32)
        return torch.from_numpy((bits + 0.5) / 2**23).view((len(states), *shape))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.special.ndtri(self.uniform(*shape))
