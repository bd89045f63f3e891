"""What inversion returns, by a trained model or by search."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers.utils import ModelOutput


class Hypothesis(NamedTuple):
    text: str
    cosine: float


@dataclass
class InversionOutput(ModelOutput):
    """
    Args:
        texts: For each row, the hypothesis closest to its target.
        cosines: [rows], their cosines to the targets.
        embeddings: [rows, size], their own embeddings, or latents if the targets were latents.
        trace: For each row, the closest hypothesis of each step that it took, if asked for.
        exact: Whether each text gives its target again, to the precision in which the target was stored.
        truncated: Whether each inexact text stopped at the length limit.
        encoder_calls: What the search spent on each row.
    """

    texts: list[str]
    cosines: torch.Tensor = None  # type: ignore[assignment]
    embeddings: torch.Tensor = None  # type: ignore[assignment]
    trace: list[list[Hypothesis]] | None = None
    exact: list[bool] = None  # type: ignore[assignment]
    truncated: list[bool] = None  # type: ignore[assignment]
    encoder_calls: list[int] = None  # type: ignore[assignment]
