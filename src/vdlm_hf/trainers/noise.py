"""Noise that makes a clean latent look like a planner's guess at it."""

import torch

from ..models.draws import RowDraws


def blurred(latents: torch.Tensor, mean: torch.Tensor, scale: float, level: float, draws: RowDraws) -> torch.Tensor:
    """Add Gaussian noise of up to `level` times `scale`, then shrink toward `mean` by up to the Wiener factor.

    A planner trained on squared error returns a posterior mean, which is both off target and too near the centre.
    """
    sigma, shrinkage = draws.uniform(2, 1).to(latents.device).unbind(1)
    sigma = sigma * level
    noisy = latents + scale * sigma * draws.normal(latents.shape[1]).to(latents.device)
    return torch.lerp(noisy, mean, shrinkage * sigma.square() / (1 + sigma.square()))
