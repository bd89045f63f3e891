"""End a stage when held-out rows stop improving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

LOSS, ERROR = "development_loss", "development_error"
# The rate falls to zero over this share of the steps before it, which is where much of the gain comes from.
DECAY_SHARE, LEAST_DECAY_INTERVALS = 0.4, 2
# The latest part of the run, which must beat all before it.
RECENT_SHARE, LEAST_RECENT_CHECKS = 0.35, 3
# Near zero, a loss or an error can fall by a steady share for ever.
LEAST_DROP = 0.01


class Check(NamedTuple):
    """The error is the share of held-out spans that are wrong. It can still fall while the loss rises."""

    loss: float
    error: float


def has_converged(checks: Sequence[Check], least_gain: float) -> bool:
    recent = max(LEAST_RECENT_CHECKS, round(RECENT_SHARE * len(checks)))
    return len(checks) > recent and all(
        min(values[:-recent]) - min(values[-recent:]) < max(least_gain * min(values[:-recent]), LEAST_DROP)
        for values in zip(*checks, strict=True)
    )


@dataclass
class StopAtPlateau(TrainerCallback):
    """Holds the rate until `measure` stops improving, then lowers it to zero and ends the run.

    Its decisions follow from the log alone, so a resumed run makes the same ones.

    Args:
        interval: Steps between two measurements.
        least_steps: No plateau counts before this, since many tasks begin with one.
        most_steps: The run ends by this step.
        solved: An error this low needs no further gain.
        least_gain: The share by which the loss or the error must fall for the run to go on.
    """

    measure: Callable[[], Check]
    interval: int
    least_steps: int
    most_steps: int
    warmup_steps: int
    solved: float
    least_gain: float

    def __post_init__(self) -> None:
        self.decay_start, self.end = round(self.most_steps / (1 + DECAY_SHARE)), self.most_steps

    def rate(self, step: int) -> float:
        decay = (self.end - step) / max(self.end - self.decay_start, 1)
        return max(0.0, min((step + 1) / (self.warmup_steps + 1), 1.0, decay))

    def _decide(self, state: TrainerState) -> None:
        if logs := [log for log in state.log_history if LOSS in log]:
            checks, step = [Check(log[LOSS], log[ERROR]) for log in logs], logs[-1]["step"]
            is_flat = step >= self.least_steps and has_converged(checks, self.least_gain)
            if is_flat or checks[-1].error <= self.solved:
                decay = max(LEAST_DECAY_INTERVALS * self.interval, round(DECAY_SHARE * step))
                self.decay_start, self.end = step, min(step + decay, self.most_steps)
        state.max_steps = self.end

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.__post_init__()
        self._decide(state)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step = state.global_step
        if step < self.decay_start and step % self.interval == 0:
            state.log_history.append(dict(zip((LOSS, ERROR), self.measure(), strict=True), step=step))
            self._decide(state)
        if step >= self.end:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"
