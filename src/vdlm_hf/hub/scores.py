"""Ties the scores in a folder to the weights that earned them."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..models.pretrained import UnreadableError, read_json, reading_weights
from ..writing import write_json
from .files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, METRICS, holds_whole_model, model_files

DIGEST_KEY = "weights_digest"


def saved_tensors(folder: str | Path) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that a push of the folder would upload, one at a time."""
    for path in model_files(folder).values():
        if path.suffix == ".safetensors":
            # Not mapped into memory, since Windows can neither replace nor delete a mapped file.
            with reading_weights(path), safe_open(path, "pt", backend="pread") as file:
                yield from ((name, file.get_tensor(name)) for name in file.offset_keys())


def tensor_hashes(folder: str | Path) -> dict[str, str]:
    """By name. Widening a dtype, as loading in fp32 does, changes no value and so no hash."""
    hashes = {}
    for name, tensor in saved_tensors(folder):
        widened = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        hashes[name] = hashlib.sha256(widened.flatten().numpy().data).hexdigest()
    return hashes


def weights_digest(folder: str | Path) -> str:
    """Identifies a folder's tensors, however they are sharded, and the settings with which they generate."""
    path = model_files(folder).get(GENERATION_CONFIG)
    settings = (read_json(path) if path else {}) | {"transformers_version": None}
    return hashlib.sha256(json.dumps([tensor_hashes(folder), settings], sort_keys=True).encode()).hexdigest()[:16]


def is_format_1(folder: str | Path) -> bool:
    """Format 1 recorded no digests. Saving again writes a later format, so these are the weights that it scored."""
    if not holds_whole_model(folder) or Path(folder, ADAPTER_CONFIG).is_file():
        return False
    return bool(read_json(Path(folder, CONFIG)).get("format_version") == 1)


def write_metrics(folder: str | Path, metrics: dict[str, Any]) -> None:
    """Record what was measured on the weights that the folder holds now."""
    write_json(Path(folder, METRICS), metrics | {DIGEST_KEY: weights_digest(folder)})


def read_metrics(folder: str | Path) -> dict[str, Any]:
    """The scores of the weights that a folder holds. There are none if those were changed, damaged or deleted."""
    if not Path(folder, METRICS).is_file():
        return {}
    metrics = read_json(Path(folder, METRICS))
    try:
        digest = weights_digest(folder)
    except UnreadableError:
        return {}
    recorded = metrics.pop(DIGEST_KEY, digest if is_format_1(folder) else None)
    return metrics if recorded == digest else {}
