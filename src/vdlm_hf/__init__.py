"""Latent diffusion planners, Vec2Text renderers and soft-masked diffusion LMs for transformers.

Importing this package registers its three models with `AutoConfig` and `AutoModel`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import hub, pipelines  # They supply push_to_hub, and register the pipeline tasks.
from .models.encoder import SpanEncoder
from .models.inversion import EncoderSearch, SearchConfig
from .models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from .models.vdlm import VDLMConfig, VDLMForLatentDiffusion
from .models.vdlm.settings import VDLMGenerationConfig
from .models.vec2text import Vec2TextConfig, Vec2TextCorrector
from .models.vec2text.generation import InversionConfig

if TYPE_CHECKING:
    from .trainers.planner import PlannerTrainer, PlannerTrainingArguments
    from .trainers.renderer import RendererTrainer
    from .trainers.renderer_arguments import RendererTrainingArguments
    from .trainers.ssm import SSMMDLMTrainer, SSMMDLMTrainingArguments
    from .trainers.tracerl.arguments import LatentTraceRLTrainingArguments
    from .trainers.tracerl.trainer import LatentTraceRLTrainer

# Imported on first use, so that loading a model and generating never imports `datasets`.
_TRAINER_MODULES = {
    "PlannerTrainer": "planner",
    "PlannerTrainingArguments": "planner",
    "RendererTrainer": "renderer",
    "RendererTrainingArguments": "renderer_arguments",
    "LatentTraceRLTrainer": "tracerl.trainer",
    "LatentTraceRLTrainingArguments": "tracerl.arguments",
    "SSMMDLMTrainer": "ssm",
    "SSMMDLMTrainingArguments": "ssm",
}

__all__ = [
    "SSMMDLM",
    "EncoderSearch",
    "InversionConfig",
    "LatentTraceRLTrainer",
    "LatentTraceRLTrainingArguments",
    "PlannerTrainer",
    "PlannerTrainingArguments",
    "RendererTrainer",
    "RendererTrainingArguments",
    "SSMMDLMConfig",
    "SSMMDLMTrainer",
    "SSMMDLMTrainingArguments",
    "SearchConfig",
    "SpanEncoder",
    "VDLMConfig",
    "VDLMForLatentDiffusion",
    "VDLMGenerationConfig",
    "Vec2TextConfig",
    "Vec2TextCorrector",
    "hub",
    "pipelines",
]


def __getattr__(name: str) -> Any:
    if name not in _TRAINER_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".trainers.{_TRAINER_MODULES[name]}", __name__), name)
