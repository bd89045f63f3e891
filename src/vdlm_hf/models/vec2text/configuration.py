"""Configuration of the renderer."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from ..base import VersionedConfig
from ..encoder import SpanEncoderConfig

T5_FAMILY = ("t5", "mt5", "umt5")


@strict
class Vec2TextConfig(VersionedConfig):
    """
    Args:
        encoder_config: The encoder whose latents this model inverts.
        hypothesizer_config, corrector_config: The two T5 models, which share a vocabulary.
        backbone: The pretrained T5 that both started from, if any.
        hypothesizer_repeat_tokens, corrector_repeat_tokens: How many T5 input positions one latent becomes.
        projection_size: The hidden width of the networks that do so. `None` means the latent's own.
        tie_lm_head: Whether the T5 output layers are their token tables. False for T5 1.1 and Flan-T5.
        corrector_is_trained: While it is not, `invert` runs the hypothesizer alone.
        reads_context: Inside a planner, the hypothesizer also reads the prompt and the committed spans.
        continuation_token_id: In context, what opens every span but a plan's first, if not the T5's start token.
        max_text_tokens: The most tokens that a hypothesis may have, its end token included.
        max_seq_length: A converted corrector's setting of that name, at which `vdlm_hf.vec2text` cuts hypotheses.
        ignore_hypothesis_embedding: Show the corrector the target in place of the hypothesis's embedding.
    """

    model_type = "vec2text_corrector"
    sub_configs_defaults = {
        "encoder_config": SpanEncoderConfig,
        "hypothesizer_config": SubConfigSpec(config_class=AutoConfig, model_type="t5"),
        "corrector_config": SubConfigSpec(config_class=AutoConfig, model_type="t5"),
    }

    encoder_config: Any = None
    hypothesizer_config: Any = None
    corrector_config: Any = None
    backbone: str | None = None
    hypothesizer_repeat_tokens: int = 16
    corrector_repeat_tokens: int = 16
    projection_size: int | None = None
    tie_lm_head: bool = True
    corrector_is_trained: bool = True
    reads_context: bool = False
    continuation_token_id: int | None = None
    max_text_tokens: int = 32
    max_seq_length: int | None = None
    ignore_hypothesis_embedding: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        for config in (self.hypothesizer_config, self.corrector_config):
            require_t5(config)


def require_t5(config: PreTrainedConfig) -> None:
    if config.model_type not in T5_FAMILY:
        raise ValueError(
            f"A renderer's backbone must be of type {', '.join(T5_FAMILY)}, not {config.model_type}. "
            "Try google-t5/t5-small."
        )
