"""PPO, as functions on tensors."""

import torch

# Keeps a ratio finite when a step was far too large.
MAX_LOG_RATIO = 10.0


def gaussian_log_ratio(
    actions: torch.Tensor, means: torch.Tensor, old_means: torch.Tensor, sigmas: torch.Tensor
) -> torch.Tensor:
    """log π(a) − log π_old(a), summed over the last dimension: one ratio for each slot."""
    return ((means - old_means) * (2 * actions - means - old_means)).sum(-1) / (2 * sigmas.square())


def gaussian_kl(means: torch.Tensor, old_means: torch.Tensor, sigmas: torch.Tensor) -> torch.Tensor:
    return (means - old_means).square().sum(-1) / (2 * sigmas.square())


def sampled_kl(log_probabilities: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Schulman's estimate of KL(π ‖ reference) from one sample of π, as in TRL. It is unbiased and never negative."""
    log_ratios = (reference - log_probabilities).clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios


def clipped_surrogate(
    log_ratios: torch.Tensor, advantages: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The objective to maximise, and where clipping took effect."""
    ratios = log_ratios.clamp(max=MAX_LOG_RATIO).exp()
    plain, clipped = ratios * advantages, ratios.clamp(1 - epsilon, 1 + epsilon) * advantages
    return torch.minimum(plain, clipped), clipped < plain


def clipped_value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, epsilon: float
) -> torch.Tensor:
    clipped = old_values + (values - old_values).clamp(-epsilon, epsilon)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def generalized_advantages(
    rewards: torch.Tensor, values: torch.Tensor, valid: torch.Tensor, gamma: float, lam: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """GAE advantages and discounted returns, [plans, steps]. Each plan's reward comes at its last valid step."""
    advantages, returns = torch.zeros_like(values), torch.zeros_like(values)
    advantage = next_value = total = torch.zeros_like(rewards)
    is_last = valid & (valid.cumsum(1) == valid.sum(1, keepdim=True))
    for step in reversed(range(values.shape[1])):
        reward, value = rewards * is_last[:, step], values[:, step] * valid[:, step]
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        total, next_value = reward + gamma * total, value
        advantages[:, step], returns[:, step] = advantage, total
    return advantages, returns


def masked_mean(values: torch.Tensor, mask: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """Zero where the mask is empty. Values outside the mask may be NaN."""
    return torch.where(mask, values, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def _centred(grouped: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    # From the group's own largest value, equal values differ by exactly 0. From their fp32 mean they may not.
    shifted = grouped - grouped.masked_fill(~mask, -torch.inf).amax(1, keepdim=True)
    return torch.where(mask, shifted - masked_mean(shifted, mask, 1)[:, None], 0)


def standardized(values: torch.Tensor, mask: torch.Tensor, groups: int) -> torch.Tensor:
    """Mean 0 and variance 1 within each of `groups` consecutive parts. 0 outside the mask, and among equal values."""
    mask = mask.reshape(groups, -1)
    centred = _centred(values.float().view(groups, -1), mask)
    deviation = masked_mean(centred.square(), mask, 1).sqrt()[:, None]
    return torch.where(deviation > 1e-6, centred / deviation, 0).view(values.shape)


def group_advantages(rewards: torch.Tensor, group_size: int, scale: str) -> torch.Tensor:
    """Each reward less its prompt's mean, over the deviation of its "group", of the "batch" or of "none".

    A reward that is not finite gets 0.
    """
    if scale == "group":
        return standardized(rewards, rewards.isfinite(), len(rewards) // group_size)
    grouped = rewards.view(-1, group_size)
    grouped = grouped if group_size > 1 else grouped.T
    centred = _centred(grouped, grouped.isfinite()).flatten()
    return centred if scale == "none" else standardized(centred, rewards.isfinite(), 1)
