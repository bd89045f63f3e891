"""The search for one target: what has been encoded, and what to encode next."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from .proposals import FIRST_POLICIES, POLICIES, STALLED_POLICIES, Proposer
from .surrogate import Metric, StringKernel, Surrogate
from .targets import Targets
from .tokens import TokenPicker, TokenScores
from .vocabulary import Ids

# The surrogate learns from the best and the latest texts. No others are kept, so a round's cost stays flat.
BEST_TEXTS, LATEST_TEXTS = 128, 96
# A parent's loss rises by this much whenever it is edited, so that the search leaves a local minimum.
REVISIT_PENALTY = 0.1
# Over the number of dimensions, what a nat of the prior is worth in the logarithm of a distance.
PRIOR_WEIGHT = 5.5
# The metric is fitted from this many texts on. It keeps more of the plain distance while the best text is far off.
METRIC_TEXTS, METRIC_SHRINKAGE, METRIC_FLOOR = 20, 0.7, 0.4
RIDGE, TARGET_SHARE = 0.3, 0.4
RECALLED_TOKENS = 3


class RowSearch:
    """Best-first search over edits of token ids.

    Most edits move an embedding along the same few directions, which reweigh the words that it already has. Distances
    are measured in a metric that discounts those, or wrong words would be added to tune the weights of right ones.

    Attributes:
        texts, vectors: The texts that are remembered, oldest first, and what the encoder made of them.
        losses: Each one's log distance to the target, plus its cost under the prior.
    """

    def __init__(self, kernel: StringKernel, scores: TokenScores, limit: int) -> None:
        self.kernel, self.atoms, self.limit, self.rng = kernel, scores.atoms, limit, np.random.default_rng(0)
        self.picker, self.prior_weight = TokenPicker(scores, self.rng), PRIOR_WEIGHT / self.atoms.dimensions
        self.texts: list[Ids] = []
        self.seen: set[Ids] = set()
        self.vectors = self._points = torch.zeros(0, len(self.atoms.mean))
        self.losses = self._penalties = self._visits = np.zeros(0)
        self._metric, self._parent = Metric(self._points), 0
        self.calls = 0

    @property
    def parent(self) -> Ids:
        return self.texts[self._parent] if self.texts else ()

    def record(self, texts: Sequence[Ids], vectors: torch.Tensor) -> None:
        vocabulary = self.kernel.vocabulary
        rows = vocabulary.matrix(texts)
        self.texts += texts
        self.seen.update(texts)
        self.vectors = torch.cat([self.vectors, vectors])
        self._points = torch.cat([self._points, self.atoms.whiten(vectors)])
        penalties = self.prior_weight * vocabulary.surprise(rows, vocabulary.repeats(rows))
        self._penalties, self._visits = np.append(self._penalties, penalties), np.pad(self._visits, (0, len(texts)))
        self.calls += len(texts)

    def best(self, targets: Targets, row: int) -> tuple[int, bool]:
        """The place of the text that matches the row's target, or else of the one with the least loss, and which."""
        distances = self._metric.squared_norms(self._points - self.atoms.whiten(targets.vectors[row]))
        self.losses = distances.clamp(min=1e-9).log().numpy() + self._penalties
        matching = np.flatnonzero(targets.matches([row], self.vectors).numpy())
        if len(matching):
            return int(matching[distances.numpy()[matching].argmin()]), True
        return int(self.losses.argmin()), False

    def aim(self, target: torch.Tensor) -> None:
        """After `best`, forget the worst texts, and choose the one to edit next."""
        self._target = self.atoms.whiten(target)
        if not self.texts:
            return
        kept = np.union1d(self.losses.argsort()[:BEST_TEXTS], np.arange(len(self.texts))[-LATEST_TEXTS:])
        self.texts, self.vectors, self._points = [self.texts[i] for i in kept], self.vectors[kept], self._points[kept]
        self.losses, self._penalties, self._visits = self.losses[kept], self._penalties[kept], self._visits[kept]
        self._parent = int((self.losses + REVISIT_PENALTY * self._visits).argmin())
        self._visits[self._parent] += 1

    def ascent(self) -> torch.Tensor:
        """The direction in which the parent's whitened point should move."""
        return self._metric(self._target - self._points[self._parent])

    def residuals(self) -> torch.Tensor:
        """Directions to look for tokens in: what no mixture of the texts explains, `ascent`, and the target."""
        if not self.texts:
            return self._target.expand(3, -1)
        points, ridge = self._points, RIDGE * self._gap() + 1e-4
        weights = torch.linalg.solve(points @ points.T + ridge * torch.eye(len(points)), points @ self._target)
        residuals = F.normalize(torch.stack([self._target - weights @ points, self.ascent()]))
        return torch.cat([residuals + TARGET_SHARE * self._target, self._target[None]])

    def propose(self, likeness: torch.Tensor, gradients: torch.Tensor | None) -> list[Ids]:
        """Texts to encode, given the `likeness` of tokens to the `residuals`, and `gradients` along the `ascent`."""
        parent, picked = self.parent, self.picker.pick(likeness)
        substituted = {} if gradients is None else self.picker.substitutions(parent, gradients, self.seen)
        tokens = sorted(picked | set(list(substituted.values())[:2]) | self._recalled_tokens())
        known = sorted({*tokens, *parent})
        surrogate = Surrogate(self.kernel, self.texts, self._points, known, self.atoms.directions)
        if len(self.texts) >= METRIC_TEXTS:
            strength = self.atoms.dimensions / METRIC_SHRINKAGE * min(1, len(self.texts) / 100)
            self._metric = Metric.against(surrogate.innovations, strength, METRIC_FLOOR * self._gap() ** 0.5)
        surrogate.aim(self._target, self._metric)
        is_stalled = bool(self.texts) and self._visits[self.losses.argmin()] > 1
        policies = STALLED_POLICIES if is_stalled else POLICIES if parent else FIRST_POLICIES
        proposer = Proposer(surrogate, tokens, self.seen, self.prior_weight, self.limit, self.rng)
        texts = proposer.propose(parent, policies, list(substituted))
        self.picker.note({token for text in texts for token in text} - set(parent))
        return texts

    def _gap(self) -> float:
        return float((self._points[self.losses.argmin()] - self._target).square().sum())

    def _recalled_tokens(self) -> set[int]:
        """A few that other good texts have. The residuals no longer point to what has been tried."""
        others = dict.fromkeys(t for i in self.losses.argsort()[:40] for t in self.texts[i] if t not in self.parent)
        return set(self.rng.permutation(list(others)[:10])[:RECALLED_TOKENS].tolist())
