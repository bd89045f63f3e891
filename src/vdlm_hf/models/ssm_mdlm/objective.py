"""The log-linear noise schedule, and the likelihood bound that it gives."""

import math

import torch
from torch import Tensor

SCHEDULE_EPSILON = 1e-3
MIN_TRAINING_TIME = 1e-3


def mask_probability(time: Tensor) -> Tensor:
    return (1 - SCHEDULE_EPSILON) * time


def noise_level(time: Tensor) -> Tensor:
    """σ(t), which a time-conditioned network takes as input."""
    return -torch.log1p(-mask_probability(time))


def stratified_times(count: int, generator: torch.Generator) -> Tensor:
    """One time from each of `count` equal intervals, in random order."""
    device = generator.device
    strata = torch.randperm(count, generator=generator, device=device)
    uniform = (strata + torch.rand(count, generator=generator, device=device)) / count
    return MIN_TRAINING_TIME + (1 - MIN_TRAINING_TIME) * uniform


def draw_masks(time: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Which of `length` positions are masked, in rows at the given times."""
    uniform = torch.rand(len(time), length, generator=generator, device=generator.device)
    return uniform < mask_probability(time)[:, None]


def token_losses(token_nll: Tensor, time: Tensor) -> Tensor:
    """Each token's term in the bound, from its negative log-probability [batch, length] (0 where not masked)."""
    return token_nll / time[:, None]


def likelihood_metrics(row_losses: Tensor, row_tokens: Tensor, row_times: Tensor) -> dict[str, float]:
    """NLL per token, BPD and PPL from rows' summed losses at `stratified_times`, each with its standard error.

    The error is estimated from the differences between rows that are neighbours in time; one row gives NaN.
    """
    losses, tokens = row_losses.double(), row_tokens.double()
    nll = losses.sum() / tokens.sum()
    residuals = (losses - nll * tokens)[row_times.argsort()]
    error = (len(losses) * residuals.diff().square().mean() / 2).sqrt() / tokens.sum()
    metrics = {
        "nll": nll,
        "nll_stderr": error,
        "bpd": nll / math.log(2),
        "bpd_stderr": error / math.log(2),
        "ppl": nll.exp(),
        "ppl_stderr": nll.exp() * error,
    }
    return {name: figure.item() for name, figure in metrics.items()}
