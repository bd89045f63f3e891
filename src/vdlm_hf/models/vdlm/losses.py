"""Masking, and the planner's loss."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from .denoiser import SlotPrediction

SEPARATOR_WEIGHT = 0.1


class PlannerLosses(NamedTuple):
    """Each is a mean over rows, of a sum over slots, divided by the number of slots."""

    latent: torch.Tensor
    stop: torch.Tensor
    separator: torch.Tensor
    confidence: torch.Tensor

    def total(self, stop_weight: float) -> torch.Tensor:
        return self.latent + stop_weight * self.stop + SEPARATOR_WEIGHT * self.separator + self.confidence


def draw_masks(uniforms: torch.Tensor, span_mask: torch.Tensor, suffix_share: float) -> torch.Tensor:
    """Which slots to mask, pads included, from [..., slots + 2] uniforms.

    Most rows mask a random subset, whose size is uniform from 1 to all: the paper's law, less its empty draws.
    `suffix_share` of them mask every slot from some span on, as left-to-right sampling will.
    """
    scores, rate, kind = uniforms[..., :-2], uniforms[..., -2:-1], uniforms[..., -1:]
    slots = scores.shape[-1]
    subset = scores.argsort(-1) < (rate * slots).ceil()
    starts = (span_mask.sum(-1, keepdim=True) + 1).clamp(max=slots)
    suffix = torch.arange(slots, device=scores.device) >= (rate * starts).floor()
    return torch.where(kind < suffix_share, suffix, subset)


def planner_losses(
    prediction: SlotPrediction,
    latents: torch.Tensor,
    span_mask: torch.Tensor,
    masked: torch.Tensor,
    separators: torch.Tensor | None,
) -> PlannerLosses:
    """`separators` is [rows, slots, 2]: ids of the whitespace before a span and after the text, or -100."""
    is_pad = (~span_mask).float()
    squared_error = (prediction.latents - latents).square().mean(-1) * span_mask
    stop = F.binary_cross_entropy_with_logits(prediction.stop_logits, is_pad, reduction="none")
    error = (squared_error + (prediction.stop_logits.sigmoid() - is_pad).abs()).detach()
    separator = error.new_zeros(())
    if separators is not None:
        logits = prediction.separator_logits.flatten(0, -2)
        separator = F.cross_entropy(logits, separators.flatten(), reduction="sum") / masked.numel()
    return PlannerLosses(
        latent=(squared_error * masked).mean(),
        stop=(stop * masked).mean(),
        separator=separator,
        confidence=((prediction.errors - error).square() * masked).mean(),
    )
