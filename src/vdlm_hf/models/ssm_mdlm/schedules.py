"""How many of one row's masks each pass reveals. None of it depends on what the model predicts."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

FINAL_TIME = 1e-5
# These keep the work in proportion to the masks, however many steps are asked for.
MOST_IDLE_PASSES, MOST_REMASKING_STEPS_PER_MASK, MOST_STEPS = 8, 8, 2**40


class Pass(NamedTuple):
    time: float
    reveals: int
    remasks: int = 0


def even_schedule(masks: int, num_steps: int) -> list[Pass]:
    """At least one reveal a pass, spread as evenly as they go. The time is the share that is still masked."""
    steps = min(num_steps, masks)
    revealed = [-(-step * masks // steps) for step in range(steps + 1)] if masks else []
    return [Pass((masks - before) / masks, after - before) for before, after in pairwise(revealed)]


def draw_reveal_steps(count: int, num_steps: int, generator: torch.Generator) -> Tensor:
    """The step at which each of `count` masks is revealed; `num_steps` stands for the closing pass.

    Ancestral sampling reveals a mask between times t and s with probability (t - s) / t, whatever the model says.
    So a mask outlasts time t with probability t, and one uniform draw settles all its coin flips.
    """
    uniform = torch.rand(count, dtype=torch.float64, generator=generator)
    return ((1 - uniform) / (1 - FINAL_TIME) * num_steps).long().clamp(max=num_steps)


def ancestral_schedule(
    reveal_steps: Sequence[int], num_steps: int, gets_feedback: Callable[[float], bool]
) -> list[Pass]:
    """The steps that reveal something, and the idle ones whose feedback leads up to such a step."""

    def time(step: int) -> float:
        return FINAL_TIME if step == num_steps else 1 - step * (1 - FINAL_TIME) / num_steps

    reveals = Counter(reveal_steps)
    needed = set(reveals)
    for step in reveals:
        for later in range(step, max(step - MOST_IDLE_PASSES, 0), -1):
            if not gets_feedback(time(later)):
                break
            needed.add(later - 1)
    return [Pass(time(step), reveals[step]) for step in sorted(needed)]


def remasking_schedule(masks: int, num_steps: int, eta: float, generator: torch.Generator) -> list[Pass]:
    """ReMDM (Wang et al., 2025): the share of masks falls as it does without remasking."""
    steps, masked, passes = min(num_steps, MOST_REMASKING_STEPS_PER_MASK * masks), masks, []
    for step in range(steps):
        time, next_time = 1 - step / steps, 1 - (step + 1) / steps
        sigma = min(eta, next_time / (1 - time)) if step else 0.0
        coins = torch.rand(masks, generator=generator)
        reveals = int((coins[:masked] < (time - next_time + sigma * (1 - time)) / time).sum())
        remasks = int((coins[masked:] < sigma).sum())
        masked += remasks - reveals
        if reveals or remasks:
            passes.append(Pass(time, reveals, remasks))
    return passes
