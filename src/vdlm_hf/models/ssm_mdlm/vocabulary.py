"""Work over the whole vocabulary, a few positions at a time, so that no [batch, length, vocabulary] tensor exists."""

from typing import Any

import torch
from torch import Tensor

IMPOSSIBLE = -1e6


def rows_per_chunk(vocab_size: int, device: torch.device) -> int:
    # A CPU's allocator reuses blocks under 32 MiB. An accelerator wants few, large kernels.
    return max(1, (2**23 if device.type == "cpu" else 2**27) // vocab_size)


def token_log_probs(logits: Tensor, mask_token_id: int) -> Tensor:
    """Log-probabilities in fp32 at masked positions, where the mask itself is impossible (SUBS).

    The mask's column of `logits` is overwritten.
    """
    logits[..., mask_token_id] = max(IMPOSSIBLE, torch.finfo(logits.dtype).min)
    return logits.log_softmax(-1, dtype=torch.float32)


class _CrossEntropy(torch.autograd.Function):
    """The gradient is written over the logits, where the stock loss holds three more tensors of their size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, mask_token_id: int) -> Tensor:
        context.save_for_backward(logits, targets)
        context.rows = rows = rows_per_chunk(logits.shape[-1], logits.device)
        # `.data` keeps the write to the mask's column from counting as a change to a saved tensor.
        chunks = zip(logits.data.split(rows), targets[:, None].split(rows), strict=True)
        return -torch.cat([token_log_probs(chunk, mask_token_id).gather(1, ids) for chunk, ids in chunks])[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = context.saved_tensors
        parts = (tensor.split(context.rows) for tensor in (logits, targets[:, None], weights[:, None]))
        for chunk, ids, scale in zip(*parts, strict=True):
            chunk.copy_(chunk.softmax(-1, dtype=torch.float32).mul_(scale).scatter_add_(1, ids, -scale))
        return logits, None, None


def cross_entropy(logits: Tensor, targets: Tensor, mask_token_id: int) -> Tensor:
    """Negative log-probability of each target [n] under SUBS. `logits` [n, vocabulary] is used as scratch space."""
    return _CrossEntropy.apply(logits, targets, mask_token_id)
