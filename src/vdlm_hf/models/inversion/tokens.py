"""Which tokens a text may lack, by its residual's likeness to the atoms and by gradients through the encoder."""

import numpy as np
import torch
from torch.nn import functional as F

from .atoms import Atoms
from .oracle import Oracle
from .vocabulary import Ids

# Scores are in standard deviations. This is what a token loses for each nat of rarity, and for each recent try.
RARITY_WEIGHT, TRY_WEIGHT, FORGETTING = 0.35, 0.4, 0.95
PER_RESIDUAL, COMMON_PER_ROUND = 3, 6
# Gradients rank only the tokens most like the target, and the common ones.
SHORTLIST, SUBSTITUTIONS, PER_PLACE = 4000, 3, 4


class TokenScores:
    """What all rows share."""

    def __init__(self, oracle: Oracle, atoms: Atoms) -> None:
        self.atoms, self.vocabulary = atoms, oracle.vocabulary
        self.prior = -RARITY_WEIGHT * torch.from_numpy(self.vocabulary.ranks).log()
        table = oracle.token_table[: self.vocabulary.size].float().cpu()
        self.table = table - table[self.vocabulary.usable].mean(0)

    def likeness(self, directions: torch.Tensor) -> torch.Tensor:
        """[..., vocabulary] scores for [..., size] whitened `directions`."""
        return self.atoms.dimensions**0.5 * directions @ self.atoms.directions.T + self.prior


class TokenPicker:
    """One row's choice of tokens. Those that were tried lately give way to others."""

    def __init__(self, scores: TokenScores, rng: np.random.Generator) -> None:
        self.scores, self.rng = scores, rng
        self.tries = torch.zeros(len(scores.prior))
        self.shortlist = torch.from_numpy(scores.vocabulary.common)

    def note(self, tokens: set[int]) -> None:
        self.tries *= FORGETTING
        self.tries[list(tokens)] += 1

    def pick(self, likeness: torch.Tensor) -> set[int]:
        """From the `likeness` of each residual. The last of them is the target itself."""
        scores, vocabulary = self.scores, self.scores.vocabulary
        if len(self.shortlist) == len(vocabulary.common):
            self.shortlist = (likeness[-1] + scores.prior).topk(min(SHORTLIST, len(vocabulary.usable))).indices
        fresh, picked = likeness[:-1] - TRY_WEIGHT * self.tries, set()
        for values, tokens in zip(*fresh.topk(min(32, len(vocabulary.usable))), strict=True):
            picked |= self._draw(tokens.numpy(), values, PER_RESIDUAL, temperature=0.3)
        # An atom says little about a function word, so those are drawn mostly by their frequency.
        values = fresh[:, vocabulary.common].mean(0) + 2 * scores.prior[vocabulary.common]
        return picked | self._draw(vocabulary.common, values, COMMON_PER_ROUND, temperature=0.7)

    def _draw(self, tokens: np.ndarray, values: torch.Tensor, count: int, temperature: float) -> set[int]:
        noisy = values.numpy() + temperature * self.rng.gumbel(size=len(tokens))
        return set(tokens[noisy.argsort()[-count:]].tolist())

    def substitutions(self, text: Ids, gradients: torch.Tensor, taken: set[Ids]) -> dict[Ids, int]:
        """Edited texts with their new tokens: those whose input embeddings lie most nearly along the gradient.

        This finds the inflections and near synonyms that atoms confuse.
        """
        old, new, gradients = self.scores.table[list(text)], self.scores.table[self.shortlist], F.normalize(gradients)
        along, overlaps = (torch.cat([gradients, old]) @ new.T).split(len(text))
        squares = torch.linalg.vecdot(new, new)
        steps = (squares + old.square().sum(1, keepdim=True) - 2 * overlaps).clamp(min=1e-3 * float(squares.mean()))
        slopes = (along - (gradients * old).sum(1, keepdim=True)) * (2 * squares.mean() / steps).sqrt()
        bonus = (self.scores.prior - TRY_WEIGHT * self.tries)[self.shortlist]
        values, columns = (slopes / along.std().clamp(min=1e-12) + bonus).topk(min(PER_PLACE, len(new)))
        found: dict[int, tuple[Ids, int]] = {}
        for index in values.flatten().argsort(descending=True).tolist():
            place, token = index // values.shape[1], int(self.shortlist[columns.flatten()[index]])
            if (edited := (*text[:place], token, *text[place + 1 :])) not in taken:
                found.setdefault(place, (edited, token))
            if len(found) == SUBSTITUTIONS:
                break
        return dict(found.values())
