"""The diffusion transformer's layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, layer_norm, pad, silu
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration import SSMMDLMConfig
from .attention import attend
from .base import Layout

NOISE_FEATURES = 256


def sinusoids(values: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines of `values` at `width / 2` frequencies, in fp32: bf16 cannot count past 256."""
    frequencies = 10000 ** -(torch.arange(0, width, 2, device=values.device, dtype=torch.float32) / width)
    angles = values.float().unsqueeze(-1) * frequencies
    return angles.cos(), angles.sin()


def rotary_tables(positions: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """The factors that `rotate` applies at `positions` [batch, length], shaped for [batch, length, heads, width]."""
    cos, sin = sinusoids(positions.unsqueeze(-1), head_size)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions that pair each coordinate with the one half a head away."""
    return torch.addcmul(heads * cos.to(heads.dtype), heads.roll(heads.shape[-1] // 2, -1), sin.to(heads.dtype))


class NoiseEmbedding(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.input_proj = nn.Linear(NOISE_FEATURES, size)
        self.output_proj = nn.Linear(size, size)

    def forward(self, noise_level: Tensor) -> Tensor:
        features = torch.cat(sinusoids(noise_level, NOISE_FEATURES), -1).to(self.input_proj.weight.dtype)
        return silu(self.output_proj(silu(self.input_proj(features)))).unsqueeze(1)


class ModulatedNorm(nn.LayerNorm):
    """Layer normalisation with a shift and a scale [batch or 1, 1, width] that depend on the noise level."""

    def __init__(self, size: int) -> None:
        super().__init__(size, bias=False)

    def forward(self, hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:  # type: ignore[override]
        weight, shift = torch.addcmul(self.weight, self.weight, scale), shift.to(self.weight.dtype)
        if len(scale) == 1:
            # The whole batch shares them, so they fold into the norm's own kernel.
            return layer_norm(hidden, self.normalized_shape, weight.flatten(), shift.flatten(), self.eps)
        return torch.addcmul(shift, layer_norm(hidden, self.normalized_shape, eps=self.eps), weight)


class NeighbourConvolution(nn.Module):
    """A depthwise convolution over the neighbours that a token may see. A small model learns to copy far sooner."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.reach = reach
        self.weight = nn.Parameter(torch.empty(2 * reach + 1, width))

    def forward(self, embeddings: Tensor, layout: Layout) -> Tensor:
        tokens, taps = embeddings, len(self.weight)
        if layout.cache is not None:
            tokens = layout.cache.update(self, embeddings[:, None], embeddings[:, None])[0][:, 0]
        rows, count = tokens.shape[:2]
        key_positions = layout.positions if layout.key_positions is None else layout.key_positions
        offsets = (key_positions[:, None] - layout.positions[:, :, None] + self.reach).expand(rows, -1, -1)
        is_near = (offsets >= 0) & (offsets < taps)
        if layout.visible is not None:
            is_near &= layout.visible
        elif layout.attention_mask is not None:
            is_near &= layout.attention_mask[:, None]
        # Each tap's row in a table of all tokens. Row 0 is zeros, for a neighbour that is not there.
        numbers = torch.arange(1, rows * count + 1, device=tokens.device).view(rows, 1, count).expand_as(offsets)
        found = numbers.new_zeros(*offsets.shape[:2], taps + 1).scatter_(
            2, offsets.masked_fill(~is_near, taps), numbers
        )
        neighbours = embedding(found[..., :taps], pad(tokens.flatten(0, 1), (0, 0, 1, 0)))
        return embeddings + (neighbours * self.weight).sum(2)


class Attention(nn.Module):
    def __init__(self, config: SSMMDLMConfig) -> None:
        super().__init__()
        self.num_heads = config.num_attention_heads
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(
        self, hidden: Tensor, rotary: tuple[Tensor, Tensor], attention_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.qkv_proj(hidden).unflatten(-1, (3, self.num_heads, -1)).unbind(2)
        # As a view, `value` would keep the unrotated queries and keys alive until the backward pass.
        query, key, value = (
            x.transpose(1, 2) for x in (rotate(query, *rotary), rotate(key, *rotary), value.contiguous())
        )
        attended, weights = attend(self, query, key, value, attention_mask, scaling=query.shape[-1] ** -0.5, **options)
        return self.o_proj(attended.flatten(2)), weights


class DiTLayer(GradientCheckpointingLayer):
    def __init__(self, config: SSMMDLMConfig) -> None:
        super().__init__()
        self.attention_norm = ModulatedNorm(config.hidden_size)
        self.attention = Attention(config)
        self.mlp_norm = ModulatedNorm(config.hidden_size)
        self.up_proj = nn.Linear(config.hidden_size, 4 * config.hidden_size)
        self.down_proj = nn.Linear(4 * config.hidden_size, config.hidden_size)
        self.modulation = ZeroLinear(config.conditioning_size, 6 * config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)

    @torch.no_grad()
    def open_gates(self) -> None:
        """MDLM starts with both branches shut, which a short run cannot afford."""
        self.modulation.bias.view(6, -1)[[2, 5]] = 1

    def forward(
        self,
        hidden: Tensor,
        condition: Tensor,
        rotary: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, -1)
        attended, weights = self.attention(
            self.attention_norm(hidden, shift, scale), rotary, attention_mask, **options
        )
        hidden = hidden + gate * self.dropout(attended)
        expanded = gelu(self.up_proj(self.mlp_norm(hidden, mlp_shift, mlp_scale)), approximate="tanh")
        return hidden + mlp_gate * self.dropout(self.down_proj(expanded)), weights


class ZeroLinear(nn.Linear):
    """A linear layer that a fresh model fills with zeros."""
