"""Chained two-digit sums: each step needs the exact digits of the one before."""

import random

from .drawing import Row, Splits, distinct_splits

ADDITIONS = (2, 3, 4)


def chained_sum(rng: random.Random, additions: int, bounds: tuple[int, int] = (10, 99)) -> Row:
    total = rng.randint(*bounds)
    sentences, steps = [f"Start with {total}."], []
    for _ in range(additions):
        addend = rng.randint(*bounds)
        sentences.append(f"Add {addend}.")
        steps.append(f"{total} + {addend} = {total + addend}")
        total += addend
    return {
        "prompt": " ".join([*sentences, "What is the total?"]),
        "completion": "\n".join([*steps, f"The answer is {total}."]),
    }


def sums(train_size: int = 20_000, test_size: int = 1_000, seed: int = 0) -> Splits:
    """Two, three and four additions in turn."""
    rng = random.Random(seed)
    return distinct_splits(lambda place: chained_sum(rng, ADDITIONS[place % len(ADDITIONS)]), train_size, test_size)
