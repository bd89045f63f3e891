"""Uploads a model, its tokenizers and its card in one commit."""

import filecmp
import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from transformers.utils import cached_file

from ..models.loading import load_model
from .cards import CARD_NAME, Run, addressed_to, read_card, render_card, with_metadata
from .files import (
    ADAPTER,
    ADAPTER_CONFIG,
    CONFIG,
    METRICS,
    WEIGHTS,
    find_files,
    json_bytes,
    matches,
    published_files,
    read_metrics,
)
from .privacy import hub_id
from .stamp import is_edited, unstamped

logger = logging.getLogger(__name__)


def push_folder(
    folder: str | Path,
    repo_id: str,
    *,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: str | list[str] | None = None,
    replace_card: bool = False,
) -> CommitInfo:
    """Upload a saved model or adapter. The folder is only read.

    Args:
        private: Make a new repository private, and refuse a public one. Default: your account's setting.
        revision: The branch, which is created if need be.
        replace_card: Replace a card that was edited on the Hub with the folder's generated one.
    """
    files, card = published_files(folder), _card_of_folder(Path(folder))
    api = HfApi(token=token)
    adapter = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes()) if ADAPTER_CONFIG in files else None
    if adapter and CONFIG not in files and not api.repo_exists(base := adapter["base_model_name_or_path"]):
        raise ValueError(
            f"The adapter's base model {base} is neither a folder here nor on the Hub. "
            "Push from the directory that you trained in."
        )
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private:
        require_private(api, repo_id)
    if revision not in (None, "main") and not create_pr and not str(revision).startswith("refs/"):
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)
    remote = [file.rfilename for file in api.model_info(repo_id, revision=revision).siblings or ()]

    if adapter and CONFIG in files:
        files[ADAPTER_CONFIG] = json_bytes(adapter | {"base_model_name_or_path": repo_id})
    remote_card = ""
    if CARD_NAME in remote and not replace_card:
        remote_card = read_card(Path(api.hf_hub_download(repo_id, CARD_NAME, revision=revision)).parent)
    card = _choose_card(addressed_to(card, repo_id), remote_card, repo_id)
    files[CARD_NAME] = with_metadata(card, tags=tags).encode()

    # Left in place, an earlier adapter or another sharding would be loaded with these weights, or instead of them.
    replaced = (*WEIGHTS, *ADAPTER, METRICS) if CONFIG in files else (METRICS,)
    stale = [name for name in remote if name not in files and matches(name, replaced)]
    if stale:
        logger.warning("This push removes an earlier model's %s. The repository's history keeps them.", stale)
    return api.create_commit(
        repo_id,
        [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*file) for file in files.items())],
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )


def require_private(api: HfApi, repo_id: str) -> None:
    if not api.model_info(repo_id).private:
        raise ValueError(f"{repo_id} exists and is public. Make it private in its settings, or choose another name.")


def push_model(model: Any, repo_id: str, *, max_shard_size: int | str = "50GB", **options: Any) -> CommitInfo:
    """Upload a model from memory. `options` are those of `push_folder`."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        if source := _unchanged_source(model, Path(folder), options.get("token")):
            for name, path in find_files(source, (CARD_NAME, METRICS)).items():
                Path(folder, name).write_bytes(path.read_bytes())
        if not read_card(folder):
            Path(folder, CARD_NAME).write_bytes(render_card(model, repo_id, Run()).encode())
        return push_folder(folder, repo_id, **options)


def _unchanged_source(model: Any, saved: Path, token: str | bool | None) -> Path | None:
    """The folder that `model` was loaded from, if the card and scores there still describe it."""
    source = Path(model.name_or_path)
    if hub_id(model.name_or_path):
        # These land in the cache beside the weights, unless the repository has moved on since those were loaded.
        options = {"token": token, "_raise_exceptions_for_missing_entries": False}
        card_path, _ = (cached_file(model.name_or_path, name, **options) for name in (CARD_NAME, METRICS))
        source = Path(card_path).parent if card_path else source
    if not model.name_or_path or not (card := read_card(source)):
        return None
    weights = list(find_files(saved, (*WEIGHTS, *ADAPTER)))
    same_weights = filecmp.cmpfiles(source, saved, weights, shallow=False)[0] == weights
    if same_weights and (is_edited(card) or model.generation_config.to_dict() == _sampler(model, source)):
        return source
    logger.warning("The model has changed since it was loaded from %s, so it gets a new card.", model.name_or_path)
    return None


def _sampler(model: Any, folder: Path) -> dict[str, Any]:
    return dict(model.generation_config_class.from_pretrained(folder).to_dict())


def _card_of_folder(folder: Path) -> str:
    card = read_card(folder)
    if unstamped(card) is not None or is_edited(card):
        return card
    return render_card(load_model(str(folder)), folder.name, Run(metrics=read_metrics(folder)))


def _choose_card(local: str, remote: str, repo_id: str) -> str:
    """An edited card beats a generated one. Of two edited cards, the local one is the user's latest word."""
    if not is_edited(remote) or remote == local:
        return local
    if is_edited(local):
        logger.warning("Your edited card replaces another on %s. The repository's history keeps that one.", repo_id)
        return local
    logger.warning(
        "Keeping the edited card of %s; check its scores. To replace it, pass replace_card=True or --replace_card.",
        repo_id,
    )
    return remote
