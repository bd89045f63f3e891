"""Greedy T5 decoding that drops finished rows, and checks a draft in one pass."""

from typing import Any

import torch
from torch.nn import functional as F

from ..attention import additive_mask, attend
from ..batching import length_mask

CACHE_BLOCK = 16


def output_scale(config: Any) -> float:
    """The first T5 models scale their last hidden state. T5 1.1 and its descendants do not."""
    scaled = config.model_type != "mt5" and getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    return float(config.d_model**-0.5) if scaled else 1.0


class CachedDecoder:
    """Runs a T5 decoder's own layers over a key-value cache in which every row has its own position."""

    def __init__(self, t5: Any, inputs: torch.Tensor, mask: torch.Tensor, max_tokens: int) -> None:
        self.t5, self.layers = t5, [block.layer for block in t5.decoder.block]
        memory = t5.encoder(inputs_embeds=inputs, attention_mask=mask.long()).last_hidden_state
        self.memory_bias = additive_mask(mask)
        self.memory = [
            [self._heads(linear(memory)).contiguous() for linear in (cross.k, cross.v)]
            for cross in (layer[1].EncDecAttention for layer in self.layers)
        ]
        self.cache = [[part[:, :, :0] for part in pair] for pair in self.memory]
        future = torch.full((max_tokens, max_tokens), -torch.inf, device=memory.device).triu(1)
        self.position_biases = {
            index: layer[0].SelfAttention.compute_bias(max_tokens, max_tokens)[0] + future
            for index, layer in enumerate(self.layers)
            if layer[0].SelfAttention.has_relative_attention_bias
        }

    def _heads(self, states: torch.Tensor) -> torch.Tensor:
        return states.unflatten(-1, (self.t5.config.num_heads, -1)).transpose(1, 2)

    def keep(self, rows: torch.Tensor) -> None:
        self.memory_bias = self.memory_bias[rows]
        for pair in (*self.memory, *self.cache):
            pair[:] = [part[rows] for part in pair]

    def __call__(self, ids: torch.Tensor, positions: torch.Tensor, width: int) -> torch.Tensor:
        """Last hidden states for [rows, length] `ids` at `positions`, all of which are below `width`."""
        if (missing := width - self.cache[0][0].shape[2]) > 0:
            self.cache = [[F.pad(part, (0, 0, 0, max(missing, CACHE_BLOCK))) for part in pair] for pair in self.cache]
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        hidden = self.t5.decoder.embed_tokens(ids)
        for index, (layer, (keys, values)) in enumerate(zip(self.layers, self.cache, strict=True)):
            if index in self.position_biases:
                bias = self.position_biases[index][:, positions, :width].transpose(0, 1)
            own, cross, normed = layer[0].SelfAttention, layer[1].EncDecAttention, layer[0].layer_norm(hidden)
            keys[rows, :, positions] = self._heads(own.k(normed)).transpose(1, 2)
            values[rows, :, positions] = self._heads(own.v(normed)).transpose(1, 2)
            mixed = attend(self._heads(own.q(normed)), keys[:, :, :width], values[:, :, :width], bias, 1.0)
            hidden = hidden + own.o(mixed.transpose(1, 2).flatten(2))
            memory_keys, memory_values = self.memory[index]
            query = self._heads(cross.q(layer[1].layer_norm(hidden)))
            mixed = attend(query, memory_keys, memory_values, self.memory_bias, 1.0)
            hidden = layer[2](hidden + cross.o(mixed.transpose(1, 2).flatten(2)))
        return self.t5.decoder.final_layer_norm(hidden) * output_scale(self.t5.config)


@torch.no_grad()
def greedy_decode(
    t5: Any, inputs: torch.Tensor, mask: torch.Tensor, max_tokens: int, drafts: torch.Tensor | None = None
) -> list[list[int]]:
    """Each row's tokens, with the end token unless it ran to `max_tokens`.

    `drafts` are padded guesses at the result. They never change it: a row is decoded from its first wrong token.
    """
    config, device = t5.config, inputs.device
    decoder = CachedDecoder(t5, inputs, mask, max_tokens)
    rows = torch.arange(len(inputs), device=device)
    drafts = rows.new_zeros(len(rows), 1) if drafts is None else drafts[:, :max_tokens]
    width = drafts.shape[1]
    shifted = F.pad(drafts[:, :-1], (1, 0), value=config.decoder_start_token_id)
    positions = torch.arange(width, device=device).expand(len(rows), -1)
    chosen = t5.lm_head(decoder(shifted, positions, width)).argmax(-1)
    goes_on = (chosen == drafts) & (chosen != config.eos_token_id)
    lengths = goes_on[:, :-1].long().cumprod(1).sum(1) + 1
    tokens = F.pad(chosen * length_mask(lengths, width), (0, max_tokens - width))

    last, width = tokens[rows, lengths - 1], int(lengths.max())
    running = (last != config.eos_token_id) & (lengths < max_tokens)
    while count := int(running.sum()):
        # Dropping rows copies the cache, so it waits until a quarter of them are done.
        if count <= 0.75 * len(rows):
            kept = running.nonzero()[:, 0]
            decoder.keep(kept)
            rows, last, running = rows[kept], last[kept], running[kept]
            width = int(lengths[rows].max())
        position, width = lengths[rows].clamp(max=max_tokens - 1), min(width + 1, max_tokens)
        last = t5.lm_head(decoder(last[:, None], position[:, None], width)[:, 0]).argmax(-1)
        tokens[rows, position] = torch.where(running, last, tokens[rows, position])
        lengths[rows] += running
        running &= (last != config.eos_token_id) & (position + 1 < max_tokens)
    return [row[:length] for row, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]
