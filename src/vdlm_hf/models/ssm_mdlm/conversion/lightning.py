"""Reads a PyTorch Lightning checkpoint without importing or running anything that it names."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

# What `lookup` gives for an interpolation, which may hold code and so is never resolved.
UNRESOLVED = object()


class _Inert:
    """Stands in for every foreign class and function in the pickle, and only keeps the state it is given."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_in(name: str) -> Any:
    # The restricted unpickler fills real dicts only.
    return (lambda *args: {}) if name == "collections.defaultdict" else _Inert


def load_checkpoint(path: Path) -> dict[str, Any]:
    """The checkpoint's tensors and plain containers. OmegaConf nodes become plain values, and stay unresolved."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError, ValueError, OSError, EOFError) as error:
        raise ValueError(
            f"{path} cannot be read safely as a Lightning checkpoint. It may be truncated: download it again."
        ) from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise ValueError(f"{path} has no state_dict, so it is not a Lightning checkpoint.")
    return checkpoint


def lookup(tree: Any, dotted_path: str) -> Any:
    """The plain value at a path through dicts and OmegaConf nodes. None if it is absent."""
    for key in dotted_path.split("."):
        tree = _unwrap(tree)
        tree = tree.get(key) if isinstance(tree, dict) else None
    value = _unwrap(tree)
    if isinstance(value, str) and "${" in value:
        return UNRESOLVED
    return value if isinstance(value, int | float | str) else None


def _unwrap(node: Any) -> Any:
    if isinstance(node, _Inert) and isinstance(node.state, dict):
        return node.state.get("_content", node.state.get("_val"))
    return node
