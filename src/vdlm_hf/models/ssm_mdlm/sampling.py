"""The random choices of a sampler: when each position is revealed, and as which token."""

import torch
from torch import Tensor

FINAL_TIME = 1e-5


def step_times(num_steps: int) -> Tensor:
    """The time at the start of each step, then that of the closing pass over leftover masks."""
    return torch.linspace(1, FINAL_TIME, num_steps + 1, dtype=torch.float64)


def draw_reveal_steps(count: int, num_steps: int, generator: torch.Generator) -> Tensor:
    """The step at which each of `count` masks is revealed; `num_steps` stands for the closing pass.

    Ancestral sampling reveals a mask between times t and s with probability (t - s) / t, whatever the model says.
    So a mask outlasts time t with probability t, and one uniform draw settles all its coin flips.
    """
    uniform = torch.rand(count, dtype=torch.float64, generator=generator, device=generator.device)
    return torch.bucketize(-uniform, -step_times(num_steps)[1:].to(generator.device))


def even_quotas(mask_counts: Tensor, num_steps: int) -> Tensor:
    """How many of each row's masks to reveal at each step [steps, batch], spread as evenly as they go."""
    steps = torch.arange(num_steps + 1, device=mask_counts.device)[:, None]
    return ((steps * mask_counts + num_steps - 1) // num_steps).diff(dim=0)


def most_confident(positions: Tensor, confidence: Tensor, quotas: Tensor, length: int) -> Tensor:
    """Which of `positions`, in a flattened batch of rows of `length`, are among their row's `quotas` most sure."""
    grid = confidence.new_full((len(quotas) * length,), -torch.inf).index_copy_(0, positions, confidence)
    ranks = grid.view(-1, length).argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return (ranks < quotas[:, None]).flatten()[positions]


def nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Keep the likeliest token, and the next ones while the running total, their own included, is at most `top_p`."""
    ordered, order = probs.sort(descending=True)
    dropped = ordered.cumsum(-1) > top_p
    dropped[..., 0] = False
    ordered.masked_fill_(dropped, 0)
    return torch.empty_like(probs).scatter_(-1, order, ordered / ordered.sum(-1, keepdim=True))


def draw_tokens(
    logits: Tensor,
    mask_token_id: int,
    temperature: float,
    top_p: float,
    generator: torch.Generator,
    top_k: int | None = None,
) -> Tensor:
    """One token, never the mask, for each row of `logits`. Temperature 0 takes the likeliest."""
    # fp32 noise has no far tail, which starves unlikely tokens as a lower temperature would.
    logits = logits.to(torch.float64, copy=True)
    logits[:, mask_token_id] = -torch.inf
    if temperature == 0:
        return logits.argmax(-1)
    if top_k is not None and top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    probs = logits.div_(temperature).softmax(-1)
    return torch.multinomial(nucleus(probs, top_p) if top_p < 1 else probs, 1, generator=generator)[:, 0]
