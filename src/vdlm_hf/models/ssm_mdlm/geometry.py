"""Means and blends on the unit sphere.

Nothing here is a matrix product, so autocast leaves it in the precision of its input.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

EPSILON = 1e-6
NEARLY_PARALLEL_SINE = 0.01


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    # arccos has an infinite slope at ±1.
    return (first * second).sum(-1, keepdim=True).clamp(-1 + EPSILON, 1 - EPSILON)


def weighted_sum(points: Tensor, weights: Tensor) -> Tensor:
    """Sum `points` [..., k, d] with `weights` [..., k]."""
    return (weights.unsqueeze(-1) * points).sum(-2)


def karcher_mean(points: Tensor, weights: Tensor, iterations: int) -> Tensor:
    """The weighted Fréchet mean of unit vectors [..., k, d], by Karcher flow from the first of them."""
    mean = points[..., 0, :]
    for _ in range(iterations):
        cosines = _cosine(points, mean.unsqueeze(-2))
        angles = cosines.arccos()
        tangent = weighted_sum(angles / angles.sin() * (points - cosines * mean.unsqueeze(-2)), weights)
        length = tangent.norm(dim=-1, keepdim=True).clamp_min(EPSILON)
        mean = normalize(length.cos() * mean + length.sin() / length * tangent, dim=-1)
    return mean


def slerp(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    """The point `share` [..., 1] of the way along the great circle between unit vectors [..., d]."""
    angle = _cosine(start, end).arccos()
    sine = angle.sin()
    on_arc = (((1 - share) * angle).sin() * start + (share * angle).sin() * end) / sine
    return torch.where(sine < NEARLY_PARALLEL_SINE, normalize(torch.lerp(start, end, share), dim=-1), on_arc)
