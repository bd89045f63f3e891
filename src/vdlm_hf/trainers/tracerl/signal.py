"""Explore more widely until a prompt's plans earn different rewards, and stop if they never do."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .objectives import group_advantages

# Exploration widens while more than this share of unsolved groups have equal rewards, and narrows while fewer have.
TARGET_SHARE, GAIN = 0.35, 0.2
# Steps in a row with no signal, and no wider exploration to try, after which a run stops.
PATIENCE = 25
NO_SIGNAL = (
    "the rewards have told no plan of a prompt from another. Either every plan is right already, or none is. Check "
    "the reward function on a right and a wrong text, and start from a model that is right at least now and then."
)

logger = logging.getLogger(__name__)


def has_equal_rewards(rewards: torch.Tensor, group_size: int) -> torch.Tensor:
    """[groups]: whether a group's rewards are all the same, or missing, so that it has nothing to teach."""
    return (group_advantages(rewards, group_size, "group").view(-1, group_size) == 0).all(1)


@dataclass
class SearchState:
    """`factor` multiplies the noise or the temperature. `lowest` and `highest` are of all rewards so far."""

    factor: float = 1.0
    silent_steps: int = 0
    lowest: float = math.inf
    highest: float = -math.inf


class SignalSearch(TrainerCallback):
    """
    Args:
        widest: The largest factor. 1 if the user fixed the exploration.
        gather: From a tensor of this process to those of all, concatenated.
    """

    def __init__(self, widest: float, gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.widest, self.gather, self.state = widest, gather, SearchState()
        self.groups: list[torch.Tensor] = []
        self.stop_reason: str | None = None

    def observe(self, is_silent: torch.Tensor, rewards: torch.Tensor) -> None:
        """Take, for each group of a rollout, whether it had nothing to teach, and its [groups, plans] rewards."""
        self.groups.append(torch.cat([is_silent[:, None], rewards.detach()], 1))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not self.groups:
            return
        groups, self.groups, search = self.gather(torch.cat(self.groups)).cpu(), [], self.state
        is_silent, rewards = groups[:, 0].bool(), groups[:, 1:]
        seen = rewards[rewards.isfinite()].tolist()
        search.lowest, search.highest = min([search.lowest, *seen]), max([search.highest, *seen])
        # Wider noise could only spoil a group whose plans all earn the best reward.
        unsolved = ~(is_silent & (rewards == search.highest).any(1) & (search.lowest < search.highest))
        is_exhausted = search.factor == self.widest or not unsolved.any()
        search.silent_steps = search.silent_steps + 1 if is_silent.all() and is_exhausted else 0
        if unsolved.any():
            excess = float(is_silent[unsolved].float().mean()) - TARGET_SHARE
            search.factor = min(max(search.factor * math.exp(GAIN * excess), 1.0), self.widest)
        if search.silent_steps >= PATIENCE:
            self.stop_reason = (
                f"Stopped at step {state.global_step}, with nothing to learn: for {PATIENCE} steps, "
                + (NO_SIGNAL if unsolved.any() else f"every plan has earned the best reward, {search.highest:g}.")
            )
            logger.warning(self.stop_reason)
            control.should_training_stop = control.should_log = True
