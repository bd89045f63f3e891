"""The planner: masked diffusion over span latents."""

from transformers import AutoConfig, AutoModel

from .configuration import VDLMConfig
from .modeling import VDLMForLatentDiffusion

AutoConfig.register(VDLMConfig.model_type, VDLMConfig)
AutoModel.register(VDLMConfig, VDLMForLatentDiffusion)

__all__ = ["VDLMConfig", "VDLMForLatentDiffusion"]
