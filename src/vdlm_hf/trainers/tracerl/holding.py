"""Keep what no reward looks at as the starting policy had it."""

from typing import Any

import torch
from torch.nn import functional as F

from ...models.draws import RowDraws
from ...models.vdlm.denoiser import PromptMemory, SlotPrediction
from ...models.vdlm.sampling import Plan
from .objectives import masked_mean
from .replay import replay
from .rollout import last_slot

# About 95% sure.
SURE_LOGIT = 3.0


def ends_wrongly(reference: Any, prompts: PromptMemory, plan: Plan) -> torch.Tensor:
    """Plans that stop where the starting policy is sure to go on, or go on where it is sure to have stopped.

    They earn nothing, so no reward can be won by moving the end.
    """
    last = last_slot(plan.span_mask)
    stop_logits = replay(reference, prompts, plan.latents, (last | ~plan.span_mask)[:, None]).stop_logits[:, 0, 1:]
    return ((last[:, :-1] & (stop_logits < -SURE_LOGIT)) | (last[:, 1:] & (stop_logits > SURE_LOGIT))).any(1)


def random_step(trace: torch.Tensor, draws: RowDraws) -> torch.Tensor:
    """[plans, 1, slots]: one of the [plans, steps, slots] masks, among those from before each plan was finished."""
    steps = (draws.uniform().to(trace.device) * trace.any(2).sum(1)).long()
    return trace.take_along_dim(steps[:, None, None], 1)


def drift_losses(
    policy: SlotPrediction,
    reference: SlotPrediction,
    masked: torch.Tensor,
    span_mask: torch.Tensor,
    basis: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The squared drift of what earns no reward: of latents; and of the stop, separator and confidence outputs.

    Those latents are the spans before the last, and the last outside the explored directions, `basis`.
    Predictions and `masked` are [plans, steps, slots, ...].
    """

    def mean(values: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
        return masked_mean(values.flatten(1), among.flatten(1), 1).mean()

    spans, last = masked & span_mask[:, None], last_slot(span_mask)[:, None]
    change = policy.latents - reference.latents
    drift = mean(change.square().mean(-1), spans & ~last)
    if basis.shape[1] < len(basis):
        drift = drift + mean((change - change @ basis @ basis.T).square().mean(-1), spans & last)
    stop = F.binary_cross_entropy_with_logits(policy.stop_logits, reference.stop_logits.sigmoid(), reduction="none")
    separator = -(reference.separator_logits.softmax(-1) * policy.separator_logits.log_softmax(-1)).sum(-1)
    # Separators are read at a plan's last step, when most of its spans are visible.
    written = masked.any(2, keepdim=True) & span_mask[:, None]
    separators = mean(separator[..., 0] + separator[..., 1] * last, written)
    return drift, mean(stop + (policy.errors - reference.errors).square(), masked) + separators
