import json

import pytest
import tiny
import torch
from hypothesis import settings
from transformers import AutoModel

import vdlm_command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Models this small gain nothing from threads, and test processes run side by side.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_encoding_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(folder))
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(folder))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    return tiny.tiny_encoder_folder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "colours.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny.colour_rows()))
    return str(path)


def train(folder, rows_file, *settings):
    run = {"dataset_name": rows_file, "output_dir": folder, "rl_steps": 0}
    assert vdlm_command.main(["train", *tiny.as_flags(run, tiny.RENDERER, tiny.QUIET, *settings)]) == 0
    return folder


@pytest.fixture(scope="session")
def trained_folder(tmp_path_factory, encoder_folder, rows_file):
    """What `vdlm train` makes of `tiny.colour_rows`: a planner, with a renderer that reads its context."""
    settings = {"encoder": encoder_folder, "planner_steps": 150, "renderer_steps": 400}
    return train(tmp_path_factory.mktemp("trained") / "model", rows_file, settings, tiny.PLANNER)


@pytest.fixture(scope="session")
def latent_only_folder(tmp_path_factory, trained_folder, rows_file):
    """The same planner with the paper's renderer."""
    settings = {"model_name_or_path": trained_folder, "planner_steps": 0, "renderer_steps": 200}
    return train(tmp_path_factory.mktemp("latent_only") / "model", rows_file, settings, {"renderer_context": False})


@pytest.fixture
def latent_only(latent_only_folder):
    return AutoModel.from_pretrained(latent_only_folder)


@pytest.fixture
def model(trained_folder):
    return AutoModel.from_pretrained(trained_folder)
