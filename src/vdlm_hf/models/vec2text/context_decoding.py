"""Write several spans of each row side by side: greedily, by sampling or with a beam."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional as F

from .context import RECENT_TOKENS, ContextEmbeddings, SpanTokens
from .decoding import DROP_AT_SHARE
from .lean_t5 import HIDDEN, DecoderState, LeanT5

# From [count, vocabulary] logits, the row and slot of each, and their position in the span, to token ids.
Sampler = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], torch.Tensor]


class Draft(NamedTuple):
    """`ids` end in the end token. A span that was cut off at the length limit has a probability of 0."""

    ids: list[int]
    log_probability: float


def write_spans(
    t5: LeanT5,
    context: ContextEmbeddings,
    state: DecoderState,
    slot_embeddings: torch.Tensor,
    committed: Sequence[Mapping[int, Sequence[int]]],
    steps: torch.Tensor,
    wanted: torch.Tensor,
    beam_width: int = 1,
    sample: Sampler | None = None,
) -> dict[tuple[int, int], Draft]:
    """A draft for each `wanted` [row, slot]. It sees its row's `committed` spans, and none of the other drafts.

    Each hypothesis is a lane of its row, so a row's prompt and committed spans are held once for all of them.
    """
    device, width = wanted.device, beam_width
    spans = SpanTokens.from_ids(committed, t5.start_id).to(device)
    if spans.labels.numel():
        context.read_spans(t5, state, slot_embeddings, spans, steps)
    slots = (~wanted).argsort(dim=1, stable=True)[:, : int(wanted.sum(1).max())].repeat_interleave(width, 1)
    distances = spans.distances_from(slots, torch.zeros_like(slots), steps.masked_fill(wanted, int(steps.max()) + 1))
    rows, key_slots, lanes = torch.arange(len(wanted), device=device), spans.slots, slots.shape[1]
    own_key = torch.eye(lanes, dtype=torch.long, device=device).sub(1).mul(-HIDDEN)
    ids = slots.new_full((*slots.shape, RECENT_TOKENS), t5.start_id)
    ended, lengths = ~wanted.gather(1, slots), torch.zeros_like(slots)
    first_only = torch.where(torch.arange(width, device=device) == 0, 0.0, -torch.inf)
    # A beam starts from one hypothesis.
    totals = first_only.repeat(len(rows), lanes // width)
    drafts = {}
    for position in range(t5.max_tokens):
        distances = torch.cat([distances, own_key.expand(len(rows), -1, -1)], 2)
        key_slots, recent = torch.cat([key_slots, slots], 1), ids[..., -RECENT_TOKENS:].flip(2)
        hidden = context.decode(t5, state, slot_embeddings, recent, slots, key_slots, distances)
        # An ended hypothesis stays as one candidate, at no cost.
        gains, tokens = first_only.repeat(*slots.shape, 1), slots.new_zeros(*slots.shape, width)
        running = (~ended).nonzero()
        for places, logits in zip(running.split(t5.logit_rows), t5.logits(hidden[None, *running.T]), strict=True):
            (row, lane), log_probabilities = places.T, logits.float().log_softmax(-1)
            if sample:
                tokens[row, lane, 0] = sample(log_probabilities, rows[row], slots[row, lane], position)
                gains[row, lane] = log_probabilities.gather(1, tokens[row, lane])
            else:
                gains[row, lane], tokens[row, lane] = log_probabilities.topk(width)
        totals, lengths = totals[..., None] + gains, lengths + ~ended
        if position == t5.max_tokens - 1:
            totals = totals.where(ended[..., None] | (tokens == t5.end_id), -torch.inf)
        if width > 1:
            best = (totals / lengths.clamp(min=1)[..., None]).view(len(rows), -1, width**2).topk(width).indices
            best = (best + width**2 * torch.arange(lanes // width, device=device)[:, None]).flatten(1)
            totals, tokens = (part.flatten(1).gather(1, best) for part in (totals, tokens))
            ids, distances = (part.take_along_dim(best[..., None] // width, 1) for part in (ids, distances))
            ended, lengths = (part.gather(1, best // width) for part in (ended, lengths))
        totals, tokens, distances = totals.flatten(1), tokens.flatten(1), distances + 1
        ids, ended = torch.cat([ids, tokens[..., None]], 2), ended | (tokens == t5.end_id)
        done = ended.all(1) | (position == t5.max_tokens - 1)
        if int((~done).sum()) <= DROP_AT_SHARE * len(rows):
            counts = lengths - ended.long()
            leaders = (part[done, ::width].tolist() for part in (slots, ids[..., RECENT_TOKENS:], counts, totals))
            for row, *parts in zip(rows[done].tolist(), *leaders, strict=True):
                for slot, written, count, score in zip(*parts, strict=True):
                    drafts[row, slot] = Draft([*written[:count], t5.end_id], score)
            if not len(kept := (~done).nonzero()[:, 0]):
                break
            state.keep(kept)
            rows, slots, key_slots, slot_embeddings = rows[kept], slots[kept], key_slots[kept], slot_embeddings[kept]
            ids, distances, ended, lengths, totals = (
                ids[kept],
                distances[kept],
                ended[kept],
                lengths[kept],
                totals[kept],
            )
    return {(row, slot): drafts[row, slot] for row, slot in wanted.nonzero().tolist()}


def sample_tokens(
    logits: torch.Tensor, uniforms: torch.Tensor, temperature: float, top_p: float, top_k: int | None
) -> torch.Tensor:
    """One token for each of `uniforms`, by the inverse of the cumulative distribution that the filters leave."""
    if top_p == 1 and top_k is None:
        # Only a filter needs the tokens in order, and sorting them takes longer than a small decoder does.
        totals = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp().cumsum(-1)
        return torch.searchsorted(totals, uniforms[..., None] * totals[..., -1:])[..., 0]
    logits, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = ((logits - logits[..., :1]) / temperature).softmax(-1)
    before = F.pad(probabilities.cumsum(-1)[..., :-1], (1, 0))
    totals = (probabilities * (before < top_p)).cumsum(-1)
    return tokens.gather(-1, (totals < uniforms[..., None] * totals[..., -1:]).sum(-1, keepdim=True))[..., 0]
