"""Build and identify the pretrained text model inside an encoder."""

import copy
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

from ..pretrained import load_pretrained

HASHED_VALUES_PER_TENSOR = 1 << 16
# Many checkpoints lack BERT's pooler, which is never used.
UNUSED_PART = "pooler."
PROBE_TOKENS, DEFAULT_POSITIONS = 4, 512


def backbone_class(config: PreTrainedConfig) -> Any:
    """The auto class that gives token states: the encoder half of a T5, and the base model of anything else."""
    if config.model_type in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return AutoModelForTextEncoding
    if config.is_encoder_decoder or not (hasattr(config, "hidden_size") and hasattr(config, "vocab_size")):
        raise _no_text_encoder(config)
    return AutoModel


def _no_text_encoder(config: PreTrainedConfig) -> ValueError:
    return ValueError(f"A {config.model_type} model is no text encoder. Use a BERT-like, T5 or decoder-only model.")


def load_backbone(config: PreTrainedConfig, source: str, **options: Any) -> Any:
    """A pretrained model that gives one state for each token."""
    backbone = load_pretrained(backbone_class(config), source, may_lack=(UNUSED_PART,), **options)
    if getattr(backbone, "peft_config", None):
        raise ValueError(f"The encoder {source} is a PEFT adapter. Merge it into its base, and name the result.")
    if backbone.main_input_name != "input_ids":
        raise _no_text_encoder(config)
    with torch.no_grad():
        output = backbone(input_ids=torch.arange(PROBE_TOKENS, device=backbone.device)[None])
    if getattr(output.get("last_hidden_state"), "shape", None) != (1, PROBE_TOKENS, config.hidden_size):
        raise _no_text_encoder(config)
    return backbone


def parameter_count(config: PreTrainedConfig) -> int:
    with torch.device("meta"):
        return int(backbone_class(config).from_config(copy.deepcopy(config)).num_parameters())


def used_weights(backbone: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for name, weight in backbone.state_dict().items() if not name.startswith(UNUSED_PART)]


def weights_fingerprint(backbone: Any) -> dict[str, str]:
    """A hash under the name of the weights' dtype. It depends on neither their names nor their order."""
    return {str(backbone.dtype): fingerprint(sorted(fingerprint(None, [w]) for w in used_weights(backbone)), [])}


def is_causal(backbone: torch.nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in backbone.modules())


def window_size(backbone: Any, tokenizer: Any, stated: int | None) -> int:
    """The most tokens that the backbone reads at once: what its recipe has `stated`, if it has the positions."""
    # A model with relative positions has no limit, or a negative one.
    if (positions := getattr(backbone.config, "max_position_embeddings", None) or 0) <= 0:
        return int(stated or min(DEFAULT_POSITIONS, tokenizer.model_max_length))
    # RoBERTa's positions start after its padding index.
    padding_index = getattr(getattr(backbone, "embeddings", None), "padding_idx", None)
    return int(
        min(positions - (0 if padding_index is None else padding_index + 1), stated or tokenizer.model_max_length)
    )


def fingerprint(description: Any, tensors: Iterable[torch.Tensor]) -> str:
    """A short hash. Large tensors are sampled at even strides, so that 8B parameters take seconds."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for tensor in tensors:
        stride = tensor.numel() // HASHED_VALUES_PER_TENSOR + 1
        digest.update(tensor.detach().flatten()[::stride].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
