"""What each token adds to an embedding, measured once for an encoder and kept on disk."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch.nn import functional as F
from transformers.utils.logging import tqdm

from ...writing import write_atomically
from ..encoder.backbone import fingerprint
from .oracle import Oracle
from .vocabulary import Ids

# A function word alone says little of what it does in a sentence, so common tokens are also put at these places of
# random texts.
CONTEXTS, CONTEXT_TOKENS, PLACES = 256, 5, (0, 0, 1, 2, 2, 3, 4, 5)
ALONE_SHARE = 0.25
# Whitening counts those texts too. Otherwise merely being a sentence would be the largest part of any target.
LONGER_SHARE = 0.3
# As a share of the mean variance. Without it, whitening would magnify the directions that hold only noise.
VARIANCE_FLOOR = 0.1
CHUNK, SPOT_CHECKS = 2048, 8


class Atoms:
    """
    Attributes:
        directions: [vocabulary, size], each token's unit direction after `whiten`. Zero for the unusable.
        dimensions: How many directions the whitened atoms use, which says how much a cosine proves.
    """

    def __init__(self, oracle: Oracle) -> None:
        vocabulary, rng = oracle.vocabulary, np.random.default_rng(0)
        usable, common = vocabulary.usable.tolist(), vocabulary.common.tolist()
        contexts = vocabulary.random_texts(CONTEXTS, min(CONTEXT_TOKENS, oracle.capacity - 1), rng)
        chosen = rng.integers(CONTEXTS, size=(len(common), len(PLACES)))
        inserted = [
            (*contexts[context][:place], token, *contexts[context][place:])
            for token, own in zip(common, chosen, strict=True)
            for context, place in zip(own, PLACES, strict=True)
        ]
        embeddings = _cached_embeddings(oracle, [*((token,) for token in usable), *contexts, *inserted])
        vectors = F.normalize(oracle.as_vectors(embeddings), dim=1)
        alone, before, after = vectors.split([len(usable), CONTEXTS, len(inserted)])

        self.mean = alone.mean(0)
        effects, longer = alone - self.mean, after - self.mean
        moments = torch.lerp(effects.T @ effects / len(effects), longer.T @ longer / len(longer), LONGER_SHARE)
        variances, axes = torch.linalg.eigh(moments.double())
        floored = variances + VARIANCE_FLOOR * variances.mean()
        self.matrix, whitened = (axes * floored.rsqrt()).float(), variances / floored
        self.dimensions = float(whitened.sum().square() / whitened.square().sum())

        changes = F.normalize(after.view(*chosen.shape, -1) - before[chosen], dim=2).mean(1)
        lone = alone[: len(common)]
        effects[: len(common)] = changes + ALONE_SHARE * (lone - lone.mean(0))
        self.directions = torch.zeros(vocabulary.size, len(self.mean))
        self.directions[usable] = F.normalize(effects @ self.matrix, dim=1)

    def whiten(self, vectors: torch.Tensor) -> torch.Tensor:
        """Unit vectors in the space where the atoms spread evenly. The length of `vectors` does not matter."""
        return F.normalize((F.normalize(vectors, dim=-1) - self.mean) @ self.matrix, dim=-1)


def _cached_embeddings(oracle: Oracle, texts: list[Ids]) -> torch.Tensor:
    config = oracle.encoder.config
    name = fingerprint([config.backbone_fingerprint, oracle.opening, texts], [])
    path = cached_assets_path("vdlm_hf", "atoms") / f"{name}.safetensors"
    if (embeddings := _read(path, oracle, texts)) is not None:
        return embeddings
    parts = []
    with tqdm(total=len(texts), desc="Reading the encoder's vocabulary, once", unit="text", delay=1) as progress:
        for start in range(0, len(texts), CHUNK):
            parts.append(oracle.embeddings(texts[start : start + CHUNK]))
            progress.update(len(parts[-1]))
    embeddings = torch.cat(parts)
    # A full or read-only cache, or another process that writes the same file, costs only time.
    with suppress(OSError):
        write_atomically(path, memoryview(save({"embeddings": embeddings})))
    return embeddings


def _read(path: Path, oracle: Oracle, texts: list[Ids]) -> torch.Tensor | None:
    """What an earlier run stored, unless it is damaged or the encoder's weights have changed since."""
    try:
        embeddings = load_file(path)["embeddings"]
    except (OSError, SafetensorError):
        return None
    step = len(texts) // SPOT_CHECKS + 1
    is_current = torch.cosine_similarity(embeddings[::step], oracle.embeddings(texts[::step])).min() > 0.999
    return embeddings if is_current else None
