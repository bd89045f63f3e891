"""Refuse vectors of which inversion could only make nonsense."""

from collections.abc import Sequence

import numpy as np
import torch

from ..encoder import SpanEncoder

Vectors = torch.Tensor | np.ndarray | Sequence[float] | Sequence[Sequence[float] | torch.Tensor | np.ndarray]

# How far a norm may lie from the expected one, as a factor. Unnormalised norms vary with the text's length.
NORMALISED_SPREAD, UNNORMALISED_SPREAD = 2.0, 4.0
UNIT_TOLERANCE = 2e-4


def embedder_name(encoder: SpanEncoder) -> str:
    return str(encoder.config.name or encoder.config.source or "this model's stored encoder")


def as_rows(vectors: Vectors, size: int, noun: str = "embedding") -> torch.Tensor:
    """One vector or many as a tensor of at least two dimensions, in their own type."""
    try:
        if isinstance(vectors, list | tuple) and vectors and isinstance(vectors[0], torch.Tensor):
            vectors = torch.stack(vectors)
        elif not isinstance(vectors, torch.Tensor):
            array = np.asarray(vectors)
            native = np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
            vectors = torch.from_numpy(array.astype(native))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Each {noun} must be {size} floats. To invert a text, `embed` it first.") from error
    return vectors.view(0, size) if vectors.shape == (0,) else torch.atleast_2d(vectors)


def checked_vectors(
    vectors: Vectors, encoder: SpanEncoder, noun: str = "embedding", size: int | None = None
) -> torch.Tensor:
    """Floats of any type as a finite fp32 [rows, size] tensor on the encoder's device. Default size: a latent's."""
    size = size or encoder.config.output_size
    if not (rows := as_rows(vectors, size, noun)).is_floating_point():
        raise ValueError(f"Each {noun} must hold floats, not {rows.dtype}. Restore quantised vectors first.")
    if rows.ndim != 2 or rows.shape[1] != size:
        raise ValueError(
            f"Expected {noun}s of size {size}, as {embedder_name(encoder)} gives, but got shape {tuple(rows.shape)}."
        )
    rows = rows.detach().float().to(encoder.device)
    if len(broken := (~rows.isfinite().all(1)).nonzero()):
        raise ValueError(f"The {noun} in row {int(broken[0])} holds NaN or infinity. Compute it again.")
    return rows


def holds_codes(rows: torch.Tensor) -> bool:
    """Whether these are quantised vectors, perhaps kept as floats."""
    if not rows.is_floating_point():
        return bool(rows.numel())
    return bool(rows.isfinite().all() and (rows == rows.round()).all() and rows.diff().any())


def are_latents(vectors: Vectors, encoder: SpanEncoder) -> bool:
    """Whether the encoder's fitted projection has been applied to `vectors` already."""
    config, projection = encoder.config, encoder.projection
    if projection is None or holds_codes(rows := as_rows(vectors, config.output_size)):
        return False
    if config.latent_size != config.embedding_size:
        return rows.shape[-1] == config.latent_size
    # Projected, an embedding is about as long as the probe text's latent. A latent would be whitened twice.
    once = encoder.project(encoder.probe).norm()
    twice = torch.cat([projection.matrix.flatten(), encoder.project(0 * encoder.probe)]).norm()
    lengths = encoder.project(checked_vectors(rows, encoder)).norm(dim=1).log()
    return bool((lengths - twice.log()).abs().sum() < (lengths - once.log()).abs().sum())


def scale_mismatch(targets: torch.Tensor, encoder: SpanEncoder, latents: bool = True) -> str | None:
    """What shows that `targets` come from another pooling recipe than the encoder's, if anything does."""
    config, norms = encoder.config, targets.norm(dim=1)
    projected = latents and bool(config.latent_size)
    last_step = (config.head or [None])[-1]
    normalised = last_step == "normalize" and not projected
    if not normalised and len(norms) and (norms - 1).abs().max() < UNIT_TOLERANCE:
        finding = "These embeddings are normalised to length 1, but this model inverts unnormalised ones"
    elif projected or (isinstance(last_step, dict) and last_step["activation"] != "Tanh"):
        # A fitted linear map can give the probe text, which is unlike its data, any length at all.
        return None
    else:
        expected = 1.0 if normalised else float(encoder.probe.float().norm())
        spread = NORMALISED_SPREAD if normalised else UNNORMALISED_SPREAD
        if not expected or not len(odd := ((norms > expected * spread) | (norms < expected / spread)).nonzero()):
            return None
        row = int(odd[0])
        finding = f"The embedding in row {row} has norm {norms[row]:.3g}, but this model's have about {expected:.3g}"
    steps = ["normalisation" if step == "normalize" else "a dense layer" for step in config.head or ()]
    recipe = ", then ".join([f"{config.pooling} pooling", *steps, *["a projection"] * projected])
    return (
        f"{finding}. That scale points to another pooling recipe than "
        f"{embedder_name(encoder)}{'' if config.api else f' with {recipe}'}. Make them with this model's `embed`."
    )
