"""Token-level beam search whose beams share one encoding and one cache.

It returns what transformers 4.44 does with a length penalty of 1 and no early stopping, as vec2text asks of it.
"""

from dataclasses import dataclass, field
from operator import itemgetter

import torch

from .decoding import DROP_AT_SHARE
from .lean_t5 import HIDDEN, DecoderState, LeanT5

UNBORN_SCORE = -1e9


@dataclass
class Ranking:
    """One row's best finished sequences, by mean log-probability."""

    size: int
    entries: list[tuple[float, list[int]]] = field(default_factory=list)
    closed: bool = False

    def offer(self, log_probability: float, tokens: list[int]) -> None:
        if not self.closed:
            entries = [*self.entries, (log_probability / len(tokens), tokens)]
            self.entries = sorted(entries, key=itemgetter(0), reverse=True)[: self.size]

    def close_if_ahead_of(self, score: float) -> None:
        self.closed |= len(self.entries) == self.size and self.entries[-1][0] >= score


def _continuations(t5: LeanT5, hidden: torch.Tensor, scores: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each row's best (score, beam, token), twice as many as beams, so that enough are left if every beam ends."""
    rows, width = scores.shape
    # A beam can supply at most `width` continuations and one ending.
    tops = [x.float().log_softmax(-1).topk(min(width + 1, x.shape[1])) for x in t5.logits(hidden)]
    totals = torch.cat([top.values for top in tops]).view(rows, width, -1) + scores[..., None]
    best, places = totals.flatten(1).topk(2 * width)
    return best, places // totals.shape[2], torch.cat([top.indices for top in tops]).view(rows, -1).gather(1, places)


def _rank(
    rankings: list[Ranking], totals: torch.Tensor, ended: torch.Tensor, prefixes: torch.Tensor, end: int
) -> None:
    """Take in one step's best continuations: their [rows, width] scores, which of them end, and what they extend."""
    places = ended.nonzero(as_tuple=True)
    for row, total, prefix in zip(places[0].tolist(), totals[places].tolist(), prefixes[places].tolist(), strict=True):
        rankings[row].offer(total, [*prefix, end])
    for ranking, total in zip(rankings, totals[:, 0].tolist(), strict=True):
        ranking.close_if_ahead_of(total / (prefixes.shape[2] + 1))


def _search(t5: LeanT5, state: DecoderState, rankings: list[Ranking], width: int) -> None:
    device = state.memory_bias.device
    sequences = torch.full((len(rankings), width, 1), t5.start_id, device=device)
    scores = torch.full((len(rankings), width), UNBORN_SCORE, dtype=torch.float32, device=device)
    scores[:, 0] = 0
    distances, own_slots = sequences[..., :0], torch.full((width, width), HIDDEN, device=device).fill_diagonal_(0)
    unread = []
    for length in range(1, t5.max_tokens + 1):
        distances = torch.cat([distances + 1, own_slots.expand(len(rankings), -1, -1)], 2)
        totals, beams, tokens = _continuations(t5, t5.decode(state, sequences[..., -1], distances), scores)

        ended, rows = tokens == t5.end_id, torch.arange(len(rankings), device=device)[:, None]
        unread.append((totals[:, :width], ended[:, :width], sequences[rows, beams[:, :width], 1:]))
        if length % t5.tokens_per_read == 0 or length == t5.max_tokens:
            while unread:
                _rank(rankings, *unread.pop(0), t5.end_id)
        if not (running := [row for row, ranking in enumerate(rankings) if not ranking.closed]):
            return

        chosen = ended.byte().argsort(dim=1, stable=True)[:, :width]
        parents = rows, beams.gather(1, chosen)
        sequences = torch.cat([sequences[parents], tokens.gather(1, chosen)[..., None]], 2)
        scores, distances = totals.gather(1, chosen), distances[parents]
        if len(running) <= DROP_AT_SHARE * len(rankings):
            kept = torch.tensor(running, device=device)
            state.keep(kept)
            sequences, scores, distances = sequences[kept], scores[kept], distances[kept]
            rankings = [rankings[row] for row in running]
    for ranking, row_scores, row_sequences in zip(rankings, scores.tolist(), sequences[..., 1:].tolist(), strict=True):
        for total, sequence in zip(row_scores, row_sequences, strict=True):
            ranking.offer(total, sequence)


@torch.no_grad()
def beam_decode(t5: LeanT5, inputs: torch.Tensor, mask: torch.Tensor, width: int) -> list[list[list[int]]]:
    """Each row's `width` likeliest token sequences, best first."""
    rankings = [Ranking(width) for _ in range(len(inputs))]
    batches, states = zip(*t5.encode(inputs, mask), strict=True)
    _search(t5, DecoderState.joined(states), [rankings[row] for rows in batches for row in rows], width)
    return [[tokens for _, tokens in ranking.entries] for ranking in rankings]
