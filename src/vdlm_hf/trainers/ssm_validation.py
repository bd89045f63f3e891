"""Validation whose noise depends on the seed and the row alone, not on batches, devices or the training step."""

from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import EvalPrediction

from ..models.ssm_mdlm.modeling import SSMMDLMOutput
from ..models.ssm_mdlm.objective import draw_masks, likelihood_metrics, stratified_times, token_losses


def with_fixed_noise(rows: Dataset, seed: int) -> Dataset:
    generator = torch.Generator().manual_seed(seed)
    rows = rows.add_column("noise_time", stratified_times(len(rows), generator).tolist())
    return rows.add_column("noise_seed", torch.randint(2**31, (len(rows),), generator=generator).tolist())


def collate_with_noise(rows: list[dict[str, Any]], collate: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
    """Add `time` and `masked` to a batch of rows from `with_fixed_noise`."""
    batch = collate(rows)
    if "noise_time" in rows[0]:
        batch["time"] = torch.tensor([row["noise_time"] for row in rows])
        batch["masked"] = torch.zeros_like(batch["is_target"])
        for row, time, masked, is_target in zip(rows, batch["time"], batch["masked"], batch["is_target"], strict=True):
            generator = torch.Generator().manual_seed(row["noise_seed"])
            masked[is_target] = draw_masks(time[None], int(is_target.sum()), generator)[0]
    return batch


def row_sums(output: SSMMDLMOutput, is_target: Tensor, time: Tensor) -> Tensor:
    """What `validation_metrics` needs of each row."""
    assert output.token_nll is not None
    share, norm_ratio = (
        torch.zeros_like(output.token_nll) if part is None else part
        for part in (output.feedback_lambda, output.feedback_norm_ratio)
    )
    per_token = (token_losses(output.token_nll, time), is_target, norm_ratio > 0, share, norm_ratio)
    return torch.stack([time, *(part.sum(-1, dtype=torch.float32) for part in per_token)], -1)


def validation_metrics(evaluation: EvalPrediction) -> dict[str, float]:
    times, losses, tokens, fed_back, shares, norm_ratios = torch.as_tensor(evaluation.predictions).double().T
    metrics = likelihood_metrics(losses, tokens, times)
    if count := fed_back.sum().item():
        metrics["feedback_lambda"] = shares.sum().item() / count
        metrics["feedback_norm_ratio"] = norm_ratios.sum().item() / count
    return metrics
