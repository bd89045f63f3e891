"""Masked diffusion language model (MDLM) with spherical soft-masking (S-SM)."""

from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from .configuration import SSMMDLMConfig
from .modeling import SSMMDLM

AutoConfig.register(SSMMDLMConfig.model_type, SSMMDLMConfig)
AutoModel.register(SSMMDLMConfig, SSMMDLM)
AutoModelForMaskedLM.register(SSMMDLMConfig, SSMMDLM)

__all__ = ["SSMMDLM", "SSMMDLMConfig"]
