"""Stored precisions, as sentence-transformers' `quantize_embeddings` makes them, and noise as a defence."""

import numpy as np
import torch

QUANTIZATIONS = ("float16", "int8", "binary")
LEVELS = 255


def quantize(embeddings: torch.Tensor, quantization: str, ranges: torch.Tensor | None = None) -> torch.Tensor:
    """[rows, size] embeddings as they would be stored. `ranges` are int8's, by default the embeddings' own."""
    if quantization == "float16":
        return embeddings.half()
    if quantization == "binary":
        return (torch.from_numpy(np.packbits(embeddings.cpu().numpy() > 0, axis=1)).int() - 128).to(torch.int8)
    low, step = grid(ranges_of(embeddings) if ranges is None else ranges)
    return (((embeddings - low) / step).floor().clamp(0, LEVELS) - 128).to(torch.int8)


def ranges_of(embeddings: torch.Tensor) -> torch.Tensor:
    return torch.stack(embeddings.aminmax(dim=0))


def grid(ranges: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each dimension's lowest level starts, and the width of a level."""
    steps = (ranges[1] - ranges[0]) / LEVELS
    return ranges[0], steps.where(steps > 0, 1e-12)


def unsigned(codes: torch.Tensor) -> torch.Tensor:
    """int8 and binary are uint8 and ubinary less 128."""
    return (codes.int() + 128 * (codes.dtype == torch.int8)).to(torch.uint8)


def sign_bits(codes: torch.Tensor, size: int) -> torch.Tensor:
    return torch.from_numpy(np.unpackbits(unsigned(codes).numpy(), axis=1, count=size)).bool()


def with_noise(embeddings: torch.Tensor, level: float, normal: torch.Tensor) -> torch.Tensor:
    """Add standard `normal` draws, scaled so that the noise is about `level` times as long as its embedding."""
    return embeddings + level * embeddings.square().mean(1, keepdim=True).sqrt() * normal


def as_stored(
    embeddings: torch.Tensor, noise: float, quantization: str | None, seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Embeddings after noise and then quantisation, on the CPU, with their ranges if they are int8."""
    normal = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(seed))
    noisy = with_noise(embeddings.cpu(), noise, normal)
    stored = quantize(noisy, quantization) if quantization else noisy
    return stored, ranges_of(noisy) if quantization == "int8" else None
