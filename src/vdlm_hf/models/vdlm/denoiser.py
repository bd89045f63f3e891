"""The network that predicts a plan's masked slots."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from transformers import initialization as init

from ..base import LibraryModel
from ..positions import with_neighbours
from .configuration import VDLMConfig
from .familiarity import PromptFamiliarity
from .flow import FlowHead
from .layers import Attention, FeedForward, KeysAndValues, KeyValueProjection, PlannerLayer, normalize
from .prompt_reader import PromptReader

CONFIDENCE_WIDTH = 64
# Slots by tokens. Cosines are small beside attention scores, and the gain lets their few weights matter early.
ALIGNMENT_KERNEL, ALIGNMENT_GAIN = (3, 7), 20.0


class PromptStates(NamedTuple):
    """The encoder's right-padded token states and their mask, and with `prompt_alignment` each token's own latent."""

    states: torch.Tensor
    mask: torch.Tensor
    token_latents: torch.Tensor | None = None


class PromptMemory(NamedTuple):
    """Each layer's keys and values for a batch of prompts, and the bias that hides padding."""

    layers: list[KeysAndValues]
    bias: torch.Tensor
    # The tokens' own latents at unit length, and zero at padding.
    directions: torch.Tensor | None

    def selected(self, rows: torch.Tensor) -> "PromptMemory":
        layers = [KeysAndValues(keys[rows], values[rows]) for keys, values in self.layers]
        return PromptMemory(layers, self.bias[rows], None if self.directions is None else self.directions[rows])


class SlotPrediction(NamedTuple):
    """In fp32, for each [plan, slot]."""

    latents: torch.Tensor
    stop_logits: torch.Tensor
    # [plans, slots, 2, separators]: the whitespace before the span, and after it if it is the last.
    separator_logits: torch.Tensor
    errors: torch.Tensor
    # The last hidden states, in the network's precision, for the flow head.
    states: torch.Tensor


class Denoiser(LibraryModel):
    """A bidirectional transformer over slots that attends to the prompt in every layer."""

    config_class = VDLMConfig
    _supports_sdpa = True
    _no_split_modules = ["PlannerLayer"]
    supports_gradient_checkpointing = True

    def __init__(self, config: VDLMConfig) -> None:
        super().__init__(config)
        size, width = config.encoder_config.output_size, config.hidden_size
        self.prompt_reader = PromptReader(config)
        self.in_proj = nn.Linear(size, width)
        self.mask_embedding, self.slot_embedding = nn.Embedding(1, width), nn.Embedding(config.num_slots, width)
        if config.prompt_alignment:
            self.slot_neighbours = nn.Conv2d(width, width, (1, 3), padding="same", groups=width, bias=False)
            self.alignment = nn.Conv2d(1, config.num_attention_heads, ALIGNMENT_KERNEL, padding="same", bias=False)
        self.layers = nn.ModuleList(PlannerLayer(config) for _ in range(config.num_hidden_layers))
        # Outside the layers, which run at every step and which FSDP gathers only then: these run once for a prompt.
        self.prompt_memories = nn.ModuleList(KeyValueProjection(config) for _ in self.layers)
        self.latent_head, self.stop_head = nn.Linear(width, size), nn.Linear(width, 1)
        self.separator_head = nn.Linear(width, 2 * len(config.separators))
        self.confidence_up_head, self.confidence_head = (
            nn.Linear(width, CONFIDENCE_WIDTH),
            nn.Linear(CONFIDENCE_WIDTH, 1),
        )
        self.flow = FlowHead(config) if config.flow_head else None
        self.familiarity = PromptFamiliarity() if config.prompt_familiarity else None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding | nn.Conv2d):
            init.normal_(module.weight, std=0.02 if module is getattr(self, "alignment", None) else 0.3)
        elif isinstance(module, Attention | FeedForward):
            # Every layer starts as the identity.
            init.zeros_((module.o_proj if isinstance(module, Attention) else module.down_proj).weight)

    def read_prompts(
        self, states: torch.Tensor, mask: torch.Tensor, token_latents: torch.Tensor | None = None
    ) -> PromptMemory:
        hidden, bias = self.prompt_reader(states, mask, token_latents)
        directions = None
        if token_latents is not None:
            directions = F.normalize(token_latents, dim=-1) * mask[..., None]
            directions = F.pad(directions, (0, 0, 0, hidden.shape[1] - mask.shape[1])).to(hidden.dtype)
        return PromptMemory([project(hidden) for project in self.prompt_memories], bias, directions)

    def _alignment_bias(self, directions: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
        """Each head's preference for tokens beside those that resemble a neighbouring slot's span.

        Following a chain through a prompt is such a lookup. Attention alone takes thousands of steps to find it.
        """
        (prompts, tokens, size), slots = directions.shape, latents.shape[1]
        cosines = F.normalize(latents, dim=-1).to(directions.dtype).reshape(prompts, -1, size) @ directions.mT
        bias = self.alignment(ALIGNMENT_GAIN * cosines.view(-1, 1, slots, tokens))
        # As `attend` lays queries out: by key head, then query head, plan and slot.
        by_head = bias.unflatten(0, (prompts, -1)).transpose(1, 2)
        return by_head.reshape(prompts, self.config.num_key_value_heads, -1, tokens)

    def forward(self, prompts: PromptMemory, latents: torch.Tensor, masked: torch.Tensor) -> SlotPrediction:
        """`latents` is [plans, slots, size]. With several plans for each prompt, a prompt's plans are consecutive."""
        first, positions = masked.new_zeros(1, dtype=torch.long), torch.arange(masked.shape[1], device=masked.device)
        mask = self.mask_embedding(first)
        spans, bias = self.in_proj(latents.to(mask.dtype)), prompts.bias
        if prompts.directions is None:
            slots = torch.where(masked[..., None], mask, spans)
        else:
            slots = with_neighbours(self.slot_neighbours, spans * ~masked[..., None]) + mask * masked[..., None]
            alignment = self._alignment_bias(prompts.directions, latents * ~masked[..., None])
            bias = alignment + bias.to(alignment.dtype)
        slots = slots + self.slot_embedding(positions)
        for layer, memory in zip(self.layers, prompts.layers, strict=True):
            slots = layer(slots, *memory, bias)
        slots = normalize(slots)
        # Detached, so that the planner cannot make its errors predictable instead of small.
        errors = self.confidence_head(F.gelu(self.confidence_up_head(slots.detach())))
        return SlotPrediction(
            latents=self.latent_head(slots).float(),
            stop_logits=self.stop_head(slots).float()[..., 0],
            separator_logits=self.separator_head(slots).float().unflatten(-1, (-1, 2)).mT,
            errors=F.softplus(errors.float()[..., 0]),
            states=slots,
        )
