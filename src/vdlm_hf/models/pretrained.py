"""Load pretrained parts strictly: what is missing or damaged is an error, never a default or a random weight."""

import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoTokenizer, PreTrainedTokenizerBase

Source = str | PathLike[str]

LFS_POINTER = b"version https://git-lfs"
WEIGHT_SUFFIXES = (".safetensors", ".bin")
TOKENIZER_CONFIG, TOKENIZER_FILE = "tokenizer_config.json", "tokenizer.json"
COPY_AGAIN = "Copy or download it again."


class UnreadableError(ValueError):
    """A part of a pretrained model is missing or damaged."""


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def find_file(source: Source, name: str, subfolder: str = "", **options: Any) -> str | None:
    """A file of a folder or Hub repository, or `None` if it is known to have none. Not knowing is an error."""
    name = PurePosixPath(subfolder, name).as_posix()
    if Path(source).is_dir():
        path = Path(source, name)
        # A link whose target is gone stands for a file that was lost.
        if path.is_symlink() and not path.exists():
            raise UnreadableError(f"{path} is a link to nothing. {COPY_AGAIN}")
        return str(path) if path.is_file() else None
    try:
        return hf_hub_download(str(source), name, **options)
    except RemoteEntryNotFoundError:
        return None
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise UnreadableError(
            f"There is no folder {source}, and the Hub gave no such model ({first_line(error)}). "
            "Check the name. For a private or gated model, run `hf auth login`."
        ) from error
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        if isinstance(cause := error.__cause__, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
            # A mirror's 404 may not say whether the file or the model is missing. This caches the model's listing.
            with suppress(OSError):
                snapshot_download(str(source), allow_patterns=["config.json"], **options)
        if _cached_as_absent(str(source), name, options.get("revision"), options.get("cache_dir")):
            return None
        raise UnreadableError(
            f"Cannot tell whether {source} has a {name}: the cache does not say, and the Hub gave no answer "
            f"({first_line(error)}). Check the name, try again when the Hub is reachable, or name a folder."
        ) from error


def _cached_as_absent(repo_id: str, name: str, revision: str | None, cache_dir: str | None) -> bool:
    """The cache records each file that the Hub said was absent, and the listing of a whole download."""
    with suppress(CachedRepoTreeNotFoundError):
        return name not in {f.path for f in get_cached_repo_tree(repo_id, revision=revision, cache_dir=cache_dir)}
    return try_to_load_from_cache(repo_id, name, cache_dir, revision) is not None


def read_json(path: Source, **options: Any) -> Any:
    try:
        return json.loads(Path(path).read_bytes(), **options)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UnreadableError(f"{path} is not valid JSON ({error}). {COPY_AGAIN}") from error


@contextmanager
def reading_weights(source: Source | None) -> Iterator[None]:
    """Give the cause and the remedy when the weights of a file, a folder or a repository are damaged."""
    try:
        yield
    except (SafetensorError, pickle.UnpicklingError, EOFError, json.JSONDecodeError, RuntimeError) as error:
        # torch has no class of its own for an archive that it cannot read.
        if isinstance(error, RuntimeError) and "PytorchStreamReader" not in str(error):
            raise
        if pointer := next(filter(_is_lfs_pointer, _weight_files(source)), None):
            raise UnreadableError(
                f"{pointer} is a Git LFS pointer, not the weights. Run `git lfs pull` there, or use `hf download`."
            ) from error
        raise UnreadableError(
            f"The weights of {source} are cut short, damaged or hold more than tensors ({first_line(error)}). "
            "Copy or download them again."
        ) from error


def read_tensors(path: Source) -> dict[str, torch.Tensor]:
    """The tensors of one safetensors or torch file. No other object is unpickled."""
    with reading_weights(path):
        if Path(path).suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)


def _weight_files(source: Source | None) -> list[Path]:
    if source is None:
        return []
    return [path for path in (Path(source), *Path(source).glob("*")) if path.suffix in WEIGHT_SUFFIXES]


def _is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER
    return False


def require_whole(report: Mapping[str, Any], source: Source | None, kind: str, may_lack: tuple[str, ...] = ()) -> None:
    """Raise if transformers' loading `report` names a weight of a `kind` that `source` did not supply."""
    remedy = "Check that it is this kind of model, and that its config and weights were copied whole and together."
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(may_lack)):
        raise UnreadableError(f"{source} lacks {len(missing)} weights of a {kind}, such as {missing[0]}. {remedy}")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise UnreadableError(
            f"In {source}, {name} is {tuple(found)}, but its config needs {tuple(expected)}. {remedy}"
        )


def load_pretrained(model_class: Any, source: Source, *, may_lack: tuple[str, ...] = (), **options: Any) -> Any:
    """`model_class.from_pretrained`, running no downloaded code. `may_lack` are prefixes of weights never used."""
    options = {"use_kernels": False, "trust_remote_code": False} | options
    with reading_weights(source):
        model, report = model_class.from_pretrained(
            source, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    require_whole(report, source, type(model).__name__, may_lack)
    return model


def load_tokenizer(source: Source, **options: Any) -> PreTrainedTokenizerBase:
    where = "/".join(filter(None, (str(source), options.get("subfolder"))))
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, **{"trust_remote_code": False} | options)
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file.
        raise UnreadableError(f"Cannot load the tokenizer of {where} ({first_line(error)}). {COPY_AGAIN}") from error
    # Without its vocabulary file, a tokenizer is built from its special tokens and perhaps a word boundary.
    if len(tokenizer) <= len({*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}) + 1:
        raise UnreadableError(f"The tokenizer of {where} has no vocabulary: {TOKENIZER_FILE} is missing. {COPY_AGAIN}")
    return tokenizer


def saved_tokenizer(source: Source, config: Any = None, **options: Any) -> PreTrainedTokenizerBase | None:
    """The tokenizer that was saved with one of our models, or `None` if there is no trace of one."""
    if find_file(source, TOKENIZER_CONFIG, **options):
        return load_tokenizer(source, config=config, **options)
    if path := find_file(source, TOKENIZER_FILE, **options):
        raise UnreadableError(f"{path} has no {TOKENIZER_CONFIG} beside it. Copy or download the model again.")
    return None
