"""Predictions for groups of plans, computed once where a group's plans look the same to the planner."""

from typing import Any

import torch

from ...models.vdlm.denoiser import PromptMemory, SlotPrediction


def replay(denoiser: Any, prompts: PromptMemory, latents: torch.Tensor, masked: torch.Tensor) -> SlotPrediction:
    """Predictions, [plans, steps, slots, ...], for plans with the [plans, steps, slots] `masked` hidden.

    A prompt's plans are consecutive. They are alike until one shows a noisy slot, and then cost a single pass.
    """
    size = len(latents) // len(prompts.bias)
    if size == 1 or (diverged := _diverged(latents, masked, size)).all():
        return _predict(denoiser, prompts, latents, masked)
    parts = [part.repeat_interleave(size, 0) for part in _predict(denoiser, prompts, latents[::size], masked[::size])]
    if diverged.any():
        plans = diverged.repeat_interleave(size)
        own = _predict(denoiser, prompts.selected(diverged), latents[plans], masked[plans])
        parts = [part.index_put((plans,), values) for part, values in zip(parts, own, strict=True)]
    return SlotPrediction(*parts)


def _diverged(latents: torch.Tensor, masked: torch.Tensor, size: int) -> torch.Tensor:
    """The groups in which a plan with slots left to predict shows something other than the group's first does."""
    latents, masked = latents.unflatten(0, (-1, size)), masked.unflatten(0, (-1, size))
    other_latents = (latents != latents[:, :1]).any(-1)[:, :, None] & ~masked
    differs = (other_latents | (masked != masked[:, :1])).any(-1)
    return (differs & masked.any(-1)).flatten(1).any(1)


def _predict(denoiser: Any, prompts: PromptMemory, latents: torch.Tensor, masked: torch.Tensor) -> SlotPrediction:
    prediction = denoiser(prompts, latents.repeat_interleave(masked.shape[1], 0), masked.flatten(0, 1))
    return SlotPrediction(*(part.unflatten(0, masked.shape[:2]) for part in prediction))
