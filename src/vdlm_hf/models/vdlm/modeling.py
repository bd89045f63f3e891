"""`VDLMForLatentDiffusion`: a planner, with its encoder and renderer."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.nn import functional as F
from transformers.utils import ModelOutput

from ..batching import pad_states
from ..encoder import SpanEncoder
from ..growing import grow_rows
from ..vec2text import Vec2TextCorrector
from ..vec2text.embedding import HypothesisEmbedder
from ..with_encoder import ENCODER_TOKENIZER_FOLDER, ModelWithEncoder
from .configuration import VDLMConfig, require_same_space
from .denoiser import Denoiser, PromptStates
from .flow import FlowHead
from .generation import VDLMGenerationMixin
from .losses import planner_losses
from .settings import VDLMGenerationConfig


@dataclass
class VDLMOutput(ModelOutput):
    """The loss and its parts, given `span_mask`; and the prediction for each [plan, slot]."""

    loss: torch.Tensor | None = None
    latents: torch.Tensor | None = None
    stop_logits: torch.Tensor | None = None
    separator_logits: torch.Tensor | None = None
    errors: torch.Tensor | None = None
    states: torch.Tensor | None = None
    losses: dict[str, torch.Tensor] | None = None


class VDLMForLatentDiffusion(ModelWithEncoder, VDLMGenerationMixin):
    """Plans a text as span latents by masked diffusion, and renders each span.

    An attached renderer holds the encoder for both. It is stored once, and the renderer stays a whole model.
    """

    config_class = VDLMConfig
    config: VDLMConfig
    generation_config_class = VDLMGenerationConfig

    def __init__(self, config: VDLMConfig, encoder: SpanEncoder | None = None) -> None:
        super().__init__(config)
        self.renderer = Vec2TextCorrector(config.renderer_config, encoder) if config.renderer_config else None
        self.own_encoder = None if self.renderer else encoder or SpanEncoder(config.encoder_config)
        self.planner = Denoiser(config)
        config.encoder_config = self.encoder.config
        self.post_init()

    @classmethod
    def from_encoder(cls, encoder: SpanEncoder, **settings: Any) -> Self:
        """A new planner in `encoder`'s latent space. `settings` are fields of `VDLMConfig`."""
        if unknown := sorted(set(settings) - set(VDLMConfig.__dataclass_fields__)):
            raise ValueError(f"VDLMConfig has no field {', '.join(unknown)}. Check the spelling.")
        config = VDLMConfig(encoder_config=copy.deepcopy(encoder.config), **settings)
        return cls(config, encoder).to(encoder.device).eval()

    @property
    def encoder(self) -> SpanEncoder:  # type: ignore[override]
        return self.own_encoder or self.renderer.encoder

    @property
    def tokenizer(self) -> Any:
        """The tokenizer for `input_ids`."""
        return self.tokenizer_owners()[""].tokenizer

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.planner.mask_embedding

    def tokenizer_owners(self) -> dict[str, Any]:
        if self.renders_in_context:
            # The renderer must get a prompt back from its ids, and an encoder's tokenizer loses case and characters.
            return {"": self.renderer, ENCODER_TOKENIZER_FOLDER: self.encoder}
        return self.renderer.tokenizer_owners() if self.renderer else {"": self.encoder}

    def attach_renderer(self, renderer: Vec2TextCorrector) -> None:
        """Render with `renderer` from now on. It must invert this planner's latent space."""
        require_same_space(self.encoder.config, renderer.encoder.config)
        self.renderer, self.own_encoder = renderer.to(self.device), None
        self.config.encoder_config, self.config.renderer_config = renderer.encoder.config, renderer.config
        self.post_init()

    def detach_renderer(self) -> None:
        self.own_encoder, self.renderer, self.config.renderer_config = self.encoder, None, None

    def render(self, prompts: Sequence[str], latents: torch.Tensor, span_mask: torch.Tensor) -> list[list[str]]:
        """The likeliest spans for whole plans, shaped as in the output of `generate`."""
        if self.renders_in_context:
            settings = self.generation_config.overridden(
                temperature=0.0, num_return_sequences=1, render=True, anchor=False, max_new_tokens=None, seed=0
            )
            return self.generate(prompts, latents=latents, span_mask=span_mask, generation_config=settings).steps or []
        options = self.generation_config.rendering | {"embedder": HypothesisEmbedder(self.encoder)}
        spans = iter(self.renderer.invert(latents[span_mask], **options).texts)
        return [[next(spans) for _ in range(count)] for count in span_mask.sum(1).tolist()]

    def make_room(self, num_slots: int, separators: Iterable[str]) -> None:
        """Add slots and separators that new data needs. What was learnt is kept."""
        config = self.config
        config.num_slots = max(config.num_slots, num_slots)
        config.separators = list(dict.fromkeys([*config.separators, *separators]))
        grow_rows(self.planner.slot_embedding, config.num_slots)
        grow_rows(self.planner.separator_head, 2 * len(config.separators))

    def add_flow_head(self) -> None:
        """Give the planner an untrained flow head, unless it has one."""
        if self.planner.flow is None:
            if self.config.encoder_config.latent_size is None:
                raise ValueError("A flow head needs whitened latents. Start a new model with a `latent_size` above 0.")
            self.config.flow_head = True
            self.planner.flow = FlowHead(self.config).to(self.planner.latent_head.weight)
            self.planner.initialize_weights()

    def prompt_states(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        prompt_states: torch.Tensor | None = None,
        encoder_ids: Sequence[Sequence[int]] | None = None,
    ) -> PromptStates:
        """What the planner reads of prompts. The encoder's token states are computed unless they are given."""
        if encoder_ids is None and input_ids is not None:
            encoder_ids = self.prompt_ids(input_ids, attention_mask)
        aligns = self.config.prompt_alignment
        if encoder_ids is None and (prompt_states is None or aligns):
            raise ValueError("Pass the prompts as `input_ids`, or as `encoder_ids` beside any `prompt_states`.")
        if prompt_states is None:
            distinct = list(dict.fromkeys(map(tuple, encoder_ids or ())))
            states = dict(zip(distinct, self.encoder.token_states(distinct), strict=True))
            prompt_states, attention_mask = pad_states([states[tuple(ids)] for ids in encoder_ids or ()])
        mask = prompt_states.new_ones(prompt_states.shape[:2]) if attention_mask is None else attention_mask
        return PromptStates(prompt_states, mask, self.encoder.token_latents(encoder_ids or ()) if aligns else None)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        latents: torch.Tensor,
        masked: torch.Tensor,
        prompt_states: torch.Tensor | None = None,
        encoder_ids: Sequence[Sequence[int]] | None = None,
        span_mask: torch.Tensor | None = None,
        separators: torch.Tensor | None = None,
        flow_noise: torch.Tensor | None = None,
        stop_loss_weight: float = 0.3,
    ) -> VDLMOutput:
        """One denoising pass.

        Args:
            latents: [plans, slots, size], zero at pads. There may be several consecutive plans for each prompt.
            masked: [plans, slots], the slots to hide and predict.
            encoder_ids, prompt_states: In place of `input_ids`: `prompt_ids(prompts)`, and perhaps their token states.
            span_mask: [plans, slots], the slots that hold spans. If given, `latents` are also the targets of a loss.
            separators: [plans, slots, 2], the targets of the separator loss.
            flow_noise: [plans, slots, size + 1] normal draws for a flow head's loss. Default: from torch's generator.
        """
        prompts = self.planner.read_prompts(*self.prompt_states(input_ids, attention_mask, prompt_states, encoder_ids))
        prediction = self.planner(prompts, latents, masked)
        if span_mask is None:
            return VDLMOutput(**prediction._asdict())
        parts = planner_losses(prediction, latents, span_mask, masked, separators)
        loss, losses = parts.total(stop_loss_weight), parts._asdict()
        if flow := self.planner.flow:
            noise = torch.randn_like(F.pad(latents, (0, 1))) if flow_noise is None else flow_noise
            errors = flow.squared_errors(prediction.states, prediction.latents, latents, noise)
            losses["flow"] = (errors * (masked & span_mask)).mean()
            loss = loss + losses["flow"]
        return VDLMOutput(loss=loss, losses=losses, **prediction._asdict())
