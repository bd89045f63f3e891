"""Embed the texts that a renderer writes, each once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..inversion.checks import checked_vectors

EmbeddingFunction = Callable[[list[str]], Any]
# The encoder's embeddings are forgotten past this count, so that memory stays flat.
MAX_REMEMBERED = 16384


class HypothesisEmbedder:
    """
    Args:
        encoder: The renderer's encoder.
        function: Stands in for the encoder, on lists of at most `batch_size` texts.
        max_tokens: How much of a text the encoder reads, special tokens included. Default: its window.
        gives_latents: Whether what `function` gives has passed through the encoder's fitted projection already.
    """

    def __init__(
        self,
        encoder: Any,
        function: EmbeddingFunction | None = None,
        *,
        batch_size: int = 256,
        max_tokens: int | None = None,
        gives_latents: bool = True,
    ) -> None:
        self.encoder, self.function, self.batch_size, self.max_tokens = encoder, function, batch_size, max_tokens
        self.gives_latents = gives_latents
        self.known: dict[Any, torch.Tensor] = {}
        self._replies: dict[str, torch.Tensor] = {}

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        keys = self._keys(texts)
        if new := [key for key in dict.fromkeys(keys) if key not in self.known]:
            function, encoder = self.function, self.encoder
            vectors = self._requested(function, new) if function else encoder.project(encoder.pooled(new))
            self.known.update(zip(new, vectors, strict=True))
        return torch.stack([self.known[key] for key in keys])

    def embeddings(self, texts: Sequence[str]) -> torch.Tensor:
        """Those from before the projection, of texts that have been embedded already."""
        if self.function:
            return torch.stack([self._replies[text] for text in texts])
        return self.encoder.pooled(self._keys(texts))

    def remember(self, texts: Sequence[str], vectors: torch.Tensor) -> None:
        self.known.update(zip(self._keys(texts), vectors, strict=True))

    def forget_if_full(self) -> None:
        # A function or an API may charge for each text, so nothing that they return is forgotten.
        if len(self.known) > MAX_REMEMBERED and not (self.function or self.encoder.config.api):
            self.known.clear()

    def _keys(self, texts: Sequence[str]) -> list[Any]:
        """The ids that the encoder reads. Texts that it reads alike then tie exactly, and rounding chooses none."""
        if self.function:
            return list(texts)
        windows = self.encoder.windows
        # A runaway hypothesis may overflow the window. It is judged by its start, and returned whole.
        limit = windows.capacity + (self.max_tokens - self.encoder.config.window if self.max_tokens else 0)
        return [tuple(row[:limit]) for row in windows.ids(texts)]

    def _requested(self, function: EmbeddingFunction, texts: list[str]) -> torch.Tensor:
        parts, config = [], self.encoder.config
        size = config.output_size if self.gives_latents else config.embedding_size
        for start in range(0, len(texts), self.batch_size):
            batch = texts[start : start + self.batch_size]
            parts.append(checked_vectors(function(list(batch)), self.encoder, "embedder output", size).clone())
            if len(parts[-1]) != len(batch):
                raise ValueError(f"The embedder gave {len(parts[-1])} vectors for {len(batch)} texts. Give one each.")
        vectors = torch.cat(parts)
        if self.gives_latents:
            return vectors
        self._replies.update(zip(texts, vectors, strict=True))
        return self.encoder.project(vectors)
