"""A Gaussian process that predicts a text's embedding from those of similar texts, far faster than the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional as F

from .vocabulary import Ids, Vocabulary

# The prior variance of each kind of feature, beside 1 for a rare token. Rounded from a fit by marginal likelihood.
BIGRAM, TRIGRAM, ORDERED_PAIR, UNORDERED_PAIR, CONSTANT = 0.1, 0.04, 0.06, 0.12, 0.05
# Pairs count up to this distance, and by this factor less for each token between them.
REACH, DECAY = 8, 0.85
# The variance that the features leave unexplained. An atom is only a rough guide to its token in a text.
TEXT_NOISE, ATOM_NOISE = 0.004, 0.5
HASH_MASK = (1 << 18) - 1


class StringKernel:
    """A text as hashed, weighted features: its tokens, bigrams, trigrams, and nearby pairs with and without order."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.hashes = np.random.default_rng(0).integers(HASH_MASK, size=(4, vocabulary.size + 3), dtype=np.int32)
        # Common tokens move an embedding less. The last three are the start, the end and padding.
        strengths = np.append((vocabulary.ranks.clip(max=30_000) / 5000) ** 0.17, [0.1, 0.1, 0]).astype(np.float32)
        self.strengths, self.pair_strengths = strengths, strengths.clip(min=0.45) ** 0.7 * (strengths > 0)

    def features(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[rows, features] hashes and their weights. Padding has the weight 0."""
        # With texts along the last axis, every slice below is a contiguous copy.
        ids = np.ascontiguousarray(rows.T)
        own, left, right, third = self.hashes[:, ids]
        first, second, decay = _pairs(len(ids))
        strengths = self.pair_strengths[ids]
        adjacent, pairs = strengths[:-1] * strengths[1:], strengths[first] * strengths[second] * decay
        keys, weights = zip(
            (own, self.strengths[ids]),
            (left[:-1] ^ third[1:], BIGRAM**0.5 * adjacent),
            (left[:-2] ^ right[1:-1] ^ third[2:], TRIGRAM**0.5 * adjacent[1:]),
            (left[first] ^ right[second], ORDERED_PAIR**0.5 * pairs),
            ((left[first] + left[second]) & HASH_MASK, UNORDERED_PAIR**0.5 * pairs),
            strict=True,
        )
        return np.ascontiguousarray(np.concatenate(keys).T), np.ascontiguousarray(np.concatenate(weights).T)


@lru_cache(maxsize=256)
def _pairs(width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first, second = np.triu_indices(width, 1)
    near = second - first <= REACH
    return first[near], second[near], (DECAY ** (second - first - 1)[near, None]).astype(np.float32)


@dataclass
class Metric:
    """The inner product `(1 + floor) I - Uᵀ U`, where U is `damped`."""

    damped: torch.Tensor
    floor: float = 0.0

    @classmethod
    def against(cls, samples: torch.Tensor, strength: float, floor: float) -> "Metric":
        """`(I + strength · Cov(samples))⁻¹ + floor · I`, by Woodbury's identity. The samples count by direction."""
        samples = F.normalize(samples, dim=1)
        lower = torch.linalg.cholesky(samples @ samples.T + torch.eye(len(samples)) * len(samples) / strength)
        return cls(torch.linalg.solve_triangular(lower, samples, upper=False), floor)

    def __call__(self, vectors: torch.Tensor) -> torch.Tensor:
        return (1 + self.floor) * vectors - vectors @ self.damped.T @ self.damped

    def squared_norms(self, vectors: torch.Tensor) -> torch.Tensor:
        return (1 + self.floor) * vectors.square().sum(-1) - (vectors @ self.damped.T).square().sum(-1)


class Surrogate:
    """The posterior given encoded `texts` at `points`, and given that each of `tokens` alone lies near its atom.

    Attributes:
        innovations: For each text, the part of its point that the texts before it did not predict.
    """

    def __init__(
        self, kernel: StringKernel, texts: Sequence[Ids], points: torch.Tensor, tokens: list[int], atoms: torch.Tensor
    ) -> None:
        self.kernel, count = kernel, len(texts) + len(tokens)
        keys, values = kernel.features(kernel.vocabulary.matrix([*texts, *((token,) for token in tokens)]))
        # Slot 0 stands for every feature that no text has.
        self._slots = np.zeros(HASH_MASK + 1, np.int32)
        known = np.unique(keys[values > 0])
        self._slots[known] = np.arange(1, len(known) + 1)
        slots, weights, texts_of = torch.from_numpy(self._slots[keys]), torch.from_numpy(values), torch.arange(count)
        table = torch.zeros(len(known) + 1, count).index_put_((slots.long(), texts_of[:, None]), weights, True)
        gram = F.embedding_bag(slots, table, per_sample_weights=weights, mode="sum")
        scales = gram.diagonal().rsqrt()
        noise = torch.where(texts_of < len(texts), TEXT_NOISE, ATOM_NOISE)
        lower = torch.linalg.cholesky(gram * scales * scales[:, None] + CONSTANT + noise.diag())
        inverse = torch.linalg.solve_triangular(lower, torch.eye(count), upper=False)
        # A text's coordinates in the basis of innovations are then a weighted sum of its features' rows.
        self._table, self._offset = table @ (inverse * scales).T, CONSTANT * inverse.sum(1)
        self._basis = inverse @ torch.cat([points, atoms[tokens]])
        self.innovations = self._basis[: len(texts)]

    def aim(self, target: torch.Tensor, metric: Metric) -> None:
        pulled = metric(self._basis)
        self._gram, self._along, self._base = pulled @ self._basis.T, pulled @ target, metric.squared_norms(target)
        self._variance = float(self._gram.diagonal()[: len(self.innovations) or None].mean())

    def predict(self, rows: np.ndarray, repeats: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each text's squared distance from its predicted point to the target, and that prediction's variance."""
        keys, values = self.kernel.features(rows)
        # Equal features add up before they are squared. Repeated tokens, with their pairs, are nearly all of those.
        repeated = 1.3 * (self.kernel.strengths[rows] ** 2 * repeats).sum(1)
        norms = torch.from_numpy(np.sqrt(np.einsum("ij,ij->i", values, values) + repeated))
        slots, weights = torch.from_numpy(self._slots.take(keys)), torch.from_numpy(values)
        sums = F.embedding_bag(slots, self._table, per_sample_weights=weights, mode="sum")
        coordinates = torch.addcdiv(self._offset, sums, norms[:, None])
        distances = self._base + torch.linalg.vecdot(
            torch.addmm(-2 * self._along, coordinates, self._gram), coordinates
        )
        variances = self._variance * (1 + CONSTANT - torch.linalg.vecdot(coordinates, coordinates))
        return distances.clamp(min=1e-6).numpy(), variances.clamp(min=0).numpy()
