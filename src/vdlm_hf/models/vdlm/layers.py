"""The planner's attention and feed-forward layers."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from ..attention import attend
from .configuration import VDLMConfig

ROTARY_BASE = 300.0


class KeysAndValues(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor


def normalize(states: torch.Tensor) -> torch.Tensor:
    """Layer norm with no gain of its own, since a linear layer always follows."""
    return F.layer_norm(states, states.shape[-1:])


def rotate(heads: torch.Tensor) -> torch.Tensor:
    """Rotary positions on half of each head. The other half matches by content alone."""
    pairs, device = heads.shape[-1] // 4, heads.device
    frequencies = ROTARY_BASE ** (-torch.arange(pairs, device=device) / pairs)
    angles = torch.arange(heads.shape[2], device=device)[:, None] * frequencies
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def split_heads(states: torch.Tensor, head_size: int) -> torch.Tensor:
    return states.unflatten(-1, (-1, head_size)).transpose(1, 2)


class KeyValueProjection(nn.Module):
    def __init__(self, config: VDLMConfig) -> None:
        super().__init__()
        self.head_size = config.hidden_size // config.num_attention_heads
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * self.head_size, bias=False)

    def forward(self, states: torch.Tensor) -> KeysAndValues:
        return KeysAndValues(
            *(split_heads(p(states), self.head_size).contiguous() for p in (self.k_proj, self.v_proj))
        )


class Attention(nn.Module):
    """Attends to keys and values that it is given."""

    def __init__(self, config: VDLMConfig, rotary: bool = False) -> None:
        super().__init__()
        self.rotary = rotary
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, states: torch.Tensor, memory: KeysAndValues, bias: torch.Tensor | None) -> torch.Tensor:
        keys, head_size = memory.keys, memory.keys.shape[-1]
        queries = split_heads(self.q_proj(states), head_size)
        if self.rotary:
            queries, keys = rotate(queries), rotate(keys)
        return self.o_proj(attend(queries, keys, memory.values, bias, head_size**-0.5).transpose(1, 2).flatten(2))


class SelfAttention(Attention):
    def __init__(self, config: VDLMConfig, rotary: bool = False) -> None:
        super().__init__(config, rotary)
        self.memory = KeyValueProjection(config)

    def forward(self, states: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:  # type: ignore[override]
        return super().forward(states, self.memory(states), bias)


class FeedForward(nn.Module):
    def __init__(self, config: VDLMConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.gelu(self.up_proj(states)))


class PlannerLayer(GradientCheckpointingLayer):
    def __init__(self, config: VDLMConfig) -> None:
        super().__init__()
        self.self_attn, self.cross_attn, self.mlp = SelfAttention(config), Attention(config), FeedForward(config)

    def forward(
        self, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        slots = slots + self.self_attn(normalize(slots))
        # Plans that share a prompt attend to it as one long row, so its keys and values are never repeated.
        queries = normalize(slots).reshape(len(keys), -1, slots.shape[-1])
        slots = slots + self.cross_attn(queries, KeysAndValues(keys, values), bias).view(slots.shape)
        return slots + self.mlp(normalize(slots))
