"""Greedy decoding that checks a draft in one pass, and drops finished rows."""

from collections.abc import Sequence

import torch

from ..batching import pad_ids
from .lean_t5 import HIDDEN, DecoderState, LeanT5

# Dropping rows copies the cache, so it waits until no more than this share of them still runs.
DROP_AT_SHARE = 0.75


def _likeliest(t5: LeanT5, hidden: torch.Tensor) -> torch.Tensor:
    return torch.cat([logits.max(-1).indices for logits in t5.logits(hidden)]).view(hidden.shape[:2])


def _is_running(t5: LeanT5, tokens: list[int]) -> bool:
    return tokens[-1] != t5.end_id and len(tokens) < t5.max_tokens


def _check_drafts(t5: LeanT5, state: DecoderState, drafts: Sequence[Sequence[int]]) -> list[list[int]]:
    """Each row's tokens for as long as its draft is right, and the one after."""
    device = state.memory_bias.device
    ids = pad_ids([[t5.start_id, *draft[: t5.max_tokens][:-1]] for draft in drafts], t5.start_id, device)[0]
    positions = torch.arange(ids.shape[1], device=device)
    chosen = _likeliest(t5, t5.decode(state, ids, (positions[:, None] - positions)[None])).tolist()
    rows = []
    for tokens, draft in zip(chosen, drafts, strict=True):
        last, limit = 0, min(len(draft), t5.max_tokens) - 1
        while last < limit and tokens[last] == draft[last] != t5.end_id:
            last += 1
        rows.append(tokens[: last + 1])
    return rows


def _finish(t5: LeanT5, state: DecoderState, rows: list[list[int]]) -> None:
    """Extend `rows` in place. The state's first slots hold what came before each row's last token."""
    device = state.memory_bias.device
    ids = torch.tensor([row[-1:] for row in rows], device=device)
    distances = torch.tensor([len(row) for row in rows], device=device)[:, None] - torch.arange(state.used).to(device)
    distances = distances.where(distances > 0, HIDDEN)
    running = list(range(len(rows)))
    while running:
        if len(running) <= DROP_AT_SHARE * len(rows):
            kept = torch.tensor(running, device=device)
            state.keep(kept)
            rows, ids, distances = [rows[i] for i in running], ids[kept], distances[kept]
            running = list(range(len(rows)))
        unread = []
        for _ in range(t5.tokens_per_read):
            distances = torch.nn.functional.pad(distances, (0, 1))
            unread.append(ids := _likeliest(t5, t5.decode(state, ids, distances[:, None])))
            distances += 1
        for tokens in torch.cat(unread, 1).T.tolist():
            for i in running:
                rows[i].append(tokens[i])
            running = [i for i in running if _is_running(t5, rows[i])]


@torch.no_grad()
def greedy_decode(
    t5: LeanT5, inputs: torch.Tensor, mask: torch.Tensor, drafts: Sequence[Sequence[int]] | None = None
) -> list[list[int]]:
    """Each row's tokens, with the end token unless it ran to the limit.

    `drafts` are guesses at the result. They never change it: a row is decoded from its first wrong token.
    """
    results: dict[int, list[int]] = {}
    states, unfinished = [], []
    for rows, state in t5.encode(inputs, mask):
        starts = _check_drafts(t5, state, [drafts[row] if drafts else () for row in rows])
        results.update(zip(rows, starts, strict=True))
        if running := [i for i, tokens in enumerate(starts) if _is_running(t5, tokens)]:
            if len(running) < len(rows):
                state.keep(torch.tensor(running, device=inputs.device))
            state.used = max(len(starts[i]) for i in running)
            states.append(state)
            unfinished += [starts[i] for i in running]
    if states:
        _finish(t5, DecoderState.joined(states), unfinished)
    return [results[row] for row in range(len(inputs))]
