"""A drop-in for the `vec2text` package: `from vdlm_hf import vec2text`."""

from . import models
from .api import (
    invert_embeddings,
    invert_embeddings_and_return_hypotheses,
    invert_strings,
    load_corrector,
    load_pretrained_corrector,
)

__all__ = [
    "invert_embeddings",
    "invert_embeddings_and_return_hypotheses",
    "invert_strings",
    "load_corrector",
    "load_pretrained_corrector",
    "models",
]
