"""From right-padded token states [rows, length, width] to one vector a row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _weighted_mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


POOLINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(~mask[..., None], -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted_mean(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask.cumsum(1) * mask),
    "lasttoken": lambda states, mask: states[torch.arange(len(states)), mask.sum(1) - 1],
}
ACTIVATIONS = {layer.__name__: layer for layer in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}


def pool(states: torch.Tensor, mask: torch.Tensor, pooling: str) -> torch.Tensor:
    return torch.cat([POOLINGS[name](states.float(), mask) for name in pooling.split("+")], -1)


class Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Dense(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool, activation: str) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation = ACTIVATIONS[activation]()

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return self.activation(self.linear(vectors.to(self.linear.weight.dtype))).float()


def build_head(steps: list[Any] | None) -> nn.Sequential:
    return nn.Sequential(*(Normalize() if step == "normalize" else Dense(**step) for step in steps or ()))


def head_size(steps: list[Any], size: int) -> int:
    """The width after the steps, of pooled vectors of width `size`."""
    for step in (step for step in steps if step != "normalize"):
        if step["in_features"] != size:
            raise ValueError(
                f"The encoder's dense layer takes {step['in_features']} values, but this pooling gives it {size}. "
                "Leave `pooling` out."
            )
        size = step["out_features"]
    return size
