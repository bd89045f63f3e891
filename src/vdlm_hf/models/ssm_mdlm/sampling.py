"""Which positions a pass reveals, and as which tokens."""

import torch
from torch import Tensor

from ..batching import lowest

# Probabilities are drawn from as whole multiples of one over this.
PROBABILITY_SCALE = 2**52


def choose_by_rank(scores: Tensor, masked: Tensor, counts: Tensor, is_sure: Tensor, predicts_end: Tensor) -> Tensor:
    """The `counts` masks of each row with the highest `scores` in 0..1, and all that are sure.

    End-of-text padding is the surest prediction of all, and would crowd the text out. So an end waits for the masks
    on its left.
    """
    waits = predicts_end & (masked.cumsum(-1) > 1)
    chosen = lowest(-scores.masked_fill(waits, -1), masked, counts) | (masked & is_sure & ~waits)
    holds_up = masked & ~chosen & ~is_sure
    return chosen | (masked & (holds_up.cumsum(-1) == 0))


def nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Keep the likeliest token, and the next ones while the running total, their own included, is at most `top_p`."""
    ordered, order = probs.sort(descending=True)
    dropped = ordered.cumsum(-1) > top_p
    dropped[..., 0] = False
    ordered.masked_fill_(dropped, 0)
    return torch.empty_like(probs).scatter_(-1, order, ordered / ordered.sum(-1, keepdim=True))


def draw_tokens(
    logits: Tensor, temperature: float, top_p: float, generator: torch.Generator, top_k: int | None = None
) -> Tensor:
    """One token for each row of `logits`. Temperature 0 takes the likeliest. `generator` is on the CPU."""
    if temperature == 0:
        return logits.argmax(-1)
    logits = logits.float() - logits.amax(-1, keepdim=True)
    if top_k is not None and top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probs = logits.div_(max(temperature, torch.finfo(logits.dtype).tiny)).softmax(-1)
    # fp32 noise has no far tail, which starves unlikely tokens as a lower temperature would, and not every device
    # has fp64. Whole numbers are as fine, and add up exactly.
    totals = (nucleus(probs, top_p) if top_p < 1 else probs).mul_(PROBABILITY_SCALE).long().cumsum(-1)
    draws = torch.randint(2**62, (len(totals), 1), generator=generator).to(totals.device) % totals[:, -1:]
    return (totals <= draws).sum(-1)
