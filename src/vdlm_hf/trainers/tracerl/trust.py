"""Let the renderer follow a planner that latent rewards have improved."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

CHECKS_PER_RUN, LEAST_INTERVAL = 6, 25
# How far toward full trust each trial goes.
TRIALS = (0.25, 0.5, 1.0)


@dataclass
class TrustSearch(TrainerCallback):
    """Now and then, raises `trust` in place as far as the `reward` of rendered text on held-out prompts gains by it.

    A renderer that learnt to doubt its planner would otherwise go on writing what it did before.
    """

    trust: torch.Tensor
    reward: Callable[[], float]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        interval, present = max(state.max_steps // CHECKS_PER_RUN, LEAST_INTERVAL), float(self.trust)
        is_due = state.global_step % interval == 0 or state.global_step == state.max_steps
        if present < 1 and is_due and state.global_step >= LEAST_INTERVAL:
            self.trust.fill_(max((present + share * (1 - present) for share in (0, *TRIALS)), key=self._reward_at))

    def _reward_at(self, trust: float) -> float:
        self.trust.fill_(trust)
        return self.reward()
