"""Refuse vectors from which a renderer could only make nonsense."""

from typing import Any

import numpy as np
import torch

# How far a norm may lie from the expected one, as a factor. Unnormalised norms vary with the text's length.
NORMALISED_SPREAD, UNNORMALISED_SPREAD = 2.0, 4.0
UNIT_TOLERANCE = 2e-4


def embedder_name(encoder: Any) -> str:
    return str(encoder.config.name or encoder.config.source or "this model's stored encoder")


def checked_vectors(vectors: Any, encoder: Any, noun: str = "embedding") -> torch.Tensor:
    """One vector or many, of any float type, as a finite fp32 [rows, size] tensor on the encoder's device."""
    size = encoder.config.output_size
    try:
        if isinstance(vectors, list | tuple) and vectors and isinstance(vectors[0], torch.Tensor):
            vectors = torch.stack(vectors)
        elif not isinstance(vectors, torch.Tensor):
            array = np.asarray(vectors)
            vectors = torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array.copy())
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"Each {noun} must be {size} floats. To invert a text, `embed` it first.") from error
    if not vectors.is_floating_point():
        raise ValueError(f"Each {noun} must hold floats, not {vectors.dtype}. Restore quantised vectors first.")
    rows = vectors.view(0, size) if vectors.shape == (0,) else torch.atleast_2d(vectors)
    if rows.ndim != 2 or rows.shape[1] != size:
        raise ValueError(
            f"Expected {noun}s of size {size}, as `embed` makes with {embedder_name(encoder)}, "
            f"but got shape {tuple(vectors.shape)}."
        )
    rows = rows.detach().float().to(encoder.device)
    if len(broken := (~rows.isfinite().all(1)).nonzero()):
        raise ValueError(f"The {noun} in row {int(broken[0])} holds NaN or infinity. Compute it again.")
    return rows


def scale_mismatch(targets: torch.Tensor, encoder: Any) -> str | None:
    """What shows that `targets` come from another pooling recipe than the encoder's, if anything does."""
    config, norms = encoder.config, targets.norm(dim=1)
    last_step = (config.head or [None])[-1]
    normalised = last_step == "normalize" and not config.latent_size
    if not normalised and len(norms) and (norms - 1).abs().max() < UNIT_TOLERANCE:
        finding = "These embeddings are normalised to length 1, but this model inverts unnormalised ones"
    elif config.latent_size or (isinstance(last_step, dict) and last_step["activation"] != "Tanh"):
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
    recipe = ", then ".join([f"{config.pooling} pooling", *steps, *["a projection"] * bool(config.latent_size)])
    return (
        f"{finding}. That scale points to another pooling recipe than "
        f"{embedder_name(encoder)}{'' if config.api else f' with {recipe}'}. Make them with this model's `embed`."
    )
