"""Which files of a folder are published, and with what content."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..models.base import ADAPTER, SHIM_NAME
from ..models.pretrained import read_json
from ..models.ssm_mdlm.backbones.loading import CODE_FOLDER
from ..models.with_encoder import ENCODER_TOKENIZER_FOLDER, RENDERER_TOKENIZER_FOLDER
from .privacy import hub_id

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, METRICS = "adapter_config.json", "metrics.json"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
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
    "tokenization_*.py",
)
MODEL = (CONFIG, GENERATION_CONFIG, SHIM_NAME, *WEIGHTS, *TOKENIZER)
FOLDERS = ("", RENDERER_TOKENIZER_FOLDER, ENCODER_TOKENIZER_FOLDER, CODE_FOLDER)
# A list of what goes, not of what stays: a run's folder also holds pickles, logs and rows of the user's data.
PUBLISHED = (*MODEL, *ADAPTER, METRICS, "LICENSE", "LICENSE.md", "LICENSE.txt")
# The fields in which configs remember where something was loaded from.
SOURCE_FIELDS = ("*name_or_path", "name", "backbone", "source", "*_file")


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_ours(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a repository's file matches, and lies where a model keeps its files."""
    folder, _, file = name.rpartition("/")
    if folder == CODE_FOLDER:
        return SHIM_NAME in patterns and file.endswith(".py")
    return folder in FOLDERS and matches(file, patterns)


def find_files(folder: str | Path, patterns: tuple[str, ...] = PUBLISHED) -> dict[str, Path]:
    """The files that match, by their name in a repository."""
    paths = sorted(path for part in FOLDERS for path in Path(folder, part).glob("*"))
    files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in files.items() if is_ours(name, patterns)}


def holds_whole_model(folder: str | Path) -> bool:
    return Path(folder, CONFIG).is_file() and bool(find_files(folder, WEIGHTS))


def model_files(folder: str | Path) -> dict[str, Path]:
    """A folder's publishable files. An adapter takes its base model along if that is a local folder."""
    paths = find_files(folder)
    if ADAPTER_CONFIG in paths and not holds_whole_model(folder):
        base = adapter_base(folder)
        return find_files(base, MODEL) | paths if base and holds_whole_model(base) else paths
    return paths


def adapter_base(folder: str | Path) -> str | None:
    return read_json(Path(folder, ADAPTER_CONFIG)).get("base_model_name_or_path")


def published_files(folder: str | Path) -> dict[str, Path | bytes]:
    """What a push uploads, but for the card and the scores."""
    paths = model_files(folder)
    if not holds_whole_model(folder):
        if not set(ADAPTER) <= set(paths):
            raise ValueError(f"{folder} holds no saved model or adapter. Name the folder of a finished run.")
        if not ((base := adapter_base(folder)) and (hub_id(base) or holds_whole_model(base))):
            raise ValueError(
                f"The adapter's base model ({base or 'never saved'}) is neither a Hub id nor a saved model. "
                "Set `base_model_name_or_path` in its adapter_config.json, or merge the adapter and push that."
            )
    files: dict[str, Path | bytes] = {name: path for name, path in paths.items() if name != METRICS}
    for name, path in paths.items():
        if path.name in (CONFIG, "tokenizer_config.json"):
            files[name] = json_bytes(read_json(path, object_hook=_without_local_paths))
    return files


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _without_local_paths(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("stored") is False and not hub_id(fields.get("source")):
        raise ValueError(
            f"The model refers to its encoder by a local path ({fields.get('source')}), which nobody else could load. "
            "Push the encoder, and put its Hub id in each `source` of the model's config.json."
        )
    sources = [name for name, value in fields.items() if isinstance(value, str) and matches(name, SOURCE_FIELDS)]
    local = [name for name in sources if not hub_id(fields[name])]
    return {name: value for name, value in fields.items() if name not in local}
