"""A T5's forward pass, with no bookkeeping between its matrix products."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..attention import additive_mask, attend
from ..batching import batches_by_length
from ..encoder.packing import gains_from_packing, packed_product

Function = Callable[[torch.Tensor], torch.Tensor]

# A distance that stays negative, and so hides its slot, however far decoding goes.
HIDDEN = -(1 << 30)
CACHE_BLOCK = 8
# Values in one hidden state. A CPU is fastest while they stay in its cache; an accelerator needs more to be busy.
CPU_BATCH_VALUES, ACCELERATOR_BATCH_VALUES = 1 << 19, 1 << 25
LOGITS_PER_BATCH_VALUE = 16
# Reading tokens makes the host wait for an accelerator, but each unread token may be a step that no row needs.
CPU_TOKENS_PER_READ, ACCELERATOR_TOKENS_PER_READ = 1, 4


def _product(dtype: torch.dtype | None, *layers: Any) -> Function:
    """The layers' outputs side by side."""
    if dtype is not None and gains_from_packing(layers, dtype):
        return packed_product(layers, dtype)
    device = layers[0].weight.device.type
    own = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layers[0].weight.dtype
    if len(layers) == 1:
        return lambda states: layers[0](states.to(own))
    if torch.is_grad_enabled() and all(type(layer) is torch.nn.Linear for layer in layers):
        # In training, joining the weights is cheaper than joining the outputs and splitting their gradient.
        return lambda states: F.linear(states.to(own), torch.cat([layer.weight for layer in layers]))
    return lambda states: torch.cat([layer(states.to(own)) for layer in layers], -1)


def _norm(layer: Any) -> Function:
    weight, epsilon = layer.weight.float(), layer.variance_epsilon
    if not (torch.is_grad_enabled() and weight.is_cpu):
        return lambda states: F.rms_norm(states, weight.shape, weight, epsilon)

    def norm(states: torch.Tensor) -> torch.Tensor:
        # On a CPU, `rms_norm` and its gradient take three times as long.
        squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() / len(weight)
        return _autocast(states * (squares + epsilon).rsqrt()) * _autocast(weight)

    return norm


def _dropout(states: torch.Tensor, rate: float) -> torch.Tensor:
    if not (rate and states.is_cpu):
        return F.dropout(states, rate) if rate else states
    # A CPU draws random numbers one by one, so each draw serves four values.
    draws = torch.empty(-(-states.numel() // 4), dtype=torch.long).random_(-(2**63), None).view(torch.int16)
    kept = draws[: states.numel()].view(states.shape) >= round((rate - 0.5) * 2**16)
    return states * kept.to(states.dtype).div_(1 - rate)


def _attend(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return attend(query, keys, values, bias, 1.0).transpose(1, 2).flatten(2)


def _autocast(values: torch.Tensor) -> torch.Tensor:
    """In the precision of mixed-precision products, so that each of its readers need not cast it again."""
    device = values.device.type
    return values.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else values


class Block:
    """One encoder or decoder block's parts."""

    def __init__(self, block: Any, dtype: torch.dtype | None) -> None:
        first, *middle, last = block.layer
        own, dense = first.SelfAttention, last.DenseReluDense
        self.position_bias = own.compute_bias if own.has_relative_attention_bias else None
        self.own_norm, self.dense_norm = _norm(first.layer_norm), _norm(last.layer_norm)
        self.own_in, self.own_out = _product(dtype, own.q, own.k, own.v), _product(dtype, own.o)
        for layer in middle:
            cross, self.cross_norm = layer.EncDecAttention, _norm(layer.layer_norm)
            self.cross_in, self.cross_out = _product(dtype, cross.q), _product(dtype, cross.o)
            self.memory_in = _product(dtype, cross.k, cross.v)
        self.heads, self.packed = (own.n_heads, own.key_value_proj_dim), dtype is not None
        self.dropout = partial(_dropout, rate=first.dropout.p * block.training)
        self.checkpoints = block.gradient_checkpointing and block.training
        self.gated = hasattr(dense, "wi_0")
        self.dense_in = _product(dtype, dense.wi_0, dense.wi_1) if self.gated else _product(dtype, dense.wi)
        self.dense_out = _product(dtype, dense.wo)
        self.activation = torch.relu_ if isinstance(dense.act, torch.nn.ReLU) else dense.act

    def feed_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        inner = self.dense_in(self.dense_norm(hidden))
        if not self.gated:
            return self.dense_out(self.activation(inner))
        gate, linear = inner.chunk(2, -1)
        return self.dense_out(self.activation(gate) * linear)

    def split(self, states: torch.Tensor) -> torch.Tensor:
        """[rows, length, parts × heads × size] as [rows, parts, heads, length, size]."""
        # A CPU's bf16 instructions gain nothing on products as small as attention's.
        states = states.float() if self.packed else states
        return states.view(*states.shape[:2], -1, *self.heads).permute(0, 2, 3, 1, 4)

    def __call__(self, *inputs: Any) -> torch.Tensor:
        return checkpoint(self._forward, *inputs, use_reentrant=False) if self.checkpoints else self._forward(*inputs)

    def _forward(
        self,
        hidden: torch.Tensor,
        bias: torch.Tensor,
        memory: torch.Tensor | None = None,
        memory_bias: torch.Tensor | None = None,
        cache: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The new keys and values go into the last slots of `cache`, if there is one."""
        parts = self.split(self.own_in(self.own_norm(hidden)))
        if cache is None:
            query, keys, values = parts.unbind(1)
        else:
            cache[..., -hidden.shape[1] :, :] = parts[:, 1:]
            query, (keys, values) = parts[:, 0], cache.unbind(1)
        hidden = hidden + self.dropout(self.own_out(_attend(query, keys, values, bias)))
        if memory is not None:
            query, (keys, values) = self.split(self.cross_in(self.cross_norm(hidden))).squeeze(1), memory.unbind(1)
            hidden = hidden + self.dropout(self.cross_out(_attend(query, keys, values, memory_bias)))
        return hidden + self.dropout(self.feed_forward(hidden))


@dataclass
class DecoderState:
    """Each layer's keys and values as [rows, 2, heads, slots, head size]: the encoder's, and the decoder's own."""

    memory: list[torch.Tensor]
    memory_bias: torch.Tensor
    cache: list[torch.Tensor]
    used: int = 0

    def keep(self, rows: torch.Tensor) -> None:
        self.memory_bias = self.memory_bias[rows]
        for layers in (self.memory, self.cache):
            for index, layer in enumerate(layers):
                layers[index] = layer.index_select(0, rows)

    def selected(self, rows: torch.Tensor) -> "DecoderState":
        """A new state with some of the rows."""
        state = DecoderState(list(self.memory), self.memory_bias, list(self.cache), self.used)
        state.keep(rows)
        return state

    def reserve(self, count: int) -> None:
        if self.used + count > self.cache[0].shape[3]:
            slots = self.used + count + (max(CACHE_BLOCK, self.used // 2) if self.used else 0)
            for index, old in enumerate(self.cache):
                self.cache[index] = old.new_empty(*old.shape[:3], slots, old.shape[4])
                self.cache[index][..., : self.used, :] = old[..., : self.used, :]

    @classmethod
    def joined(cls, states: Sequence[Self]) -> Self:
        """One state with all the rows. It empties `states` as it goes, so that memory is never held twice."""
        if len(states) == 1:
            return states[0]
        layers = range(len(states[0].memory))
        return cls(
            memory=[_stacked([state.memory.pop(0) for state in states], 0.0) for _ in layers],
            memory_bias=_stacked([state.memory_bias[..., None] for state in states], -torch.inf)[..., 0],
            cache=[_stacked([s.cache.pop(0)[..., : s.used, :] for s in states], 0.0) for _ in layers],
            used=max(state.used for state in states),
        )


def _stacked(parts: list[torch.Tensor], fill: float) -> torch.Tensor:
    """The parts' rows, with their slots padded to the longest."""
    counts, slots = [len(part) for part in parts], max(part.shape[3] for part in parts)
    whole = parts[0].new_empty(sum(counts), *parts[0].shape[1:3], slots, parts[0].shape[4])
    for rows, part in zip(whole.split(counts), parts, strict=True):
        rows[..., : part.shape[3], :], rows[..., part.shape[3] :, :] = part, fill
    return whole


class LeanT5:
    """Runs a T5's own weights, for at most `max_tokens` tokens.

    With a `dtype`, large products use packed copies of the weights in that precision, which pays unless the weights
    are about to change. The residual stream is always fp32.
    """

    def __init__(self, t5: Any, max_tokens: int, dtype: torch.dtype | None = None) -> None:
        config = t5.config
        dtype = None if torch.is_autocast_enabled(t5.device.type) else dtype
        self.max_tokens, self.max_distance = max_tokens, config.relative_attention_max_distance
        self.start_id, self.end_id = config.decoder_start_token_id, config.eos_token_id
        self.encoder, self.decoder = ([Block(b, dtype) for b in stack.block] for stack in (t5.encoder, t5.decoder))
        self.encoder_norm, self.decoder_norm = _norm(t5.encoder.final_layer_norm), _norm(t5.decoder.final_layer_norm)
        self.embed, self.lm_head = t5.decoder.embed_tokens, _product(dtype, t5.lm_head)
        # The first T5 models scale their last hidden state. T5 1.1 and its descendants do not.
        self.output_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
        # [1 + distance, heads], with a first row for the slots that are hidden.
        self.distance_biases = [
            block.position_bias
            and F.pad(
                block.position_bias(self.max_distance + 1, 1)[0, :, :, 0], (1, 0), value=-torch.inf
            ).T.contiguous()
            for block in self.decoder
        ]
        values = CPU_BATCH_VALUES if t5.shared.weight.is_cpu else ACCELERATOR_BATCH_VALUES
        self.tokens_per_read = CPU_TOKENS_PER_READ if t5.shared.weight.is_cpu else ACCELERATOR_TOKENS_PER_READ
        self.batch_tokens = values // config.d_model
        self.logit_rows = max(1, LOGITS_PER_BATCH_VALUE * values // config.vocab_size)

    def encode(self, inputs: torch.Tensor, mask: torch.Tensor) -> Iterator[tuple[list[int], DecoderState]]:
        """Rows of similar length, a few at a time, with the state from which to decode them."""
        lengths = (mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1).tolist()
        for rows in batches_by_length(lengths, self.batch_tokens):
            width = lengths[rows[-1]]
            padding = additive_mask(mask[rows, :width])
            yield rows, self.state_for(self.run_encoder(inputs[rows, :width], padding), padding)

    def run_encoder(self, inputs: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        hidden, length = inputs.float(), inputs.shape[1]
        for block in self.encoder:
            if block.position_bias:
                bias = _autocast(block.position_bias(length, length)).contiguous() + _autocast(padding)
            hidden = block(hidden, bias)
        return self.encoder_norm(hidden)

    def state_for(self, encoded: torch.Tensor, padding: torch.Tensor) -> DecoderState:
        memory = [block.split(block.memory_in(encoded)).contiguous() for block in self.decoder]
        return DecoderState(memory, padding, [layer[..., :0, :].clone() for layer in memory])

    def decode(self, state: DecoderState, ids: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """Last hidden states of [rows, count] `ids`, whose keys and values fill the state's next `count` slots.

        `distances` are [rows, count, slots], the new slots included: how many tokens back each slot lies for each
        id, or a negative number if it is not among that id's predecessors. So a rejected draft and the other beams
        can stay in the cache, which is never reordered.
        """
        return self.run_decoder(state, self.embed(ids), distances)

    def run_decoder(
        self,
        state: DecoderState,
        inputs: torch.Tensor,
        distances: torch.Tensor,
        extra_bias: torch.Tensor | float = 0.0,
    ) -> torch.Tensor:
        """`decode` from embeddings. With gradients on there is no cache, so `inputs` must be whole sequences."""
        caches: list[torch.Tensor | None] = [None] * len(self.decoder)
        if not torch.is_grad_enabled():
            state.reserve(inputs.shape[1])
            state.used += inputs.shape[1]
            caches = [cache[..., : state.used, :] for cache in state.cache]
        hidden, places = inputs.float(), distances.clamp(-1, self.max_distance) + 1
        for block, table, cache, memory in zip(self.decoder, self.distance_biases, caches, state.memory, strict=True):
            if table is not None:
                bias = _autocast(F.embedding(places, table).permute(0, 3, 1, 2) + extra_bias).contiguous()
            hidden = block(hidden, bias, memory, state.memory_bias, cache)
        return self.decoder_norm(hidden) * self.output_scale

    def logits(self, hidden: torch.Tensor) -> Iterator[torch.Tensor]:
        """[tokens, vocabulary] in order, few enough at a time that they never dominate memory."""
        return (self.lm_head(part) for part in hidden.flatten(0, 1).split(self.logit_rows))
