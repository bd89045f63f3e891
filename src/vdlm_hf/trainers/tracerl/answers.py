"""Score a plan's final latent against the right answer and its rivals."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from ...models.batching import pad_ids
from ...models.encoder.tokenization import excerpt

MOST_RIVALS = 24
LAST_NUMBER = re.compile(r"\d{1,15}(?=\D*$)")
# A text this close is the answer under another spelling, as far as the encoder can tell.
SAME_COSINE = 0.9999
TEMPERATURE = 0.1
ALIKE_COSINE, ALIKE_CENTRE_GAP = 0.75, 0.15


class UnlikeAnswersError(ValueError):
    """The answers are not worded like a planner's final spans."""


class AnswerScores(NamedTuple):
    """`hits` are the paper's 0 or 1. `closeness` is smooth: log p(answer) among the candidates, less squared error."""

    hits: torch.Tensor
    closeness: torch.Tensor


def numeric_near_misses(answer: str) -> list[str]:
    if not (number := LAST_NUMBER.search(answer)):
        return []
    others = (int(number[0]) + change for change in (-2, -1, 1, 2))
    return [f"{answer[: number.start()]}{other}{answer[number.end() :]}" for other in others if other >= 0]


class AnswerKey:
    """Each row's candidates, the right one first: its choices, or else the closest other answers and near misses."""

    def __init__(self, answers: Sequence[str], choices: Sequence[Sequence[str] | None], embed: Any) -> None:
        open_answers = dict.fromkeys(answer for answer, offered in zip(answers, choices, strict=True) if not offered)
        pool = [*open_answers, *(miss for answer in open_answers for miss in numeric_near_misses(answer))]
        texts = [*pool, *answers, *(choice for offered in choices for choice in offered or ())]
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        self.answers, self.latents = list(answers), embed(list(places))
        self.units = F.normalize(self.latents, dim=1)
        rivals = _closest(self.units[: len(set(pool))], len(open_answers))
        rows = [
            [places[answer], *([places[c] for c in offered if c != answer] if offered else rivals[places[answer]])]
            for answer, offered in zip(answers, choices, strict=True)
        ]
        self.candidates, self.is_candidate = pad_ids(rows, 0, self.latents.device)
        self.is_open = torch.tensor([not offered for offered in choices], device=self.latents.device)
        self.scale = float(self.latents.square().mean().sqrt())

    def cosines(self, rows: Any, finals: torch.Tensor) -> torch.Tensor:
        """[rows, candidates], and -inf where a row has fewer."""
        cosines = (self.units[self.candidates[rows]] @ F.normalize(finals, dim=1)[..., None])[..., 0]
        return cosines.masked_fill(~self.is_candidate[rows], -torch.inf)

    def score(self, rows: Any, finals: torch.Tensor, threshold: float) -> AnswerScores:
        cosines = self.cosines(rows, finals)
        hits = (cosines.argmax(1) == 0) & ((cosines[:, 0] >= threshold) | ~self.is_open[rows])
        error = (finals - self.latents[self.candidates[rows, 0]]).square().mean(1) / self.scale**2
        return AnswerScores(hits.float(), TEMPERATURE * (cosines / TEMPERATURE).log_softmax(1)[:, 0] - error)

    def calibrated_threshold(self, rows: Any, finals: torch.Tensor) -> float:
        """How close the planner's final latents usually come to their nearest miss. An answer must do better."""
        ranked = F.pad(self.cosines(rows, finals), (0, 1), value=-torch.inf).topk(2).values
        misses = ranked[:, 1][ranked[:, 1].isfinite()]
        return float(misses.median() if len(misses) else ranked[:, 0].median() / 2)

    def require_likeness(self, rows: Any, finals: torch.Tensor) -> None:
        """Answers are like the final spans if those land on some candidate, or at least share the answers' centre."""
        errors = finals - self.latents[self.candidates[rows, 0]]
        # With few rows, a weak planner's scatter alone would set the two centres apart.
        scatter = errors.var(0, correction=0) / max(len(errors) - 1, 1)
        gap = (errors.mean(0).square() - scatter).mean() / self.scale**2
        if self.cosines(rows, finals).amax(1).median() < ALIKE_COSINE and gap > ALIKE_CENTRE_GAP:
            raise UnlikeAnswersError(
                f"The answers, such as {excerpt(self.answers[rows[0]])}, look nothing like this planner's final "
                "spans. Word them as it does with --answer_template, as in 'The answer is {}.', or fine-tune it first."
            )

    def directions(self, count: int) -> torch.Tensor:
        """[size, at most count]: the orthonormal directions along which the candidates differ most."""
        centred = self.latents - self.latents.mean(0)
        # Apple's GPUs have no `eigh`.
        directions = torch.linalg.eigh((centred.T @ centred).cpu()).eigenvectors.to(centred.device)
        return directions[:, -min(count, max(len(centred) - 1, 1)) :]


def _closest(units: torch.Tensor, count: int) -> list[list[int]]:
    """For each of the first `count` unit vectors, the closest that can be told apart from it."""
    closest = []
    for chunk in units[:count].split(1024):
        cosines = chunk @ units.T
        best = cosines.masked_fill(cosines > SAME_COSINE, -torch.inf).topk(min(MOST_RIVALS, len(units)))
        counts = best.values.isfinite().sum(1).tolist()
        closest += [row[:kept] for row, kept in zip(best.indices.tolist(), counts, strict=True)]
    return closest
