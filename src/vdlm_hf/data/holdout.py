"""Which rows are held out of training."""

import random
from collections.abc import Hashable, Sequence


def hold_out(keys: Sequence[Hashable], share: float, most: int, seed: int) -> tuple[list[int], list[int]]:
    """Indices kept and held out. Rows with one key, such as the references of a prompt, stay on one side.

    `share` of the keys are held out, rounded down, and no more than `most`.
    """
    distinct = list(dict.fromkeys(keys))
    held = set(random.Random(seed).sample(distinct, min(most, int(share * len(distinct)))))
    return [i for i, key in enumerate(keys) if key not in held], [i for i, key in enumerate(keys) if key in held]
