"""Training an inverter on vectors as people store them: their own, or the encoder's with noise or quantisation."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..data.cache import CachedRows, Encoding
from ..data.examples import Example
from ..data.streaming import is_stream
from ..data.whole_rows import StoredExample, has_embeddings
from ..models.draws import RowDraws
from ..models.encoder import SpanEncoder
from ..models.inversion.quantization import QUANTIZATIONS, quantize, ranges_of, unsigned, with_noise
from ..models.inversion.targets import ByteTargets, Moments, targets_of_texts
from ..options import option

ROWS_FOR_RANGES = 4096


@dataclass
class StorageOptions:
    embedding_noise: float = option(0.0, "Train for Gaussian noise of this length, as a share of an embedding's.")
    quantization: str | None = option(None, f"Train for vectors stored as {', '.join(QUANTIZATIONS)}.")

    @property
    def alters_embeddings(self) -> bool:
        return bool(self.embedding_noise or self.quantization)

    def require_known_storage(self) -> None:
        if not 0 <= self.embedding_noise < float("inf"):
            raise ValueError(f"`embedding_noise` must be finite and at least 0, but is {self.embedding_noise}.")
        if self.quantization not in (None, *QUANTIZATIONS):
            raise ValueError(f"Unknown quantization {self.quantization!r}. Choose from: {', '.join(QUANTIZATIONS)}.")


def for_stored_embeddings(args: Any, rows: Any, has_planner: bool) -> Any:
    """The renderer's arguments, set to learn whole rows if those have an `embedding`."""
    is_stored = has_embeddings(rows)
    if (is_stored or args.whole_rows) and (has_planner or args.renderer_context):
        raise ValueError(
            "A planner's renderer writes spans, so it can use neither `whole_rows` nor an `embedding` column. "
            "Leave them out, or train an inverter with --model_type vec2text_corrector."
        )
    if is_stored and is_stream(rows):
        raise ValueError("An `embedding` column cannot be streamed. Load the data set, which stays on disk.")
    args = copy.copy(args)
    args.whole_rows |= is_stored
    return args


class StoredEncoding:
    """Gives the examples' own vectors as floats, and the encoder's for those that have none, such as splices."""

    def __init__(self, examples: Sequence[Example], encoder: SpanEncoder, encoding: Encoding) -> None:
        self.encoder, self.encoding = encoder, encoding
        self.stored = {
            i: example.embedding for i, example in enumerate(examples) if isinstance(example, StoredExample)
        }

    def spans(self, spans: Sequence[str]) -> CachedRows:
        rows, places = self.encoding.spans(spans), list(self.stored)
        targets = targets_of_texts(np.stack(list(self.stored.values())), rows.stack(places), self.encoder)
        rows.add(targets.vectors, places, [1] * len(places))
        return rows


class StorageSimulator:
    """Does to embeddings what storing them would, and then what `invert` does to restore them."""

    def __init__(self, encoder: SpanEncoder, embeddings: CachedRows, options: StorageOptions) -> None:
        self.noise, self.quantization = options.embedding_noise, options.quantization
        if self.quantization == "binary":
            self.moments = Moments.of(encoder)
        if self.quantization == "int8":
            sample = embeddings.stack(range(0, len(embeddings), len(embeddings) // ROWS_FOR_RANGES + 1))
            normal = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0))
            self.ranges = ranges_of(with_noise(sample, self.noise, normal))

    def __call__(self, embeddings: torch.Tensor, draws: RowDraws) -> torch.Tensor:
        if self.noise:
            embeddings = with_noise(embeddings, self.noise, draws.normal(embeddings.shape[1]).to(embeddings.device))
        return self._restored(embeddings.cpu()).to(embeddings) if self.quantization else embeddings

    def _restored(self, embeddings: torch.Tensor) -> torch.Tensor:
        if self.quantization == "binary":
            return self.moments.given_signs(embeddings > 0)
        if self.quantization == "int8":
            return ByteTargets(unsigned(quantize(embeddings, "int8", self.ranges)), self.ranges).vectors
        return quantize(embeddings, "float16")
