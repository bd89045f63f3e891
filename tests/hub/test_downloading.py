"""Only a file that is known to be absent counts as absent."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from tiny_diffusion import PROMPT, untrained_planner
from transformers import AutoModel, AutoTokenizer

from vdlm_hf import SpanEncoder

REPO = "lab/encoder"


def publish(hub, encoder_folder, subfolder=None):
    """With a `subfolder`, as a sentence-transformers model that pools the first token and normalises it."""
    files = {Path(subfolder or "", path.name).as_posix(): path.read_bytes() for path in Path(encoder_folder).iterdir()}
    if subfolder is not None:
        paths = {"Transformer": subfolder, "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
        files["modules.json"] = json.dumps(modules).encode()
        files["1_Pooling/config.json"] = b'{"pooling_mode_cls_token": true}'
    hub.commit(REPO, files)


@pytest.mark.parametrize("obstacle", ["offline", "throttled", "withdrawn from a mirror"])
def test_cached_weights_without_their_recipe_are_an_error(hub, encoder_folder, monkeypatch, obstacle):
    publish(hub, encoder_folder, "")
    for loader in (AutoModel, AutoTokenizer):
        loader.from_pretrained(REPO)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", obstacle == "offline")
    if obstacle == "throttled":
        hub.throttles = "modules.json"
    else:
        hub.is_mirror, hub.repos = True, {}
    with pytest.raises(ValueError, match=r"Cannot tell whether lab/encoder has a modules\.json"):
        SpanEncoder.from_backbone(REPO)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("fetch", [SpanEncoder.from_backbone, snapshot_download])
@pytest.mark.parametrize(("subfolder", "pooling"), [(None, "mean"), ("", "cls")])
def test_what_was_fetched_once_loads_offline(hub, encoder_folder, monkeypatch, fetch, subfolder, pooling, is_mirror):
    hub.is_mirror = is_mirror
    publish(hub, encoder_folder, subfolder)
    fetch(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert SpanEncoder.from_backbone(REPO).config.pooling == pooling


def test_an_unstored_encoder_in_a_subfolder_reloads(hub, encoder_folder, tmp_path):
    publish(hub, encoder_folder, "0_Transformer")
    model = untrained_planner(REPO, stored=False)
    model.save_pretrained(tmp_path / "model")
    assert model.encoder.config.revision in hub.repos[REPO]
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "model").encoder([PROMPT]), model.encoder([PROMPT]))
