"""From the encoder's token states to what the slots attend to."""

import torch
from torch import nn
from torch.nn import functional as F

from ..attention import additive_mask
from ..batching import padded_size
from ..positions import end_positions, neighbour_layer, position_layer, with_neighbours
from .configuration import VDLMConfig
from .layers import SelfAttention, normalize


class PromptReader(nn.Module):
    """Standardises the states, adds positions from both ends, and mixes each token with its neighbours.

    A sentence encoder's states say little about which words stand together. The convolution restores that for far
    less than a layer of attention costs.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, config: VDLMConfig) -> None:
        super().__init__()
        size, width = config.encoder_config.token_size, config.hidden_size
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.dropout = nn.Dropout(config.prompt_dropout)
        self.in_proj = nn.Linear(size, width)
        self.token_proj = (
            nn.Linear(config.encoder_config.output_size, width, bias=False) if config.prompt_alignment else None
        )
        self.from_start, self.from_end = position_layer(width), position_layer(width)
        self.neighbours = neighbour_layer(width)
        self.layers = nn.ModuleList(SelfAttention(config, rotary=True) for _ in range(config.num_prompt_layers))

    @property
    def is_fitted(self) -> bool:
        return bool(self.mean.any())

    def fit(self, states: torch.Tensor) -> None:
        """Set the standardisation from [tokens, size] states."""
        states = states.float()
        self.mean.copy_(states.mean(0))
        self.scale.copy_(1 / states.std(0, correction=0).clamp(min=0.2 * states.abs().median()))

    def forward(
        self, states: torch.Tensor, mask: torch.Tensor, token_latents: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Hidden states for right-padded `states`, and the attention bias that hides their padding."""
        padding = padded_size(mask.shape[1]) - mask.shape[1]
        states, mask = F.pad(states, (0, 0, 0, padding)), F.pad(mask.bool(), (0, padding))
        if states.is_meta or not torch.is_autocast_enabled(states.device.type):
            states = states.to(self.from_start.weight.dtype)
        hidden = self.in_proj(self.dropout((states - self.mean.to(states.dtype)) * self.scale.to(states.dtype)))
        if self.token_proj and token_latents is not None:
            hidden = hidden + F.pad(self.token_proj(self.dropout(token_latents.to(states.dtype))), (0, 0, 0, padding))
        from_start, from_end = end_positions(self.from_start, self.from_end, mask, hidden.dtype)
        hidden = with_neighbours(self.neighbours, (hidden + from_start + from_end) * mask[..., None])
        bias = additive_mask(mask)
        for layer in self.layers:
            hidden = hidden + layer(normalize(hidden), bias=bias)
        return normalize(hidden), bias
