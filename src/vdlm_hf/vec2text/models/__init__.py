"""The two halves of a pair, whose `from_pretrained` results `load_corrector` accepts."""

from ...models.vec2text.checkpoints import CorrectorEncoderModel, InversionModel
from . import model_utils

__all__ = ["CorrectorEncoderModel", "InversionModel", "model_utils"]
