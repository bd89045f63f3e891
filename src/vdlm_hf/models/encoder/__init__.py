"""The frozen text encoder, which defines the latent space."""

from .configuration import DEFAULT_ENCODER, SpanEncoderConfig
from .modeling import SpanEncoder

__all__ = ["DEFAULT_ENCODER", "SpanEncoder", "SpanEncoderConfig"]
