"""The correction loop, behind both `invert` and the drop-in for vec2text."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch

from ..inversion.targets import EXACT_GAP
from .beam_decoding import beam_decode
from .decoding import greedy_decode
from .embedding import HypothesisEmbedder
from .lean_t5 import LeanT5
from .tokenization import decode_texts

Ids = tuple[int, ...]


class Candidate(NamedTuple):
    text: str
    cosine: float = math.nan
    embedding: Any = None


@dataclass
class Path:
    """One target's search. `beams` holds each step's surviving hypotheses, and `closest` the likeliest of its best."""

    beams: list[tuple[Ids, ...]] = field(default_factory=list)
    closest: list[Ids] = field(default_factory=list)
    candidates: dict[Ids, Candidate] = field(default_factory=dict)
    corrections: dict[Ids, list[Ids]] = field(default_factory=dict)

    @property
    def period(self) -> int:
        """A step depends on the target and the beam alone, so a repeated beam starts a cycle. 0 until then."""
        return len(self.beams) - 1 - self.beams.index(self.beams[-1])

    def leader(self, step: int) -> Candidate:
        """The closest survivor of a step that was run, or of any later one if the search ended in a cycle."""
        if (ahead := step - len(self.beams) + 1) > 0:
            step -= math.ceil(ahead / self.period) * self.period
        return self.candidates[self.closest[step]]

    def leaders(self) -> list[Candidate]:
        return [self.candidates[ids] for ids in self.closest]


def closest_distinct(cosines: list[float]) -> list[int]:
    """Of texts that tie, and so are one text to the embedder, only the likeliest takes a place in the beam."""
    return [cosines.index(cosine) for cosine in sorted(set(cosines), reverse=True)]


@dataclass
class Search:
    """
    Args:
        beam_width: Hypotheses that survive each step, and corrections proposed for each of them.
        first_width: Hypotheses that the hypothesizer proposes.
        batch_size: Targets searched together, and the most hypotheses corrected at once.
        first_tokens, later_tokens: The most tokens that the hypothesizer and the corrector may write.
        dtype: The precision of the T5 models' large products.
        stop_when_exact: Whether a hypothesis that matches its target ends that target's search.
        score_last: Whether the last step's hypotheses are embedded even if there is no choice between them.
        ranking: From a step's cosines, likeliest text first, to the places of those that may survive, best first.
    """

    model: Any
    embedder: HypothesisEmbedder
    num_steps: int
    beam_width: int
    first_width: int
    batch_size: int
    first_tokens: int
    later_tokens: int
    dtype: torch.dtype
    stop_when_exact: bool
    score_last: bool = True
    ranking: Callable[[list[float]], list[int]] = closest_distinct

    @cached_property
    def _hypothesizer(self) -> LeanT5:
        return LeanT5(self.model.hypothesizer.t5, self.first_tokens, self.dtype)

    @cached_property
    def _corrector(self) -> LeanT5:
        return LeanT5(self.model.corrector.t5, self.later_tokens, self.dtype)

    def run(self, targets: torch.Tensor) -> Iterator[tuple[list[int], Path]]:
        """Each distinct target's rows and search. The model must be in evaluation mode, with gradients off."""
        rows_by_target: dict[bytes, list[int]] = {}
        for row, target in enumerate(targets.cpu().numpy()):
            rows_by_target.setdefault(target.tobytes(), []).append(row)
        groups = list(rows_by_target.values())
        for start in range(0, len(groups), self.batch_size):
            batch = groups[start : start + self.batch_size]
            self.embedder.forget_if_full()
            yield from zip(batch, self._search(targets[[rows[0] for rows in batch]]), strict=True)

    def _search(self, targets: torch.Tensor) -> list[Path]:
        paths = [Path() for _ in range(len(targets))]
        parts = map(self.model.hypothesizer, targets.split(self._rows_at_once(self.first_width)))
        first = (_decode(self._hypothesizer, inputs, mask, self.first_width) for inputs, mask in parts)
        proposals = dict(enumerate(chain.from_iterable(first)))
        projected = None
        for step in range(self.num_steps + 1):
            last = step == self.num_steps
            self._score(paths, targets, proposals, embed=self.score_last or self.beam_width > 1 or not last)
            running = [row for row, ids in proposals.items() if self._advance(paths[row], ids)]
            if last or not running:
                break
            projected = self.model.corrector.target(targets) if projected is None else projected
            self._correct(paths, targets, projected, running)
            proposals = {
                row: [ids for parent in paths[row].beams[-1] for ids in paths[row].corrections[parent]]
                for row in running
            }
        return paths

    def _score(self, paths: list[Path], targets: torch.Tensor, proposals: dict[int, list[Ids]], embed: bool) -> None:
        pairs = dict.fromkeys((row, ids) for row, proposed in proposals.items() for ids in proposed)
        if not (new := [(row, ids) for row, ids in pairs if ids not in paths[row].candidates]):
            return
        texts = decode_texts(self.model.tokenizer, [ids for _, ids in new])
        candidates: Iterable[Candidate] = map(Candidate, texts)
        if embed:
            embeddings = self.embedder(texts)
            cosines = torch.cosine_similarity(embeddings, targets[[row for row, _ in new]])
            candidates = map(Candidate, texts, cosines.tolist(), embeddings)
        for (row, ids), candidate in zip(new, candidates, strict=True):
            paths[row].candidates[ids] = candidate

    def _advance(self, path: Path, proposed: list[Ids]) -> bool:
        """Keep the closest distinct proposals, and say whether another step could find anything new."""
        cosines = [path.candidates[ids].cosine for ids in proposed]
        path.beams.append(tuple(dict.fromkeys(proposed[place] for place in self.ranking(cosines)))[: self.beam_width])
        path.closest.append(proposed[cosines.index(max(cosines))])
        return not path.period and not (self.stop_when_exact and max(cosines) >= 1 - EXACT_GAP)

    def _correct(self, paths: list[Path], targets: torch.Tensor, projected: torch.Tensor, running: list[int]) -> None:
        """Correct the survivors that have not been corrected before."""
        jobs = [(row, ids) for row in running for ids in paths[row].beams[-1] if ids not in paths[row].corrections]
        jobs.sort(key=lambda job: len(job[1]))
        count = math.ceil(len(jobs) / self._rows_at_once(self.beam_width))
        for batch in (jobs[len(jobs) * i // count : len(jobs) * (i + 1) // count] for i in range(count)):
            rows, parents = [row for row, _ in batch], [ids for _, ids in batch]
            latents = torch.stack([paths[row].candidates[ids].embedding for row, ids in batch])
            inputs, mask = self.model.corrector(targets[rows], latents, self.model.pad(parents), projected[rows])
            results = _decode(self._corrector, inputs, mask, self.beam_width, drafts=parents)
            for (row, parent), children in zip(batch, results, strict=True):
                paths[row].corrections[parent] = children

    def _rows_at_once(self, width: int) -> int:
        # A CPU gains nothing from more sequences than a batch, and each beam takes memory.
        return max(1, self.batch_size // width) if self.model.device.type == "cpu" else self.batch_size


def _decode(
    t5: LeanT5, inputs: torch.Tensor, mask: torch.Tensor, width: int, drafts: list[Ids] | None = None
) -> list[list[Ids]]:
    """Each row's `width` likeliest texts."""
    if width == 1:
        return [[tuple(ids)] for ids in greedy_decode(t5, inputs, mask, drafts)]
    return [[tuple(ids) for ids in beams] for beams in beam_decode(t5, inputs, mask, width)]
