"""Training `SSMMDLM`."""

from .arguments import SSMMDLMTrainingArguments
from .trainer import SSMMDLMTrainer

__all__ = ["SSMMDLMTrainer", "SSMMDLMTrainingArguments"]
