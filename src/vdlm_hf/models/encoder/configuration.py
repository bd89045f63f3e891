"""Configuration of the frozen encoder and its fitted projection."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@strict
class SpanEncoderConfig(PreTrainedConfig):
    """
    Args:
        text_config: The backbone's own config.
        source, revision, subfolder: Where the backbone came from.
        name: What messages call the encoder, if not `source`.
        api: The name of the remote model that makes the embeddings. Such an encoder has no backbone.
        stored: Whether checkpoints hold the backbone. If not, it is loaded from `source` when first needed.
        pooling: A name in `POOLINGS`, or several joined by "+", whose vectors are concatenated.
        layer: The index of the hidden states to pool. `None` means the backbone's output.
        head: The sentence-transformers steps after pooling: "normalize", or the settings of a dense layer.
        prefix, lowercase: Put before, and applied to, every text.
        window: The most tokens that the backbone reads at once, special tokens included.
        embedding_size: The width after pooling and the head.
        latent_size: The width after the projection. `None` means the identity.
        backbone_fingerprint: Identifies everything up to the projection.
        weights_fingerprint: Identifies the weights of a backbone that is not stored, by their dtype.
        fingerprint: Identifies the latent space. `None` until the projection is fitted.
    """

    model_type = "vdlm_span_encoder"
    sub_configs_defaults = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="bert")}

    text_config: PreTrainedConfig | dict[str, Any] | None = None
    source: str | None = None
    revision: str | None = None
    subfolder: str = ""
    name: str | None = None
    api: str | None = None
    stored: bool = True
    pooling: str = "mean"
    layer: int | None = None
    head: list[Any] | None = None
    prefix: str = ""
    lowercase: bool = False
    window: int = 512
    embedding_size: int = 768
    latent_size: int | None = None
    backbone_fingerprint: str | None = None
    weights_fingerprint: dict[str, str] | None = None
    fingerprint: str | None = None

    @property
    def token_size(self) -> int:
        return int(self.text_config.hidden_size)  # type: ignore[union-attr]

    @property
    def output_size(self) -> int:
        return self.latent_size or self.embedding_size
