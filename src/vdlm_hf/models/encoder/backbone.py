"""Build and identify the pretrained text model inside an encoder."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

HASHED_VALUES_PER_TENSOR = 1 << 16


def backbone_class(config: PreTrainedConfig) -> Any:
    """The auto class that gives token states: the encoder half of a T5, and the base model of anything else."""
    if config.model_type in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return AutoModelForTextEncoding
    if config.is_encoder_decoder:
        raise ValueError(f"A {config.model_type} model is no text encoder. Use a BERT-like, T5 or decoder-only model.")
    return AutoModel


def is_causal(backbone: torch.nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in backbone.modules())


def position_limit(backbone: Any, tokenizer: Any) -> int:
    positions = getattr(backbone.config, "max_position_embeddings", None) or 512
    # RoBERTa's positions start after its padding index.
    padding_index = getattr(getattr(backbone, "embeddings", None), "padding_idx", None)
    return int(min(positions - (0 if padding_index is None else padding_index + 1), tokenizer.model_max_length))


def fingerprint(description: Any, tensors: Iterable[torch.Tensor]) -> str:
    """A short hash. Large tensors are sampled at even strides, so that 8B parameters take seconds."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for tensor in tensors:
        stride = tensor.numel() // HASHED_VALUES_PER_TENSOR + 1
        digest.update(tensor.detach().flatten()[::stride].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
