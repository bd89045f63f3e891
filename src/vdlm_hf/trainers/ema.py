"""An exponential moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState


class WeightAverage(TrainerCallback):
    """Averages the tracked parameters after every optimiser step, with a decay that warms up to `decay`."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.track({})

    def track(self, parameters: dict[str, torch.nn.Parameter]) -> None:
        """Start again from these parameters' present values."""
        self.parameters = parameters
        self.averages = [parameter.detach().to(torch.float32, copy=True) for parameter in parameters.values()]

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self.parameters:
            decay = min(self.decay, (1 + state.global_step) / (10 + state.global_step))
            current = [parameter.detach().float() for parameter in self.parameters.values()]
            torch._foreach_lerp_(self.averages, current, 1 - decay)

    @torch.no_grad()
    def assign(self, values: list[torch.Tensor]) -> None:
        for parameter, value in zip(self.parameters.values(), values, strict=True):
            parameter.copy_(value)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for a while."""
        raw = [parameter.detach().clone() for parameter in self.parameters.values()]
        self.assign(self.averages)
        try:
            yield
        finally:
            self.assign(raw)
