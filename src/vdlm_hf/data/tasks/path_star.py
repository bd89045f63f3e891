"""Path-star graphs (Bachmann and Nagarajan, 2024): the first move can only be found by looking ahead."""

import random
from itertools import pairwise

from .drawing import Row, Splits, distinct_splits

LABELS = range(1, 100)


def star(rng: random.Random, arms: int, length: int) -> Row:
    hub, *nodes = rng.sample(LABELS, 1 + arms * (length - 1))
    paths = [[hub, *nodes[arm::arms]] for arm in range(arms)]
    edges = [f"{source} {target}" for path in paths for source, target in pairwise(path)]
    rng.shuffle(edges)
    return {
        "prompt": f"{', '.join(edges)}. From {hub} to {paths[0][-1]}.",
        "completion": "\n".join(map(str, paths[0])),
    }


def path_star(
    train_size: int = 20_000, test_size: int = 1_000, seed: int = 0, *, arms: int = 4, length: int = 6
) -> Splits:
    """An arm's `length` counts the hub."""
    rng = random.Random(seed)
    return distinct_splits(lambda _: star(rng, arms, length), train_size, test_size)
