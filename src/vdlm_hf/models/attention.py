"""Attention with the kernel that suits the device."""

import torch
from torch.nn import functional as F

# Of models that are trained from scratch.
HEAD_SIZE = 32


def additive_mask(keep: torch.Tensor) -> torch.Tensor:
    """[rows, keys] booleans as a [rows, 1, 1, keys] bias."""
    return torch.where(keep, 0.0, -torch.inf)[:, None, None]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """Grouped-query attention on [rows, heads, length, head size]. With fewer key heads, `bias` masks keys only."""
    shape = query.shape
    # Query heads that share a key head become further queries, so keys and values are never copied.
    query = query.reshape(shape[0], key.shape[1], -1, shape[-1]).to(value.dtype)
    key = key.to(value.dtype)
    bias = None if bias is None else bias.to(value.dtype)
    if query.device.type == "cpu" and query.dtype == torch.bfloat16:
        # On a CPU, the fused kernel is five to nine times slower in bf16 than these products.
        scores = (query if scale == 1 else query * scale) @ key.mT
        output = (scores if bias is None else scores + bias).softmax(-1) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    return output.reshape(shape)
