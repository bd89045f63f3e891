"""Where a token stands in its prompt, and which tokens stand beside it."""

import torch
from torch import nn
from torch.nn import functional as F

POSITION_FREQUENCIES = 32
NEIGHBOURHOOD = 9


def position_layer(width: int) -> nn.Linear:
    return nn.Linear(2 * POSITION_FREQUENCIES, width, bias=False)


def neighbour_layer(width: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, (1, NEIGHBOURHOOD), padding="same", groups=width, bias=False)


def end_positions(
    from_start: nn.Module, from_end: nn.Module, mask: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Embeddings of each token's distance from the start and from the end of its right-padded row."""
    frequencies = 2 * 4000 ** (-torch.arange(POSITION_FREQUENCIES, device=mask.device) / POSITION_FREQUENCIES)
    angles = torch.arange(mask.shape[1], device=mask.device)[:, None] * frequencies
    features = torch.cat([angles.sin(), angles.cos()], -1).to(dtype)
    return from_start(features), F.embedding(mask.sum(1, keepdim=True) - mask.cumsum(1), from_end(features))


def with_neighbours(convolution: nn.Module, states: torch.Tensor) -> torch.Tensor:
    # As an image one pixel high with its channels last, the tensor is convolved without being copied.
    return states + convolution(states[:, None].permute(0, 3, 1, 2))[:, :, 0].mT
