"""The hypothesizer's T5, writing each span from its latent, the prompt and the spans committed before it.

The T5's encoder reads the prompt. Its decoder holds a row's spans end to end, and a span attends to those of earlier
steps. So one pass trains every span of a row, and a left-to-right order is the T5's usual way of writing.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..attention import additive_mask
from ..batching import IGNORED, batches_by_length, padded_size
from ..positions import end_positions, neighbour_layer, position_layer, with_neighbours
from .configuration import Vec2TextConfig
from .lean_t5 import HIDDEN, DecoderState, LeanT5

# Each decoder input mixes this many of its span's latest tokens, so that copying needs no layer to find them.
RECENT_TOKENS = 4
# Slots are told apart up to this distance, from one another and from the plan's ends.
SLOT_RANGE = 32
# The tokens that a slot between two spans counts as. Its true length is unknown while it is masked.
TOKENS_PER_SLOT = 16
# The encoder reads a long prompt in windows, as Fusion-in-Decoder does, so its cost is linear.
PROMPT_WINDOW = 512
TOKENS_READ_TOGETHER = 4096


class SpanTokens(NamedTuple):
    """Each row's spans end to end. All but `recent` are [rows, tokens].

    Args:
        labels: The token to write at each position, or -100 at padding.
        recent: [rows, tokens, RECENT_TOKENS], the span's tokens before it, latest first.
        slots, positions: The span's slot, and the position within the span.
        remaining: The span's positions from this one on. 0 at padding.
    """

    labels: torch.Tensor
    recent: torch.Tensor
    slots: torch.Tensor
    positions: torch.Tensor
    remaining: torch.Tensor

    @classmethod
    def from_ids(cls, rows: Sequence[Mapping[int, Sequence[int]]], start_id: int) -> Self:
        """`rows` map slots to their spans' ids, end token included."""
        totals = np.array([sum(map(len, row.values())) for row in rows])
        real = np.arange(padded_size(int(totals.max()))) < totals[:, None]
        lengths = np.array([len(ids) for row in rows for ids in row.values()], dtype=np.int64)
        labels, (slots, positions, remaining) = np.full(real.shape, IGNORED), np.zeros((3, *real.shape), np.int64)
        labels[real] = [token for row in rows for ids in row.values() for token in ids]
        slots[real] = np.repeat([slot for row in rows for slot in row], lengths)
        remaining[real] = np.repeat(lengths.cumsum(), lengths) - np.arange(lengths.sum())
        positions[real] = np.repeat(lengths, lengths) - remaining[real]
        earlier = [np.where(positions > back, np.roll(labels, back + 1, 1), start_id) for back in range(RECENT_TOKENS)]
        return cls(*map(torch.from_numpy, (labels, np.stack(earlier, -1), slots, positions, remaining)))

    def to(self, device: torch.device) -> "SpanTokens":
        return SpanTokens(*(part.to(device) for part in self))

    def distances_from(self, slots: torch.Tensor, positions: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        """[rows, queries, tokens]: how far back each token lies for queries at `slots` and `positions`.

        `steps`, [rows, slots], says when each span is written. What a query may not see has a negative distance.
        """
        slots_apart = (slots[..., None] - self.slots[:, None]).abs()
        across = self.remaining[:, None] + (slots_apart - 1) * TOKENS_PER_SLOT
        distances = positions[..., None] + torch.where(slots_apart == 0, -self.positions[:, None], across)
        earlier = steps.gather(1, self.slots)[:, None] < steps.gather(1, slots)[..., None]
        return distances.where((earlier | (slots_apart == 0)) & (self.remaining > 0)[:, None], HIDDEN)


class ContextEmbeddings(nn.Module):
    """What a T5 needs beyond its own weights to write a span in its context."""

    scale: torch.Tensor
    trust: torch.Tensor

    def __init__(self, config: Vec2TextConfig) -> None:
        super().__init__()
        width, heads = config.hypothesizer_config.d_model, config.hypothesizer_config.num_heads
        self.continuation_id = config.continuation_token_id
        # The size of the token embeddings, which in a pretrained T5 is far from 1.
        self.register_buffer("scale", torch.ones(()))
        # The share of a planner's accuracy that holds on new prompts. Its predictions are shrunk by this factor.
        self.register_buffer("trust", torch.ones(()))
        self.from_start, self.from_end = position_layer(width), position_layer(width)
        self.neighbours = neighbour_layer(width)
        self.up_proj = nn.Linear(config.encoder_config.output_size, 2 * width)
        self.out_proj = nn.Linear(2 * width, width, bias=False)
        self.recent = nn.Embedding(RECENT_TOKENS - 1, width)
        self.slots_before, self.slots_after = nn.Embedding(SLOT_RANGE, width), nn.Embedding(SLOT_RANGE, width)
        self.slot_bias = nn.Embedding(2 * SLOT_RANGE + 1, heads)

    @torch.no_grad()
    def initialize(self, token_table: torch.Tensor, is_trained: bool) -> None:
        """Beside a trained T5 they start by changing nothing."""
        self.scale.copy_(token_table.std())
        for layer in (self.neighbours, self.recent, self.slots_before, self.slots_after):
            layer.weight.normal_(std=0.0 if is_trained else 0.3)
        for linear in (self.from_start, self.from_end, self.out_proj):
            linear.weight.mul_(0.0 if is_trained else 0.5)
        self.slot_bias.weight.zero_()

    def read_prompts(self, t5: LeanT5, ids: torch.Tensor, mask: torch.Tensor) -> DecoderState:
        """The state from which to write the rows' spans, given their prompts' right-padded ids."""
        windows = -(-ids.shape[1] // PROMPT_WINDOW)
        # Windows end at fixed places, so a prompt is read alike in any batch.
        padding = (0, windows * padded_size(min(ids.shape[1], PROMPT_WINDOW)) - ids.shape[1])
        ids, mask = F.pad(ids, padding), F.pad(mask, padding)
        tokens = with_neighbours(self.neighbours, t5.embed(ids) * mask[..., None])
        from_start, from_end = end_positions(self.from_start, self.from_end, mask, self.scale.dtype)
        inputs = (tokens + self.scale * (from_start + from_end)).unflatten(1, (windows, -1)).flatten(0, 1)
        # A window of padding alone attends to its first position, since it must attend to something.
        readable = mask.reshape(inputs.shape[:2]) | (torch.arange(inputs.shape[1], device=ids.device) == 0)
        hidden = t5.run_encoder(inputs, additive_mask(readable))
        return t5.state_for(hidden.reshape(*ids.shape, -1), additive_mask(mask))

    def embed_slots(self, latents: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """[rows, slots, width], added at every position of a slot's span. `lengths` are the plans'."""
        before = torch.arange(latents.shape[1], device=latents.device)
        before, after = (count.clamp(0, SLOT_RANGE - 1) for count in (before, lengths[:, None] - 1 - before))
        content = self.out_proj(F.gelu(self.up_proj(latents.to(self.scale.dtype))))
        return self.scale * (content + self.slots_before(before) + self.slots_after(after))

    def decode(
        self,
        t5: LeanT5,
        state: DecoderState,
        slot_embeddings: torch.Tensor,
        recent: torch.Tensor,
        slots: torch.Tensor,
        key_slots: torch.Tensor,
        distances: torch.Tensor,
    ) -> torch.Tensor:
        """Last hidden states of new positions in `slots`. `key_slots` are those of all positions, the new last."""
        if self.continuation_id is not None:
            recent = recent.masked_fill((recent == t5.start_id) & (slots[..., None] > 0), self.continuation_id)
        tokens = t5.embed(recent)
        inputs = tokens[:, :, 0] + (tokens[:, :, 1:] * self.recent.weight).sum(2)
        inputs = inputs + slot_embeddings.take_along_dim(slots[..., None], 1)
        offsets = (slots[..., None] - key_slots[:, None]).clamp(-SLOT_RANGE, SLOT_RANGE) + SLOT_RANGE
        return t5.run_decoder(state, inputs, distances, self.slot_bias(offsets).permute(0, 3, 1, 2))

    def read_spans(
        self, t5: LeanT5, state: DecoderState, slot_embeddings: torch.Tensor, spans: SpanTokens, steps: torch.Tensor
    ) -> torch.Tensor:
        """Teacher-force `spans`, which are written at `steps`, [rows, slots]."""
        distances = spans.distances_from(spans.slots, spans.positions, steps)
        # Every position sees itself, padding too.
        distances.diagonal(dim1=1, dim2=2).zero_()
        return self.decode(t5, state, slot_embeddings, spans.recent, spans.slots, spans.slots, distances)

    def forward(
        self,
        t5: LeanT5,
        prompt_ids: torch.Tensor,
        prompt_mask: torch.Tensor,
        spans: SpanTokens,
        latents: torch.Tensor,
        steps: torch.Tensor,
    ) -> torch.Tensor:
        """[tokens, vocabulary] logits for the labels of whole plans, without their padding."""
        real, slot_embeddings = spans.remaining > 0, self.embed_slots(latents, spans.slots.amax(1) + 1)
        read, written = prompt_mask.sum(1).tolist(), real.sum(1).tolist()
        totals, parts, places = [a + b for a, b in zip(read, written, strict=True)], [], []
        # Attention grows with the square of the padded length, so a row far longer than the others goes apart.
        for group in batches_by_length(totals, max(2 * sum(totals), TOKENS_READ_TOGETHER)):
            rows = sorted(group)
            prompt, width = max(read[row] for row in rows), padded_size(max(written[row] for row in rows))
            state = self.read_prompts(t5, prompt_ids[rows, :prompt], prompt_mask[rows, :prompt])
            own = SpanTokens(*(part[rows, :width] for part in spans))
            parts.append(self.read_spans(t5, state, slot_embeddings[rows], own, steps[rows])[own.remaining > 0])
            places.append(np.repeat(rows, [written[row] for row in rows]))
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts)[np.concatenate(places).argsort(kind="stable")]
        return t5.lm_head(F.pad(hidden, (0, 0, 0, padded_size(len(hidden), 64) - len(hidden))))[: len(hidden)].float()
