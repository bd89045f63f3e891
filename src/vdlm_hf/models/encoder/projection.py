"""The frozen map from embeddings to latents."""

from collections.abc import Iterable

import torch
from torch import nn

# Whitening a direction that the data hardly uses would magnify rounding error, and any text unlike the data.
VARIANCE_FLOOR = 1e-4


def fit_whitening(chunks: Iterable[torch.Tensor], size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean, and a [width, size] matrix onto the top principal directions scaled to unit variance."""
    count, total, products = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for chunk in chunks:
        chunk = chunk.cpu().double()
        count, total, products = count + len(chunk), total + chunk.sum(0), products + chunk.T @ chunk
    mean = total / count
    variances, directions = torch.linalg.eigh(products / count - mean.outer(mean))
    # A single distinct text has no variance at all, so the floor also looks at the embeddings' own scale.
    floor = VARIANCE_FLOOR * torch.maximum(variances.sum(), 1e-3 * mean.square().sum())
    variances, directions = variances.flip(0)[:size], directions.flip(1)[:, :size]
    directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    # A direction that this data does not use at all gets an ordinary scale, for the sake of later data.
    variances = torch.where(variances < floor / 100, floor / VARIANCE_FLOOR / size, variances.clamp(min=floor))
    return mean.float(), (directions * variances.rsqrt()).float()


class Projection(nn.Module):
    """Centre, rotate and scale, always in fp32."""

    mean: torch.Tensor
    matrix: torch.Tensor

    def __init__(self, embedding_size: int, latent_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(embedding_size, dtype=torch.float32))
        self.register_buffer("matrix", torch.eye(embedding_size, latent_size, dtype=torch.float32))

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.mean.device.type, enabled=False):
            return (embeddings.to(self.mean.device).float() - self.mean.float()) @ self.matrix.float()
