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


class Attention(nn.Module):
    def __init__(self, config: VDLMConfig, rotary: bool = False) -> None:
        super().__init__()
        self.head_size, self.rotary = config.hidden_size // config.num_attention_heads, rotary
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def _heads(self, states: torch.Tensor, positioned: bool) -> torch.Tensor:
        heads = states.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        return rotate(heads) if positioned else heads

    def remember(self, states: torch.Tensor) -> KeysAndValues:
        keys, values = self._heads(self.k_proj(states), self.rotary), self._heads(self.v_proj(states), False)
        return KeysAndValues(keys.contiguous(), values.contiguous())

    def forward(
        self, states: torch.Tensor, memory: KeysAndValues | None = None, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Attend to `memory`, or else to `states` themselves."""
        keys, values = memory or self.remember(states)
        mixed = attend(self._heads(self.q_proj(states), self.rotary), keys, values, bias, self.head_size**-0.5)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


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
        self.self_attn, self.cross_attn, self.mlp = Attention(config), Attention(config), FeedForward(config)

    def forward(
        self, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        slots = slots + self.self_attn(normalize(slots))
        # Plans that share a prompt attend to it as one long row, so its keys and values are never repeated.
        queries = normalize(slots).reshape(len(keys), -1, slots.shape[-1])
        slots = slots + self.cross_attn(queries, KeysAndValues(keys, values), bias).view(slots.shape)
        return slots + self.mlp(normalize(slots))
