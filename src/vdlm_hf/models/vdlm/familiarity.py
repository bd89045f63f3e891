"""Whether a prompt is like those that a planner was trained on. A network is often sure of itself on others."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

BUCKETS, MOST_COUNTED = 1 << 17, 64
# A prompt is fully familiar while at least this share of training prompts are as unusual.
USUAL_SHARE = 0.02
# Each way of being unusual leaves this much, so that the model's own probabilities still rank unusual prompts.
FLOOR = 0.2


def _features(ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Hash buckets of a prompt's distinct tokens, and of its distinct pairs of adjacent tokens."""
    tokens = np.array([-1, *ids, -1], dtype=np.int64) + 1
    pairs = (tokens[:-1] * 1_000_003 + tokens[1:]) * 40_503 % 2_147_483_647
    return np.unique(tokens % BUCKETS), np.unique(pairs % BUCKETS)


def _length_class(ids: Sequence[int]) -> int:
    """Classes are a sixth wide."""
    return min(int(4.5 * np.log2(1 + len(ids))), MOST_COUNTED)


class PromptFamiliarity(nn.Module):
    """Compares a prompt's numbers of new tokens and of new pairs, and its length, with those of training prompts.

    A training prompt's own numbers are counted as if it had been left out. So where every prompt brings new names,
    new names are familiar.
    """

    seen: torch.Tensor
    histograms: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("seen", torch.zeros(2, BUCKETS, dtype=torch.bool))
        # Training prompts by their new tokens, new pairs and length class.
        self.register_buffer("histograms", torch.zeros(3, MOST_COUNTED + 1, dtype=torch.long))

    def fit(self, prompts: Sequence[Sequence[int]]) -> None:
        """Add distinct prompts, as the encoder's ids."""
        counts = 2 * self.seen.cpu().numpy().astype(np.int64)
        for ids in prompts:
            for table, buckets in zip(counts, _features(ids), strict=True):
                table[buckets] += 1
        for histogram, values in zip(self.histograms, self._measure(prompts, counts > 1).T, strict=True):
            histogram += values.bincount(minlength=MOST_COUNTED + 1).to(histogram.device)
        self.seen.copy_(torch.from_numpy(counts > 0))

    @staticmethod
    def _measure(prompts: Sequence[Sequence[int]], seen: np.ndarray) -> torch.Tensor:
        rows = [
            [*((~table[new]).sum() for table, new in zip(seen, _features(ids), strict=True)), _length_class(ids)]
            for ids in prompts
        ]
        return torch.tensor(rows, dtype=torch.long).view(-1, 3).clamp(max=MOST_COUNTED)

    def forward(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        """[prompts] factors up to 1, on the CPU."""
        histograms, values = self.histograms.cpu(), self._measure(prompts, self.seen.cpu().numpy())
        if not histograms.any():
            return torch.ones(len(prompts))
        shares = histograms / histograms.sum(1, keepdim=True)
        tails = shares.flip(1).cumsum(1).flip(1)
        tails[2] = tails[2].minimum(shares[2].cumsum(0))
        return (FLOOR + (1 - FLOOR) * (tails.gather(1, values.T) / USUAL_SHARE).clamp(max=1)).prod(0)
