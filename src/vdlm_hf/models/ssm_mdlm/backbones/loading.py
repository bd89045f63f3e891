"""Reads a pretrained language model and its tokenizer, and works out the config of the `SSMMDLM` around them."""

import inspect
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    CONFIG_NAME,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModel,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module

from ...encoder.backbone import window_size
from ...generation import hub_options
from ...pretrained import find_file, load_pretrained, load_tokenizer, read_json
from ..configuration import SSMMDLMConfig, config_overrides
from ..prompts import token_settings
from .pretrained import AUTO_CLASSES
from .resizing import set_token_rows

CODE_FOLDER = "backbone_code"
OWN_CODE_CLASSES: dict[str, Any] = {"AutoModelForMaskedLM": AUTO_CLASSES["masked"], "AutoModel": AutoModel}
CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel")
# These predict the next position, and their configs do not say so.
SHIFTED_MODEL_TYPES = ("Dream",)
NOT_SAVED = ("_name_or_path", "auto_map", "dtype", "transformers_version")


def read_backbone(
    source: str | PathLike,
    *,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    dtype: str | torch.dtype = torch.float32,
    **options: Any,
) -> tuple[SSMMDLMConfig, PreTrainedModel, PreTrainedTokenizerBase]:
    """
    Args:
        tokenizer: A tokenizer, its folder or its id. Default: the model's.
        trust_remote_code: Run the checkpoint's own code, as LLaDA and Dream need.
        options: Hub options such as `revision`, and `SSMMDLMConfig` fields such as `block_size`.
    """
    overrides, hub = config_overrides(options), hub_options(options)
    stated = stated_config(source, **hub)
    kind, auto_class, has_own_code = _choose_class(str(source), stated, trust_remote_code)
    lm = load_pretrained(auto_class, source, dtype=dtype, trust_remote_code=has_own_code, **hub)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        tokenizer = load_tokenizer(tokenizer or source, trust_remote_code=has_own_code, **{} if tokenizer else hub)
    rows = len(lm.get_input_embeddings().weight)
    if not len(tokenizer.all_special_ids) < len(tokenizer) <= rows:
        raise ValueError(
            f"The tokenizer has {len(tokenizer)} tokens, which does not fit the {rows} embeddings of {source}. "
            "Pass tokenizer, the one that the model was trained with."
        )

    mask_id = overrides.get("mask_token_id", stated.get("mask_token_id"))
    if mask_id is not None:
        tokenizer.mask_token = tokenizer.convert_ids_to_tokens(mask_id)
    known = len(tokenizer)
    tokens = token_settings(tokenizer)
    if len(tokenizer) > known:
        set_token_rows(lm, {tokenizer.mask_token_id: list(range(known))})
    is_shifted = kind == "causal" if mask_id is None else stated.get("model_type") in SHIFTED_MODEL_TYPES
    settings = {
        **tokens,
        **describe(lm),
        "backbone_kind": kind,
        "backbone_code": _class_reference(lm) if has_own_code else None,
        "separable_head": _has_separable_head(lm),
        "hidden_size": lm.get_input_embeddings().weight.shape[1],
        "num_hidden_layers": getattr(lm.config, "num_hidden_layers", 1),
        "num_attention_heads": getattr(lm.config, "num_attention_heads", 1),
        "max_position_embeddings": stated.get("max_sequence_length") or window_size(lm.base_model, tokenizer, None),
        "right_shift_logits": stated.get("right_shift_logits", is_shifted),
        # In a config that is not a diffusion model's, such as BigBird's, this name means something else.
        "block_size": None if mask_id is None else stated.get("block_size"),
        "prompt_in_blocks": kind == "causal" or has_own_code,
        "converted_from": {"source": str(source)},
    }
    return SSMMDLMConfig(**settings | overrides), lm, tokenizer


def stated_config(source: str | PathLike, **hub: Any) -> dict[str, Any]:
    """A checkpoint's config.json as it stands, or nothing if it has none."""
    path = find_file(source, CONFIG_NAME, **hub)
    return {} if path is None else read_json(path)


def describe(lm: PreTrainedModel) -> dict[str, Any]:
    """The fields of our config that change when the vocabulary grows."""
    settings = {name: value for name, value in lm.config.to_dict().items() if name not in NOT_SAVED}
    return {"backbone_config": settings, "vocab_size": len(lm.get_input_embeddings().weight)}


def _choose_class(source: str, stated: dict[str, Any], trust_remote_code: bool) -> tuple[str, Any, bool]:
    """The kind of backbone, the auto class that loads it, and whether it has its own code."""
    model_type = stated.get("model_type")
    if model_type in ("ssm_mdlm", "mdlm"):
        loader = "from_mdlm" if model_type == "mdlm" else "from_pretrained"
        raise ValueError(f"{source} is a diffusion model already. Load it with SSMMDLM.{loader}.")
    own_class = next((auto for name, auto in OWN_CODE_CLASSES.items() if name in stated.get("auto_map", ())), None)
    if own_class is not None and trust_remote_code:
        # A model of this kind attends in both directions by itself.
        return "masked", own_class, True
    config_class = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401, it is lazy
    if own_class is not None and (config_class is None or not config_class.__module__.startswith("transformers.")):
        raise ValueError(
            f"{source} has its own code, which runs only if you ask. Read it, then set trust_remote_code."
        )
    if config_class is not None and not stated.get("is_encoder_decoder"):
        says_causal = any(name.endswith(CAUSAL_ARCHITECTURES) for name in stated.get("architectures") or ())
        if config_class in MODEL_FOR_MASKED_LM_MAPPING and not says_causal:
            return "masked", AUTO_CLASSES["masked"], False
        if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
            return "causal", AUTO_CLASSES["causal"], False
    found = f"is a {model_type} model" if model_type else "has no config.json with a model_type"
    raise ValueError(
        f"{source} {found}. A backbone must be a masked or a causal language model, such as BERT or GPT-2."
    )


@torch.no_grad()
def _has_separable_head(lm: PreTrainedModel) -> bool:
    """Whether the logits are the output layer's as they are. Some models scale them, cap them or add a bias."""
    if not isinstance(head := lm.get_output_embeddings(), nn.Linear):
        return False
    projected = []
    with head.register_forward_hook(lambda module, args, output: projected.append(output)):
        logits = lm(torch.arange(2, device=lm.device)[None]).logits
    return len(projected) == 1 and logits is projected[0]


def _class_reference(lm: PreTrainedModel) -> str:
    return f"{Path(inspect.getfile(type(lm))).stem}.{type(lm).__name__}"


def save_code(lm: PreTrainedModel, folder: str | PathLike) -> None:
    Path(folder, CODE_FOLDER).mkdir(exist_ok=True)
    custom_object_save(lm, Path(folder, CODE_FOLDER))


def load_code(reference: str, source: str | PathLike, subfolder: str = "", **hub: Any) -> type[PreTrainedModel]:
    """The class that `save_code` wrote. This runs the checkpoint's code."""
    return get_class_from_dynamic_module(Path(subfolder, CODE_FOLDER, reference).as_posix(), source, **hub)
