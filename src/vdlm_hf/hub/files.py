"""Which files of a folder are published, and with what content."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..models.base import SHIM_NAME
from ..models.with_encoder import ENCODER_TOKENIZER_FOLDER, RENDERER_TOKENIZER_FOLDER
from .privacy import hub_id

CONFIG, ADAPTER_CONFIG, METRICS = "config.json", "adapter_config.json", "metrics.json"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors")
TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
MODEL = (CONFIG, "generation_config.json", SHIM_NAME, *WEIGHTS, *TOKENIZER)
# A list of what goes, not of what stays: a run's folder also holds pickles, logs and rows of the user's data.
PUBLISHED = (*MODEL, *ADAPTER, METRICS, "LICENSE", "LICENSE.md", "LICENSE.txt")
# The fields in which configs remember where something was loaded from.
SOURCE_FIELDS = ("_name_or_path", "name_or_path", "backbone", "source", "tokenizer_file", "vocab_file", "merges_file")


def read_metrics(folder: Path) -> dict[str, Any]:
    """The scores of the run that a folder holds, if it has any."""
    return json.loads((folder / METRICS).read_bytes()) if (folder / METRICS).is_file() else {}


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def find_files(folder: str | Path, patterns: tuple[str, ...] = PUBLISHED) -> dict[str, Path]:
    """The files that match, by their name in a repository."""
    parts = ("", RENDERER_TOKENIZER_FOLDER, ENCODER_TOKENIZER_FOLDER)
    paths = sorted(path for part in parts for path in Path(folder, part).glob("*"))
    return {p.relative_to(folder).as_posix(): p for p in paths if p.is_file() and matches(p.name, patterns)}


def holds_whole_model(folder: str | Path) -> bool:
    return Path(folder, CONFIG).is_file() and bool(find_files(folder, WEIGHTS))


def published_files(folder: str | Path) -> dict[str, Path | bytes]:
    """What a push uploads, but for the card. An adapter takes its base model along if that is a local folder."""
    paths = find_files(folder)
    if not holds_whole_model(folder):
        if not set(ADAPTER) <= set(paths):
            raise ValueError(f"{folder} holds no saved model or adapter. Name the folder of a finished run.")
        base = json.loads(paths[ADAPTER_CONFIG].read_bytes())["base_model_name_or_path"]
        if not hub_id(base):
            if not (base and holds_whole_model(base)):
                raise ValueError(
                    f"The adapter's base model ({base or 'never saved'}) is neither a Hub id nor a saved model. "
                    f"Set `base_model_name_or_path` in {paths[ADAPTER_CONFIG]}, or merge the adapter and push that."
                )
            paths = find_files(base, MODEL) | paths
    files: dict[str, Path | bytes] = dict(paths)
    for name, path in paths.items():
        if path.name in (CONFIG, "tokenizer_config.json"):
            files[name] = json_bytes(json.loads(path.read_bytes(), object_hook=_without_local_paths))
    return files


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _without_local_paths(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("stored") is False and not hub_id(fields.get("source")):
        raise ValueError(
            f"The model refers to its encoder by a local path ({fields.get('source')}), which nobody else could load. "
            "Push the encoder, and put its Hub id in each `source` of the model's config.json."
        )
    local = [name for name in SOURCE_FIELDS if isinstance(fields.get(name), str) and not hub_id(fields[name])]
    return {name: value for name, value in fields.items() if name not in local}
