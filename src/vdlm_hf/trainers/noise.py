"""Noise that makes a clean latent look like a planner's guess at it."""

import torch

from ..data.encoded import EncodedPlansInContext, EncodedSpans
from ..models.draws import RowDraws
from ..models.encoder import SpanEncoder

SPANS_FOR_STATISTICS = 4096


def blurred(
    latents: torch.Tensor,
    mean: torch.Tensor,
    scale: float,
    level: float,
    draws: RowDraws,
    errors: torch.Tensor | float = 0.0,
) -> torch.Tensor:
    """Add Gaussian noise of up to `level` times `scale`, then shrink toward `mean` by up to the Wiener factor.

    A planner trained on squared error returns a posterior mean, which is both off target and too near the centre.
    `errors` are the [rows, ..., 1] mean squared errors that `latents` have already. They count toward the noise.
    """
    sigma, shrinkage = draws.uniform(2, *latents.shape[1:-1], 1).to(latents.device).unbind(1)
    sigma = ((sigma * level).square() - errors / max(scale**2, 1e-12)).clamp(min=0).sqrt()
    noisy = latents + scale * sigma * draws.normal(*latents.shape[1:]).to(latents.device)
    return torch.lerp(noisy, mean, shrinkage * sigma.square() / (1 + sigma.square()))


class LatentBlur:
    """`blurred` up to `level`, by the mean and the scale of a data set's latents."""

    def __init__(self, data: EncodedSpans | EncodedPlansInContext, encoder: SpanEncoder, level: float) -> None:
        sample = data.occurrences[:: len(data.occurrences) // SPANS_FOR_STATISTICS + 1]
        latents = encoder.project(data.embeddings.stack(sample))
        self.mean, self.scale, self.level = latents.mean(0), float(latents.var(0, correction=0).mean().sqrt()), level

    def __call__(self, latents: torch.Tensor, draws: RowDraws, errors: torch.Tensor) -> torch.Tensor:
        return blurred(latents, self.mean, self.scale, self.level, draws, errors)
