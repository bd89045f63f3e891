"""Turns a public MDLM or S-SM checkpoint into our config and tensors."""

import warnings
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...generation import hub_options
from ..configuration import FEEDBACK_KINDS, SSMMDLMConfig, config_overrides
from ..feedback import LambdaHead
from ..prompts import token_settings
from .lightning import UNRESOLVED
from .sources import PublicCheckpoint, read_checkpoint

GPT2_TOKENIZER = "openai-community/gpt2"
EMBEDDING = "backbone.vocab_embed.embedding"
PUBLIC_FEEDBACK_KINDS = {"mixinputs_with_topk": "lerp", "slerp_sm": "slerp"}
HEAD_NAMES = {f"tran_head.{name}": f"lambda_head.{name}" for name in ("raw_scale", "raw_centre_neg", "raw_steep")}
OPTIONAL_HEAD_NAMES = {name: f"lambda_head.{name}" for name in ("initial_nll", "current_nll_ema")}
# The first is computed, not stored. The others serve options that the released models do not use.
UNUSED_NAMES = {"backbone.rotary_emb.inv_freq", "tran_head.raw_temperature", "R_ema"}


def backbone_names(num_layers: int) -> dict[str, str]:
    """Our name for each public parameter, in the order of the unnamed EMA list."""
    modules = [("sigma_map.mlp.0", "noise_embedding.input_proj"), ("sigma_map.mlp.2", "noise_embedding.output_proj")]
    layer = {
        "norm1": "attention_norm",
        "attn_qkv": "attention.qkv_proj",
        "attn_out": "attention.o_proj",
        "norm2": "mlp_norm",
        "mlp.0": "up_proj",
        "mlp.2": "down_proj",
        "adaLN_modulation": "modulation",
    }
    for index in range(num_layers):
        modules += [(f"blocks.{index}.{public}", f"layers.{index}.{ours}") for public, ours in layer.items()]
    output = {"norm_final": "final_norm", "linear": "lm_head", "adaLN_modulation": "final_modulation"}
    modules += [(f"output_layer.{public}", ours) for public, ours in output.items()]

    names = {EMBEDDING: "embed_tokens.weight"}
    for public, ours in modules:
        kinds = ["weight"] if "norm" in public or "attn" in public else ["weight", "bias"]
        names |= {f"backbone.{public}.{kind}": f"{ours}.{kind}" for kind in kinds}
    return names


def read_mdlm(
    source: str | PathLike,
    *,
    filename: str | None = None,
    use_ema: bool | None = None,
    tokenizer: str | PathLike | PreTrainedTokenizerBase | None = None,
    **options: Any,
) -> tuple[SSMMDLMConfig, dict[str, Tensor], PreTrainedTokenizerBase | None]:
    """
    Args:
        filename: The checkpoint within a folder or repository that holds several.
        use_ema: Averaged or raw weights. Default: averaged, if the checkpoint has both.
        tokenizer: A tokenizer, its folder or its id. Default: GPT-2's, for a vocabulary of its size.
        options: Hub options such as `revision`, and `SSMMDLMConfig` fields that override the checkpoint's. A
            checkpoint with no λ head gets no feedback, unless `feedback` asks for some; the head is then fresh.
    """
    overrides = config_overrides(options)
    checkpoint = read_checkpoint(str(source), filename, hub_options(options))
    tensors = checkpoint.tensors
    block_count = len({name.split(".")[2] for name in tensors if name.startswith("backbone.blocks.")})
    settings = {"num_hidden_layers": block_count} | checkpoint.settings | overrides
    if unresolved := [name for name, value in settings.items() if value is UNRESOLVED]:
        raise ValueError(
            f"The checkpoint states {unresolved[0]} as an interpolation, which is never run. "
            f"Pass {unresolved[0]} to SSMMDLM.from_mdlm."
        )

    has_head = any(name.startswith("tran_head.") for name in tensors)
    backbone = backbone_names(settings["num_hidden_layers"])
    _check_names(tensors, backbone | (HEAD_NAMES if has_head else {}))
    use_ema = bool(checkpoint.ema) if use_ema is None else use_ema
    if use_ema:
        tensors = tensors | _named_ema(checkpoint, list(backbone))
    if "num_attention_heads" not in settings:
        raise ValueError("The checkpoint does not state its number of attention heads. Pass num_attention_heads.")
    if "feedback" not in overrides:
        settings["feedback"] = _stated_feedback(checkpoint) if has_head else "none"

    vocab_size, hidden_size = tensors[EMBEDDING].shape
    tokenizer = _load_tokenizer(tokenizer, vocab_size)
    config = SSMMDLMConfig(
        **{
            "vocab_size": vocab_size,
            "hidden_size": hidden_size,
            "conditioning_size": len(tensors["backbone.sigma_map.mlp.0.bias"]),
            "converted_from": {"source": str(source), "filename": checkpoint.filename, "ema": use_ema},
            **({} if tokenizer is None else token_settings(tokenizer)),
            **settings,
        }
    )
    names, weights = backbone, {}
    if config.learns_lambda:
        names, weights = names | HEAD_NAMES | OPTIONAL_HEAD_NAMES, LambdaHead().state_dict(prefix="lambda_head.")
    # Copies, so that the model does not stay mapped to the file.
    weights |= {ours: tensors[name].to(torch.float32, copy=True) for name, ours in names.items() if name in tensors}
    return config, weights, tokenizer


def _check_names(tensors: dict[str, Tensor], required: dict[str, str]) -> None:
    missing = sorted(required.keys() - tensors.keys())
    surplus = sorted(tensors.keys() - required.keys() - OPTIONAL_HEAD_NAMES.keys() - UNUSED_NAMES)
    if missing or surplus:
        raise ValueError(
            f"This is not a whole MDLM or S-SM checkpoint. Missing tensors: {', '.join(missing) or 'none'}. "
            f"Surplus tensors: {', '.join(surplus) or 'none'}."
        )


def _named_ema(checkpoint: PublicCheckpoint, names: list[str]) -> dict[str, Tensor]:
    if not checkpoint.ema:
        raise ValueError(f"{checkpoint.filename} has no separate EMA weights. Leave use_ema unset.")
    if [tensor.shape for tensor in checkpoint.ema] != [checkpoint.tensors[name].shape for name in names]:
        raise ValueError(
            f"The {len(checkpoint.ema)} EMA tensors do not match the backbone's {len(names)} in number or shape. "
            "Set use_ema to false for the raw weights."
        )
    return dict(zip(names, checkpoint.ema, strict=True))


def _stated_feedback(checkpoint: PublicCheckpoint) -> str:
    stated = checkpoint.settings.get("feedback", "")
    kind = PUBLIC_FEEDBACK_KINDS.get(stated, stated)
    if kind not in FEEDBACK_KINDS:
        raise ValueError(
            f"The checkpoint has a λ head, but its kind of feedback ({stated or 'not stated'}) is not one we know. "
            f"Pass feedback, one of: {', '.join(FEEDBACK_KINDS)}."
        )
    return kind


def _load_tokenizer(tokenizer: Any, vocab_size: int) -> PreTrainedTokenizerBase | None:
    if tokenizer is None and vocab_size != SSMMDLMConfig.vocab_size:
        warnings.warn("No tokenizer was given: the model takes ids only, and its last id is the mask.", stacklevel=4)
        return None
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        name = tokenizer or GPT2_TOKENIZER
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except OSError as error:
            raise ValueError(f"Cannot load the tokenizer {name}. Pass tokenizer, a folder or a Hub id.") from error
    size = len(tokenizer) + (tokenizer.mask_token is None)
    if size != vocab_size:
        raise ValueError(
            f"The tokenizer has {size} tokens, counting the mask, but the checkpoint has {vocab_size}. "
            "Pass the tokenizer that it was trained with."
        )
    return tokenizer
