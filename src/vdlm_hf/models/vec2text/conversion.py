"""Turn a vec2text hypothesizer and corrector into one self-contained `Vec2TextCorrector`."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from .checkpoints import (
    Checkpoint,
    CorrectorEncoderModel,
    InversionModel,
    read_tokenizer,
    read_weights,
    reading,
    under,
)
from .configuration import Vec2TextConfig, require_t5
from .embedder_conversion import convert_embedder, embedder_name
from .modeling import Vec2TextCorrector

Weights = dict[str, torch.Tensor]

HYPOTHESIZER_PROJECTIONS = {"target": "embedding_transform"}
CORRECTOR_PROJECTIONS = {
    "target": "embedding_transform_1",
    "difference": "embedding_transform_2",
    "hypothesis": "embedding_transform_3",
}
TOKEN_TABLES = ("t5.shared.weight", "t5.encoder.embed_tokens.weight", "t5.decoder.embed_tokens.weight")
LM_HEAD = "t5.lm_head.weight"
# Early T5 releases carry this table, which no version reads.
UNUSED_TENSOR = "t5.decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def convert_vec2text(
    hypothesizer: str | Path | InversionModel,
    corrector: str | Path | CorrectorEncoderModel,
    *,
    backbone: str | Path | None = None,
    embedder: str | Path | None = None,
) -> Vec2TextCorrector:
    """An fp32 model on the CPU, from two folders or Hub ids.

    The checkpoints hold no T5 config, embedder config or tokenizer, but name models that do. A name is looked for
    as a folder inside the checkpoint, then beside it, and otherwise taken as a path or a Hub id.

    Args:
        backbone: Replaces the configs' `model_name_or_path`.
        embedder: Replaces the model that `embedder_model_name` names. That name still decides the pooling.
    """
    first, second = _opened(InversionModel, hypothesizer), _opened(CorrectorEncoderModel, corrector)
    if len(names := {half.config.embedder_model_api or embedder_name(half) for half in (first, second)}) > 1:
        raise ValueError(f"The two were trained for different embedders, {' and '.join(sorted(names))}. Use a pair.")
    stored = read_weights(first.source, **first.hub_options)
    halves = (
        (first, _renamed(stored, HYPOTHESIZER_PROJECTIONS, first)),
        (second, _renamed(read_weights(second.source, **second.hub_options), CORRECTOR_PROJECTIONS, second)),
    )
    sources = [str(backbone or half.resolve(half.config.model_name_or_path)) for half, _ in halves]
    with reading(f"the T5 {sources[0]}", "Name its folder or Hub id with `backbone`."):
        t5_configs = [_t5_config(source, weights) for source, (_, weights) in zip(sources, halves, strict=True)]
        tokenizer = read_tokenizer(sources[0])
    source, size = str(embedder or first.resolve(embedder_name(first))), halves[0][1]["target.up_proj.weight"].shape[1]
    with reading(f"the embedder {source}", "Name its folder or Hub id with `embedder`."):
        encoder = convert_embedder(first, source, under("embedder.", stored), size)
    encoder.fit_projection([], None)

    repeats = [len(w["target.out_proj.weight"]) // t5.d_model for (_, w), t5 in zip(halves, t5_configs, strict=True)]
    config = Vec2TextConfig(
        encoder_config=copy.deepcopy(encoder.config),
        hypothesizer_config=t5_configs[0],
        corrector_config=t5_configs[1],
        backbone=Path(sources[0]).name if Path(sources[0]).is_dir() else sources[0],
        hypothesizer_repeat_tokens=repeats[0],
        corrector_repeat_tokens=repeats[1],
        tie_lm_head=not any(_has_own_head(weights) for _, weights in halves),
        # The pair has seen no text over its length, so one half as long again is a runaway.
        max_text_tokens=second.config.max_seq_length * 3 // 2,
        max_seq_length=second.config.max_seq_length,
        ignore_hypothesis_embedding=second.config.corrector_ignore_hypothesis_embedding,
    )
    with torch.device("meta"):
        model = Vec2TextCorrector(config, encoder)
    for network, (half, weights) in zip((model.hypothesizer, model.corrector), halves, strict=True):
        _fill(network, weights, half, config.tie_lm_head)
    model.tokenizer = tokenizer
    return model.eval()


def _opened(kind: type[Checkpoint], given: Any) -> Checkpoint:
    if isinstance(given, str | Path):
        return kind.from_pretrained(given)
    if not isinstance(given, kind):
        raise ValueError(
            f"The {kind.role} must be a folder, a Hub id or the result of {kind.__name__}.from_pretrained, "
            f"not a {type(given).__name__}."
        )
    return given


def _renamed(stored: Weights, projections: dict[str, str], checkpoint: Checkpoint) -> Weights:
    """One network's tensors under our names."""
    weights = {f"t5.{name}": tensor for name, tensor in under("encoder_decoder.", stored).items()}
    weights |= {f"layer_norm.{name}": tensor for name, tensor in under("layernorm.", stored).items()}
    weights.pop(UNUSED_TENSOR, None)
    for ours, theirs in projections.items():
        # Older correctors share one projection, and older projections have no dropout to number.
        layers = under(f"{theirs}.", stored)
        layers = layers or {name: tensor.clone() for name, tensor in under("embedding_transform.", stored).items()}
        for number, layer in (("0.", "up_proj"), ("2.", "out_proj"), ("3.", "out_proj")):
            weights |= {f"{ours}.{layer}.{name}": tensor for name, tensor in under(number, layers).items()}
    table = next((weights[name] for name in (*TOKEN_TABLES, LM_HEAD) if name in weights), None)
    if table is None or not {"target.up_proj.weight", "target.out_proj.weight"} <= set(weights):
        raise ValueError(f"{checkpoint.source} lacks the weights of a vec2text {checkpoint.role}. Check the path.")
    return weights | dict.fromkeys(TOKEN_TABLES, table)


def _has_own_head(weights: Weights) -> bool:
    return LM_HEAD in weights and not torch.equal(weights[LM_HEAD], weights[TOKEN_TABLES[0]])


def _t5_config(source: str, weights: Weights) -> Any:
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    require_t5(config)
    config.name_or_path, config.dtype, config.vocab_size = "", torch.float32, len(weights[TOKEN_TABLES[0]])
    if _has_own_head(weights):
        config.scale_decoder_outputs = False
    return config


def _fill(network: nn.Module, weights: Weights, checkpoint: Checkpoint, tie_lm_head: bool) -> None:
    """Hand the tensors to a network on the meta device, with no copy of those that are fp32 already."""
    parameters = {name: nn.Parameter(t.float()) for name, t in weights.items() if name not in TOKEN_TABLES[1:]}
    table = parameters[TOKEN_TABLES[0]]
    parameters |= dict.fromkeys(TOKEN_TABLES, table)
    if not _has_own_head(weights):
        parameters[LM_HEAD] = table if tie_lm_head else nn.Parameter(table.detach().clone())
    found, expected = ({name: t.shape for name, t in part.items()} for part in (parameters, network.state_dict()))
    if wrong := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
        shapes = [tuple(part[wrong[0]]) if wrong[0] in part else "absent" for part in (found, expected)]
        raise ValueError(
            f"{checkpoint.source} does not fit its T5 and embedder: {wrong[0]} is {shapes[0]}, but should be "
            f"{shapes[1]}. Check that it was copied whole, or name the right T5 with `backbone`."
        )
    network.load_state_dict(parameters, assign=True)
