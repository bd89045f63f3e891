"""The log-linear noise schedule, its masks, and the likelihood bound that it gives."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batching import IGNORED
from .blocks import block_numbers, first_position, token_positions
from .configuration import SSMMDLMConfig

SCHEDULE_EPSILON = 1e-3
MIN_TRAINING_TIME = 1e-3
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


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


class Noise(NamedTuple):
    """Which tokens of a batch are masked, and at what time: [batch, 1], or [batch, length] with blocks."""

    masked: Tensor
    time: Tensor
    prompt_length: Tensor

    def model_inputs(self, config: SSMMDLMConfig, clean_ids: Tensor, with_feedback: bool = True) -> dict[str, Any]:
        """The keywords of the forward pass that scores the masked tokens."""
        return {
            "input_ids": clean_ids.masked_fill(self.masked, config.mask_token_id),
            "labels": clean_ids.masked_fill(~self.masked, IGNORED),
            "time": None if config.block_size else self.time[:, 0],
            "feedback_rows": config.feeds_back_at(self.time).squeeze(1) if with_feedback else None,
            "prompt_length": self.prompt_length,
        }


def add_noise(
    config: SSMMDLMConfig,
    is_target: Tensor,
    real: Tensor | None,
    time: Tensor,
    uniform: Tensor,
    by_count: bool = False,
) -> Noise:
    """Mask targets [batch, length] in rows at `time` [batch], as the `uniform` draw for each token decides.

    MDLM masks each target independently. `by_count` masks exactly k of n and takes k / n as the time, which estimates
    the same bound without large weights (Ou et al., 2024). Blocks are always masked so, each at its own time.
    """
    positions = token_positions(is_target, real)
    prompt_length = first_position(is_target, real)
    if config.block_size is None and not by_count:
        return Noise(is_target & (uniform < mask_probability(time)[:, None]), time[:, None], prompt_length)
    groups = torch.zeros_like(is_target, dtype=torch.long)
    if config.block_size is not None:
        groups = block_numbers(positions, prompt_length, config.block_size, False).clamp(min=0)
    sizes = torch.zeros_like(groups).scatter_add_(1, groups, is_target.long())
    size = sizes.gather(1, groups).clamp(min=1)
    # Steps of the golden ratio spread a row's blocks evenly over the times.
    counts = ((time[:, None] + GOLDEN_RATIO * groups) % 1 * size).long() + 1
    order = uniform.argsort(dim=-1)
    order = order.gather(
        1, groups.masked_fill(~is_target, groups.shape[1]).gather(1, order).argsort(dim=-1, stable=True)
    )
    ranks = order.argsort(dim=-1) - (sizes.cumsum(-1) - sizes).gather(1, groups)
    shares = counts / size
    return Noise(is_target & (ranks < counts), shares if config.block_size else shares[:, :1], prompt_length)


def token_losses(token_nll: Tensor, time: Tensor) -> Tensor:
    """Each token's term in the bound, from its negative log-probability [batch, length] (0 where not masked)."""
    return token_nll / time.reshape(len(token_nll), -1)


def likelihood_metrics(row_losses: Tensor, row_tokens: Tensor, row_times: Tensor) -> dict[str, float]:
    """NLL per token, BPD and PPL from rows' summed losses at `stratified_times`, each with its standard error.

    The error is estimated from the differences between rows that are neighbours in time; one row gives NaN.
    """
    losses, tokens = row_losses.cpu().double(), row_tokens.cpu().double()
    nll = losses.sum() / tokens.sum()
    residuals = (losses - nll * tokens)[row_times.cpu().argsort()]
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
