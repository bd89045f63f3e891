"""Public MDLM and S-SM checkpoints as our config and tensors."""

from .mdlm import GPT2_TOKENIZER, read_mdlm

__all__ = ["GPT2_TOKENIZER", "read_mdlm"]
