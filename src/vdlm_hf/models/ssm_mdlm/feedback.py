"""Soft-masking: a masked position's embedding is moved toward the previous pass's prediction for it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus
from transformers import initialization

from .geometry import EPSILON, karcher_mean, slerp, weighted_sum

INITIAL_STEEPNESS = 6.66
INITIAL_CENTRE = 4.0
UNSET = -1.0


class Prediction(NamedTuple):
    """All that feedback needs of the distributions at n masked positions."""

    positions: Tensor  # [n], indices into the flattened batch
    token_ids: Tensor  # [n, k], most likely first
    log_probs: Tensor  # [n, k]
    entropy: Tensor  # [n], over the whole vocabulary

    def select(self, index: Tensor | slice) -> "Prediction":
        return Prediction(*(part[index] for part in self))

    @classmethod
    def join(cls, parts: Iterable["Prediction"]) -> "Prediction":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def summarise(positions: Tensor, log_probs: Tensor, top_k: int) -> Prediction:
    top_log_probs, token_ids = log_probs.topk(top_k)
    return Prediction(positions, token_ids, top_log_probs, -log_probs.exp().mul_(log_probs).sum(-1))


def soft_mask(kind: str, mask: Tensor, candidates: Tensor, weights: Tensor, share: Tensor, iterations: int) -> Tensor:
    """Move mask embeddings [n, d] by `share` [n] toward the mean of `candidates` [n, k, d] under `weights` [n, k]."""
    mask, candidates, share = mask.float(), candidates.float(), share.unsqueeze(-1)
    if kind == "lerp":
        return torch.lerp(mask, weighted_sum(candidates, weights), share)
    if kind == "lerp_renorm":
        direction = normalize(torch.lerp(mask, weighted_sum(candidates, weights), share), dim=-1)
    else:
        if kind == "slerp":
            mean = karcher_mean(normalize(candidates, dim=-1), weights, iterations)
        else:
            mean = normalize(weighted_sum(candidates, weights), dim=-1)
        direction = slerp(normalize(mask, dim=-1), mean, share)
    return mask.norm(dim=-1, keepdim=True) * direction


class LambdaHead(nn.Module):
    """Learns λ as a falling sigmoid of the prediction's entropy."""

    initial_nll: Tensor
    current_nll_ema: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.raw_scale = nn.Parameter(torch.empty((), dtype=torch.float32))
        self.raw_centre_neg = nn.Parameter(torch.empty((), dtype=torch.float32))
        self.raw_steep = nn.Parameter(torch.empty((), dtype=torch.float32))
        # Once both are set, their ratio scales the sigmoid's centre, which then follows the falling loss.
        self.register_buffer("initial_nll", torch.empty((), dtype=torch.float32))
        self.register_buffer("current_nll_ema", torch.empty((), dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialization.zeros_(self.raw_scale)
        initialization.constant_(self.raw_centre_neg, math.log(math.expm1(INITIAL_CENTRE)))
        initialization.constant_(self.raw_steep, math.log(math.expm1(INITIAL_STEEPNESS)))
        initialization.constant_(self.initial_nll, UNSET)
        initialization.constant_(self.current_nll_ema, UNSET)

    def forward(self, entropy: Tensor) -> Tensor:
        is_tracking = (self.initial_nll > 0) & (self.current_nll_ema > 0)
        progress = torch.where(is_tracking, self.current_nll_ema / self.initial_nll, 1.0)
        centre = (softplus(self.raw_centre_neg.float()) + EPSILON) * progress
        steepness = softplus(self.raw_steep.float()) + EPSILON
        return self.raw_scale.float().sigmoid() * (steepness * (centre - entropy)).sigmoid()

    def track(self, loss: Tensor) -> None:
        """Move the running loss a hundredth of the way to `loss`. The first call sets both buffers."""
        loss = loss.detach().to(self.initial_nll)
        is_first = self.initial_nll <= 0
        self.current_nll_ema = torch.where(is_first, loss, self.current_nll_ema.lerp(loss, 0.01))
        self.initial_nll = torch.where(is_first, loss, self.initial_nll)
