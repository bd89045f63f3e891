"""Uploads a model, its tokenizers and its card in one commit."""

import logging
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from ..models.base import ADAPTER
from ..models.loading import load_model
from ..models.pretrained import find_file, read_json
from ..models.ssm_mdlm.backbones.loading import CODE_FOLDER
from .card_scores import digest_in, holds_our_scores, tied_to, with_scores_of
from .cards import (
    CARD_NAME,
    Run,
    addressed_to,
    current_card,
    inheriting,
    read_card,
    render_card,
    save_card,
    with_metadata,
)
from .files import ADAPTER_CONFIG, CONFIG, METRICS, MODEL, is_ours, json_bytes, published_files
from .privacy import hub_id, without_private_text
from .scores import DIGEST_KEY, read_metrics, saved_tensors, tensor_hashes, weights_digest, write_metrics
from .stamp import is_edited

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
    verify: bool = True,
) -> CommitInfo:
    """Upload a saved model or adapter. The folder is only read.

    Args:
        private: Make a new repository private, and refuse a public one. Default: your account's setting.
        revision: The branch, which is created if need be.
        replace_card: Replace a card that was edited on the Hub with the folder's generated one.
        verify: Load the model first, so that a copy which nobody could load never replaces a good one.
    """
    files, api = published_files(folder), HfApi(token=token)
    adapter = read_json(Path(folder, ADAPTER_CONFIG)) if ADAPTER_CONFIG in files else None
    if adapter and CONFIG not in files and not api.repo_exists(base := adapter["base_model_name_or_path"]):
        raise ValueError(
            f"The adapter's base model {base} is neither a folder here nor on the Hub. "
            "Push from the directory that you trained in."
        )
    if broken := next((name for name, tensor in saved_tensors(folder) if tensor.isnan().any()), None):
        raise ValueError(f"The weight {broken} holds NaN, so nothing was uploaded. Push an earlier checkpoint.")
    load = cache(partial(load_model, str(folder), token=token))
    # A backbone with its own code cannot be loaded without running that code.
    if verify and not Path(folder, CODE_FOLDER).is_dir():
        load()
    card = current_card(folder, load)
    files |= _published_metrics(folder)

    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private:
        require_private(repo_id, token)
    if revision not in (None, "main") and not create_pr and not str(revision).startswith("refs/"):
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)
    remote = [file.rfilename for file in api.model_info(repo_id, revision=revision).siblings or ()]

    if adapter and CONFIG in files:
        files[ADAPTER_CONFIG] = json_bytes(adapter | {"base_model_name_or_path": repo_id})
    remote_card = ""
    if CARD_NAME in remote:
        remote_card = read_card(Path(api.hf_hub_download(repo_id, CARD_NAME, revision=revision)).parent)
    card = _choose_card(addressed_to(card, repo_id), remote_card, repo_id, replace_card)
    files[CARD_NAME] = with_metadata(card, tags=tags).encode()

    # Left in place, an earlier adapter, tokenizer or sharding would be loaded with these weights, or instead of them.
    replaced = (*MODEL, *ADAPTER, METRICS) if CONFIG in files else (METRICS,)
    stale = [name for name in remote if name not in files and is_ours(name, replaced)]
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


def require_private(repo_id: str, token: str | bool | None = None) -> None:
    """Raise if the repository exists and is public. Nothing is created, so a run can ask before it starts."""
    api = HfApi(token=token)
    try:
        info = api.model_info(repo_id if "/" in repo_id else api.get_full_repo_name(repo_id))
    except RepositoryNotFoundError:
        return
    if not info.private:
        raise ValueError(f"{info.id} exists and is public. Make it private in its settings, or choose another name.")


def push_model(model: Any, repo_id: str, *, max_shard_size: int | str = "50GB", **options: Any) -> CommitInfo:
    """Upload a model, or a `PeftModel` around one, from memory. `options` are those of `push_folder`."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size=max_shard_size)
        # PEFT saves a blank card, with the base model's path.
        Path(folder, CARD_NAME).unlink(missing_ok=True)
        if source := _unchanged_source(model, Path(folder), options.get("token")):
            _copy_scores(model, source, folder)
        else:
            save_card(render_card(model, repo_id, Run()), folder)
        return push_folder(folder, repo_id, **options)


def _unchanged_source(model: Any, saved: Path, token: str | bool | None) -> Path | None:
    """The folder that `model` was loaded from, if the card and scores there still describe it."""
    source = Path(model.name_or_path)
    if hub_id(model.name_or_path) and HfApi(token=token).repo_exists(model.name_or_path):
        # These land in the cache beside the weights, unless the repository has moved on since those were loaded.
        card_path, _ = (find_file(model.name_or_path, name, token=token) for name in (CARD_NAME, METRICS))
        source = Path(card_path).parent if card_path else source
    if not model.name_or_path or not read_card(source):
        return None
    same_weights = tensor_hashes(saved) == tensor_hashes(source)
    has_own_card = is_edited(card := read_card(source)) and not holds_our_scores(card)
    if same_weights and (has_own_card or model.generation_config.to_dict() == _sampler(model, source)):
        return source
    logger.warning("The model has changed since it was loaded from %s, so it gets a new card.", model.name_or_path)
    return None


def _sampler(model: Any, folder: Path) -> dict[str, Any]:
    return dict(model.generation_config_class.from_pretrained(folder).to_dict())


def _copy_scores(model: Any, source: Path, folder: str) -> None:
    """They are tied anew, since a later release may save the same settings differently."""
    if metrics := read_metrics(source):
        write_metrics(folder, metrics)
    card = tied_to(current_card(source, lambda: model), weights_digest(folder))
    Path(folder, CARD_NAME).write_bytes(card.encode())


def _published_metrics(folder: str | Path) -> dict[str, bytes]:
    if metrics := read_metrics(folder):
        return {METRICS: json_bytes(without_private_text(metrics) | {DIGEST_KEY: weights_digest(folder)})}
    if Path(folder, METRICS).is_file():
        logger.warning("%s holds the scores of other weights, so it is not uploaded.", Path(folder, METRICS))
    return {}


def _choose_card(local: str, remote: str, repo_id: str, replace_card: bool) -> str:
    """An edited card beats a generated one. Of two edited cards, the local one is the user's latest word."""
    if is_edited(local):
        if is_edited(remote) and remote != local:
            logger.warning("Your edited card replaces another on %s. The repository's history keeps it.", repo_id)
        return local
    if replace_card or not is_edited(remote):
        return inheriting(local, remote)
    logger.warning("Keeping the edited card of %s. To replace it, pass replace_card=True or --replace_card.", repo_id)
    if holds_our_scores(remote) and digest_in(remote) != digest_in(local):
        logger.warning("Its scores are replaced by those of the weights in this push.")
        return with_scores_of(remote, local)
    return remote
