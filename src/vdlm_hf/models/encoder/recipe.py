"""Read how a sentence-transformers model turns token states into a vector, without importing that library."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from .pooling import ACTIVATIONS

LEGACY_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass
class Recipe:
    subfolder: str = ""
    pooling: str | None = None
    head: list[Any] = field(default_factory=list)
    head_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    prefix: str = ""
    lowercase: bool = False
    window: int | None = None
    layer: int | None = None


def read_recipe(source: str, revision: str | None) -> Recipe:
    """The recipe of a sentence-transformers model, or an empty one for any other model."""

    def find(name: str, folder: str = "") -> str | None:
        return cached_file(
            source,
            name,
            subfolder=folder,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    def read(name: str, folder: str = "") -> Any:
        path = find(name, folder)
        return json.loads(Path(path).read_bytes()) if path else {}

    def refuse(what: str) -> ValueError:
        return ValueError(f"The encoder {source} uses {what}, which vdlm_hf cannot reproduce. Choose another encoder.")

    recipe = Recipe()
    if not (modules := read("modules.json")):
        return recipe
    general = read("config_sentence_transformers.json")
    recipe.prefix = general.get("prompts", {}).get(general.get("default_prompt_name"), "")
    if general.get("truncate_dim"):
        raise refuse("truncated embeddings")
    for module in modules:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Transformer":
            settings = read("sentence_bert_config.json", folder)
            recipe.subfolder, recipe.window = folder, settings.get("max_seq_length")
            recipe.lowercase = settings.get("do_lower_case", False)
        elif kind == "Pooling":
            settings = read("config.json", folder)
            if recipe.prefix and not settings.get("include_prompt", True):
                raise refuse("pooling that skips its prompt")
            modes = settings.get("pooling_mode") or [k for k, key in LEGACY_POOLING_KEYS.items() if settings.get(key)]
            recipe.pooling = modes if isinstance(modes, str) else "+".join(modes)
        elif kind == "Normalize":
            recipe.head.append("normalize")
        elif kind == "Dense":
            settings = read("config.json", folder)
            activation = settings["activation_function"].rpartition(".")[2]
            if activation not in ACTIVATIONS or settings.get("use_residual"):
                raise refuse(f"a dense layer with {activation} or a residual")
            weights = load_state_dict(find("model.safetensors", folder) or find("pytorch_model.bin", folder))
            recipe.head_weights |= {f"{len(recipe.head)}.{name}": weight for name, weight in weights.items()}
            sizes = {key: settings[key] for key in ("in_features", "out_features", "bias")}
            recipe.head.append(sizes | {"activation": activation})
        else:
            raise refuse(f"a {kind} module")
    return recipe
