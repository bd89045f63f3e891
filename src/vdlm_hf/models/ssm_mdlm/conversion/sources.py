"""Finds and reads the public checkpoint layouts: Hub safetensors with a config, and Lightning `.ckpt` files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, cached_file

from ...pretrained import find_file
from .lightning import UNRESOLVED, load_checkpoint, lookup

# Our config's fields, and where each layout keeps them.
HUB_SETTINGS = {
    "n_blocks": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "model_length": "max_position_embeddings",
    "dropout": "dropout",
    "time_conditioning": "time_conditioning",
}
LIGHTNING_SETTINGS = {
    "model.n_blocks": "num_hidden_layers",
    "model.n_heads": "num_attention_heads",
    "model.length": "max_position_embeddings",
    "model.dropout": "dropout",
    "time_conditioning": "time_conditioning",
    "algo.time_conditioning": "time_conditioning",
    "algo.tran_head.transparency_alg": "feedback",
    "algo.tran_head.fixed_lambda": "feedback_lambda",
    "algo.tran_head.mixinputs_k": "feedback_top_k",
    "algo.tran_head.slerp_n_iter": "karcher_iterations",
    "optim.sm_t_min": "feedback_min_time",
    "optim.sm_t_max": "feedback_max_time",
}


@dataclass
class PublicCheckpoint:
    """Tensors under their public names, and whichever of our config's fields the checkpoint states."""

    filename: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any]
    ema: list[Tensor] | None = None


def read_checkpoint(source: str, filename: str | None, hub_options: dict[str, Any]) -> PublicCheckpoint:
    if Path(source).is_file():
        source, filename = str(Path(source).parent), Path(source).name
    elif not Path(source).exists() and (Path(source).is_absolute() or Path(source).suffix == ".ckpt"):
        raise ValueError(f"{source} does not exist. Give a checkpoint file, a folder or a Hub id.")
    try:
        filename = filename or _only_checkpoint(source, hub_options)
        path = Path(cached_file(source, filename, **hub_options))
        if not filename.endswith(".safetensors"):
            return _read_lightning(path, filename)
        config_path = Path(cached_file(source, Path(filename).with_name(CONFIG_NAME).as_posix(), **hub_options))
    except OSError as error:
        raise ValueError(f"Cannot read a checkpoint from {source}: {error}") from error
    return _read_safetensors(path, config_path, filename)


def _only_checkpoint(source: str, hub_options: dict[str, Any]) -> str:
    if find_file(source, SAFE_WEIGHTS_NAME, **hub_options):
        return SAFE_WEIGHTS_NAME
    if Path(source).is_dir():
        names = [path.relative_to(source).as_posix() for path in Path(source).rglob("*")]
    else:
        names = list_repo_files(source, revision=hub_options.get("revision"), token=hub_options.get("token"))
    checkpoints = sorted(name for name in names if name.endswith(".ckpt"))
    if not checkpoints:
        raise ValueError(f"{source} holds neither {SAFE_WEIGHTS_NAME} nor a .ckpt file. Name the file with filename.")
    if len(checkpoints) > 1:
        raise ValueError(f"{source} holds several checkpoints. Choose one with filename: {', '.join(checkpoints)}.")
    return checkpoints[0]


def _read_safetensors(path: Path, config_path: Path, filename: str) -> PublicCheckpoint:
    try:
        config, tensors = json.loads(config_path.read_text()), load_file(path)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} or its config is damaged or truncated ({error}). Download it again.") from error
    if config.get("model_type") != "mdlm":
        raise ValueError(
            f"{config_path} is for a {config.get('model_type')!r} model, not an 'mdlm' one. "
            "A model that is already converted loads with from_pretrained."
        )
    return PublicCheckpoint(
        filename, tensors, {ours: config[key] for key, ours in HUB_SETTINGS.items() if key in config}
    )


def _read_lightning(path: Path, filename: str) -> PublicCheckpoint:
    checkpoint = load_checkpoint(path)

    def stated(key: str) -> Any:
        return lookup(checkpoint, f"hyper_parameters.config.{key}")

    # Other objectives share this backbone, and would load without complaint but sample nonsense.
    for key, supported in {"parameterization": "subs", "algo.parameterization": "subs"}.items():
        if stated(key) not in (None, UNRESOLVED, supported):
            raise ValueError(f"{path} was trained with {key}={stated(key)}. Only {supported} models can be converted.")
    settings: dict[str, Any] = {}
    for key, ours in LIGHTNING_SETTINGS.items():
        if (value := stated(key)) is not None and not (value is UNRESOLVED and ours in settings):
            settings[ours] = value
    # It changes no output.
    if settings.get("dropout") is UNRESOLVED:
        del settings["dropout"]
    ema = checkpoint.get("ema")
    return PublicCheckpoint(filename, checkpoint["state_dict"], settings, ema and ema.get("shadow_params"))
