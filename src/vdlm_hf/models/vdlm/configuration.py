"""Configuration of the planner, with its encoder and renderer."""

from dataclasses import field
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.configuration_utils import SubConfigSpec

from ..base import VersionedConfig
from ..encoder import SpanEncoderConfig
from ..vec2text import Vec2TextConfig


@strict
class VDLMConfig(VersionedConfig):
    """
    Args:
        encoder_config: The frozen encoder and its projection.
        renderer_config: The attached renderer, if any.
        num_prompt_layers: Self-attention layers that read the prompt before the slots attend to it.
        flow_head: Whether the planner can also sample latents, at a `temperature` above 0.
        prompt_alignment: Whether slots also find prompt tokens by their likeness to neighbouring spans.
        prompt_familiarity: Whether the planner keeps statistics of its training prompts, for `scores`.
        num_slots: The most spans in a plan.
        separators: The runs of whitespace that the planner can put around spans.
        max_prompt_tokens: Longer prompts are refused.
        min_span_chars, max_span_chars: The bounds with which training texts are split.
    """

    model_type = "vdlm"
    sub_configs_defaults = {
        "encoder_config": SpanEncoderConfig,
        "renderer_config": SubConfigSpec(config_class=Vec2TextConfig, optional=True),
    }

    encoder_config: Any = None
    renderer_config: Any = None
    hidden_size: int = 192
    intermediate_size: int = 576
    num_hidden_layers: int = 3
    num_prompt_layers: int = 0
    num_attention_heads: int = 6
    num_key_value_heads: int = 2
    prompt_dropout: float | int = 0.0
    flow_head: bool = False
    prompt_alignment: bool = False
    prompt_familiarity: bool = False
    num_slots: int = 16
    separators: list[str] = field(default_factory=lambda: ["", " ", "\n"])
    max_prompt_tokens: int = 4096
    min_span_chars: int = 4
    max_span_chars: int = 160

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        heads, key_heads = self.num_attention_heads, self.num_key_value_heads
        if min(self.hidden_size, self.num_hidden_layers, self.num_slots, heads, key_heads) < 1:
            raise ValueError("The planner's width and its numbers of layers, heads and slots must be at least 1.")
        if self.hidden_size % heads or heads % key_heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of num_attention_heads ({heads}), "
                f"and that a multiple of num_key_value_heads ({key_heads})."
            )
        if self.renderer_config is not None:
            require_same_space(self.encoder_config, self.renderer_config.encoder_config)


def require_same_space(planner: SpanEncoderConfig, renderer: SpanEncoderConfig) -> None:
    def space(config: SpanEncoderConfig) -> str | None:
        return config.fingerprint or config.backbone_fingerprint

    if space(planner) != space(renderer):
        raise ValueError(
            f"The renderer was made for another encoder or projection ({renderer.source or 'local'}, fingerprint "
            f"{space(renderer)}) than the planner ({planner.source or 'local'}, {space(planner)}). "
            "Train a renderer for this planner, or build the planner on the renderer's encoder."
        )
