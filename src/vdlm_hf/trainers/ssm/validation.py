"""Validation whose noise depends on the seed and the row alone, not on batches, devices or the training step."""

import torch
from datasets import Dataset
from torch import Tensor

from ...models.ssm_mdlm.network import SSMMDLMOutput
from ...models.ssm_mdlm.objective import likelihood_metrics, stratified_times


def with_fixed_noise(rows: Dataset, seed: int) -> Dataset:
    generator = torch.Generator().manual_seed(seed)
    rows = rows.add_column("noise_time", stratified_times(len(rows), generator).tolist())
    return rows.add_column("noise_seed", torch.randint(2**31, (len(rows),), generator=generator).tolist())


def row_sums(output: SSMMDLMOutput, losses: Tensor, is_target: Tensor, time: Tensor) -> Tensor:
    """What `validation_metrics` needs of each row."""
    share, norm_ratio = (
        torch.zeros_like(losses) if part is None else part
        for part in (output.feedback_lambda, output.feedback_norm_ratio)
    )
    per_token = (losses, is_target, norm_ratio > 0, share, norm_ratio)
    return torch.stack([time, *(part.sum(-1, dtype=torch.float32) for part in per_token)], -1)


def validation_metrics(sums: Tensor) -> dict[str, float]:
    times, losses, tokens, fed_back, shares, norm_ratios = sums.cpu().double().T
    metrics = likelihood_metrics(losses, tokens, times)
    if count := fed_back.sum().item():
        metrics["feedback_lambda"] = shares.sum().item() / count
        metrics["feedback_norm_ratio"] = norm_ratios.sum().item() / count
    return metrics
