"""The networks that `SSMMDLM` can wrap."""

from .base import Backbone, Encoded, Layout
from .dit import DiTBackbone
from .pretrained import PretrainedBackbone

__all__ = ["Backbone", "DiTBackbone", "Encoded", "Layout", "PretrainedBackbone"]
