"""Train some parts of a model, and spend nothing on the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn


@contextmanager
def only_trainable(model: nn.Module, parts: list[nn.Module]) -> Iterator[None]:
    """Freeze everything outside `parts` for a while. What the user froze stays frozen."""
    inside = {parameter for part in parts for parameter in part.parameters()}
    outside = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in inside]
    for parameter in outside:
        parameter.requires_grad_(False)
    # The stock loop calls both at every step. Walking every module takes a twentieth of a small model's step.
    shortcuts = {"train": partial(_change_mode, model.train()), "zero_grad": partial(_zero_grad, parts)}
    vars(model).update(shortcuts)
    try:
        yield
    finally:
        for name in shortcuts:
            delattr(model, name)
        for parameter in outside:
            parameter.requires_grad_(True)


def _change_mode(model: nn.Module, mode: bool = True) -> nn.Module:
    return model if mode and model.training else type(model).train(model, mode)


def _zero_grad(parts: list[nn.Module], set_to_none: bool = True) -> None:
    for part in parts:
        part.zero_grad(set_to_none)
