"""The hypothesizer and the corrector. Their tensors are laid out as in vec2text's checkpoints."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig

from ..base import LibraryModel
from .configuration import Vec2TextConfig
from .context import ContextEmbeddings

# The offsets that heads start on. Up to `NEAR`, each offset has a position bias of its own.
NEIGHBOURS, NEAR, FAR_BIAS = (-1, -2, 1, -3), 7, -8.0


def build_t5(config: PreTrainedConfig, tie_lm_head: bool) -> Any:
    # With a relative position bias and spans this short, eager attention is no slower, and far faster in CPU bf16.
    t5 = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    if not tie_lm_head:
        # transformers ties this layer in every T5, whatever its config says.
        t5._tied_weights_keys = {name: to for name, to in t5._tied_weights_keys.items() if name != "lm_head.weight"}
        t5.all_tied_weights_keys.pop("lm_head.weight", None)
        t5.lm_head.weight = nn.Parameter(t5.lm_head.weight.detach().clone())
    return t5


@torch.no_grad()
def favour_neighbours(t5: Any) -> None:
    """Point some of an untrained T5's heads at nearby tokens. Copying needs such heads, and they form slowly."""
    for stack in (t5.encoder, t5.decoder):
        attention = stack.block[0].layer[0].SelfAttention
        offsets = torch.arange(-NEAR, 1 if stack.is_decoder else NEAR + 1)
        buckets = attention._relative_position_bucket(offsets, bidirectional=not stack.is_decoder)
        for biases, centre in zip(attention.relative_attention_bias.weight.T[1::2], NEIGHBOURS, strict=False):
            biases.fill_(FAR_BIAS)
            biases[buckets] = (-2.0 * (offsets - centre).abs()).clamp(min=FAR_BIAS).to(biases)


class LatentToTokens(nn.Module):
    """One latent as several T5 input positions."""

    def __init__(self, config: Vec2TextConfig, positions: int, width: int) -> None:
        super().__init__()
        size = config.encoder_config.output_size
        self.up_proj = nn.Linear(size, config.projection_size or size)
        self.out_proj = nn.Linear(self.up_proj.out_features, positions * width)
        self.shape = (positions, width)

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.gelu(self.up_proj(latents.to(self.up_proj.weight.dtype)))
        return self.out_proj(hidden).unflatten(-1, self.shape)


class RendererNetwork(LibraryModel):
    """A T5, and a `forward` that builds its encoder's input and mask."""

    config_class = Vec2TextConfig
    _supports_sdpa = True

    def _init_weights(self, module: nn.Module) -> None:
        # PyTorch's own scales give T5 inputs of about the size that it expects.
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.reset_parameters()


class Hypothesizer(RendererNetwork):
    def __init__(self, config: Vec2TextConfig) -> None:
        super().__init__(config)
        self.t5 = build_t5(config.hypothesizer_config, config.tie_lm_head)
        self.target = LatentToTokens(config, config.hypothesizer_repeat_tokens, self.t5.config.d_model)
        self.context = ContextEmbeddings(config) if config.reads_context else None
        self.post_init()

    def forward(self, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = self.target(targets)
        return inputs, inputs.new_ones(inputs.shape[:2], dtype=torch.bool)


class Corrector(RendererNetwork):
    def __init__(self, config: Vec2TextConfig) -> None:
        super().__init__(config)
        self.t5 = build_t5(config.corrector_config, config.tie_lm_head)
        self.target = LatentToTokens(config, config.corrector_repeat_tokens, self.t5.config.d_model)
        self.hypothesis, self.difference = (LatentToTokens(config, *self.target.shape) for _ in range(2))
        self.layer_norm = nn.LayerNorm(self.t5.config.d_model)
        self.post_init()

    def forward(
        self,
        targets: torch.Tensor,
        hypothesis_latents: torch.Tensor,
        hypothesis_ids: torch.Tensor,
        projected_targets: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`hypothesis_ids` are as generated: tokens, the end token, then padding.

        `projected_targets` are `self.target(targets)`, which a search computes once for all its steps.
        """
        hypothesis_latents = targets if self.config.ignore_hypothesis_embedding else hypothesis_latents
        config, rows = self.t5.config, len(targets)
        # The decoder's start token is masked, but takes a position.
        ids = nn.functional.pad(hypothesis_ids, (1, 0), value=config.pad_token_id)
        gap = self.t5.shared(ids.new_full((rows, 1), config.eos_token_id))
        parts = (
            self.target(targets) if projected_targets is None else projected_targets,
            self.hypothesis(hypothesis_latents),
            self.difference(targets - hypothesis_latents),
        )
        inputs = torch.cat([gap, parts[0], gap, parts[1], gap, parts[2], gap, self.t5.shared(ids)], 1)
        mask = nn.functional.pad(ids != config.pad_token_id, (inputs.shape[1] - ids.shape[1], 0), value=True)
        return self.layer_norm(inputs), mask
