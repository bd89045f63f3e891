"""The renderer: from embeddings to text."""

from transformers import AutoConfig, AutoModel

from .configuration import Vec2TextConfig
from .modeling import Vec2TextCorrector

AutoConfig.register(Vec2TextConfig.model_type, Vec2TextConfig)
AutoModel.register(Vec2TextConfig, Vec2TextCorrector)

__all__ = ["Vec2TextConfig", "Vec2TextCorrector"]
