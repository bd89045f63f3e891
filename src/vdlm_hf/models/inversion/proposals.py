"""Which of a text's many edits are worth an encoder call."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .edits import DELETE, INSERT, REORDER, SUBSTITUTE, Edits, edits_of
from .surrogate import Surrogate
from .vocabulary import Ids


class Policy(NamedTuple):
    """Take `quota` texts, up to `depth` edits of these `kinds` away.

    A text's loss is its predicted distance plus `caution` times the prediction's variance. With little caution, a pair
    of tokens that has never been tried beats one that is known to be wrong, which is how word order is found.
    """

    quota: int
    caution: float
    depth: int = 1
    kinds: tuple[int, ...] = (REORDER, DELETE, INSERT, SUBSTITUTE)


POLICIES = (
    Policy(2, caution=2.0),
    Policy(2, caution=1.0, kinds=(INSERT, SUBSTITUTE)),
    Policy(2, caution=0.5, kinds=(REORDER,)),
    Policy(4, caution=0.1, depth=4),
)
# The first texts are built from nothing, a token at a time.
FIRST_POLICIES = (Policy(6, caution=0.1, depth=7), Policy(2, caution=2.0))
# The surrogate takes a needless word for a needed one more often than it errs otherwise.
STALLED_POLICIES = (*POLICIES, Policy(2, caution=2.0, kinds=(DELETE,)))
KEPT_PER_EDIT, JITTER = 3, 0.01


class Forecast(NamedTuple):
    edits: Edits
    distances: np.ndarray
    variances: np.ndarray
    penalties: np.ndarray


class Proposer:
    """One round's choice of texts.

    Args:
        tokens: Those that an edit may bring in.
        taken: Texts that are not to be proposed.
        prior_weight: What a nat of the prior is worth in the logarithm of a distance.
        limit: The most tokens in a text.
    """

    def __init__(
        self,
        surrogate: Surrogate,
        tokens: list[int],
        taken: Collection[Ids],
        prior_weight: float,
        limit: int,
        rng: np.random.Generator,
    ) -> None:
        self.surrogate, self.vocabulary, self.tokens = surrogate, surrogate.kernel.vocabulary, tokens
        self.taken, self.prior_weight, self.limit, self.rng = taken, prior_weight, limit, rng
        self._forecasts: dict[Ids, Forecast] = {}

    def propose(self, parent: Ids, policies: tuple[Policy, ...], first: list[Ids]) -> list[Ids]:
        """`first`, then what each policy finds by descending the surrogate from `parent`."""
        chosen = list(first)
        for policy in policies:
            losses: dict[Ids, float] = {}
            visited = [parent]
            for _ in range(policy.depth):
                losses |= self._best_edits(visited[-1], policy, chosen)
                if not (ahead := [text for text in losses if text not in visited]):
                    break
                visited.append(min(ahead, key=losses.__getitem__))
            chosen += sorted(losses, key=losses.__getitem__)[: policy.quota]
        return chosen

    def _best_edits(self, text: Ids, policy: Policy, chosen: list[Ids]) -> dict[Ids, float]:
        """No two of them bring in the same token, so that one promising token does not fill the round."""
        edits, distances, variances, penalties = self._forecast(text)
        losses = np.log(distances + policy.caution * variances) + penalties
        losses += JITTER * self.rng.standard_normal(len(losses))
        order, best, brought = losses.argsort(), {}, set()
        for index in order[np.isin(edits.kinds[order], policy.kinds)].tolist():
            if (token := edits.tokens[index]) >= 0 and token in brought:
                continue
            if (edited := self.vocabulary.text(edits.rows[index])) not in self.taken and edited not in chosen:
                best[edited] = float(losses[index])
                brought.add(token)
                if len(best) == KEPT_PER_EDIT:
                    break
        return best

    def _forecast(self, text: Ids) -> Forecast:
        if text not in self._forecasts:
            edits = edits_of(text, self.tokens, self.vocabulary, self.limit, self.rng)
            repeats = self.vocabulary.repeats(edits.rows)
            penalties = self.prior_weight * self.vocabulary.surprise(edits.rows, repeats)
            self._forecasts[text] = Forecast(edits, *self.surrogate.predict(edits.rows, repeats), penalties)
        return self._forecasts[text]
