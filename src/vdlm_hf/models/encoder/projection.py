"""The frozen map from embeddings to latents."""

from collections.abc import Iterable

import torch
from torch import nn

# Whitening a direction that the data hardly uses would magnify rounding error, and any text unlike the data.
VARIANCE_FLOOR = 1e-4
# A projection is changed only if it then keeps this much more of the new data's variance.
LEAST_GAIN = 0.1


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


def with_spare_directions_fitted(projection: Projection, embeddings: torch.Tensor) -> torch.Tensor | None:
    """The matrix, with the directions that the first data left unused turned to where `embeddings` vary.

    The first data is 0 along the old directions and the new, so its latents stay. `None` if little would be gained.
    """
    mean, matrix = projection.mean.cpu().double(), projection.matrix.cpu().double()
    variances = matrix.square().sum(0).reciprocal()
    # Unused directions come last and share one scale. So may those at the floor, but theirs is far smaller.
    spare = variances.isclose(variances[-1], rtol=1e-4, atol=0)
    if spare.sum() < 2 or variances[-1] < 2 * VARIANCE_FLOOR * variances[~spare].sum():
        return None
    units, centred = matrix * variances.sqrt(), embeddings.cpu().double() - mean
    rest = centred - centred @ units[:, ~spare] @ units[:, ~spare].T
    # With its mirror image the rest has a mean of 0, so its offset from the first data is whitened too.
    fitted = fit_whitening([rest, -rest], int(spare.sum()))[1].double()
    gain = (rest @ nn.functional.normalize(fitted, dim=0)).square().sum() - (rest @ units[:, spare]).square().sum()
    if gain <= LEAST_GAIN * centred.square().sum():
        return None
    # Where this data too is 0, the fit is arbitrary, and could point along the first data.
    fitted = fitted - units[:, ~spare] @ (units[:, ~spare].T @ fitted)
    return torch.cat([matrix[:, ~spare], fitted], 1).float()
