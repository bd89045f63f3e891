"""The order in which a trainer visits its examples."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils.data import Dataset, Sampler

BATCHES_PER_SORTED_GROUP = 16


class Collates(Protocol):
    def collate(self, keys: list[Any], /) -> dict[str, Any]: ...


class Visit(NamedTuple):
    """An item of a trainer's data set. Its example is encoded already, and `source` finds it by `key`."""

    source: Collates
    key: object


def collate_visits(visits: Sequence[Visit]) -> dict[str, Any]:
    """The default `data_collator` of the planner, renderer and RL trainers."""
    return visits[0].source.collate([visit.key for visit in visits])


class Visits(Dataset[Visit]):
    """A data set of numbered visits: visit `v` is to example `v % count`, and keys that visit's random draws.

    So an example's masks and noise are new at each visit, and the same however batches are split or resumed.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, visit: int) -> Visit:
        return Visit(self, visit)

    def __iter__(self) -> Iterator[Visit]:
        # Any number is a visit, so indexing alone would never end.
        return map(self.__getitem__, range(len(self)))

    def collate(self, visits: list[int]) -> dict[str, Any]:
        raise NotImplementedError


class VisitSampler(Sampler[int]):
    """Shuffled batches of similar length. An epoch's last batch is filled up, so all examples weigh the same."""

    def __init__(self, lengths: Sequence[int], global_batch_size: int, seed: int) -> None:
        self.lengths, self.batch_size, self.seed, self.epoch = np.asarray(lengths), global_batch_size, seed, 0
        # How many times in a row each batch is given.
        self.repeats = 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.lengths) / self.batch_size) * self.batch_size * self.repeats

    def __iter__(self) -> Iterator[int]:
        rng, count, size = np.random.default_rng([self.seed, self.epoch]), len(self.lengths), len(self) // self.repeats
        order, places = np.resize(rng.permutation(count), size), np.arange(size)
        order = order[np.lexsort((self.lengths[order], places // (self.batch_size * BATCHES_PER_SORTED_GROUP)))]
        visits = order + count * (1 + self.epoch * size + places)
        return iter(rng.permutation(visits.reshape(-1, self.batch_size)).repeat(self.repeats, 0).ravel().tolist())
