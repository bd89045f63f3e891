import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from vdlm_hf.vec2text import load_corrector

GOLDEN = Path(__file__).parents[1] / "golden" / "vec2text"


@pytest.fixture(scope="session")
def golden():
    values = json.loads((GOLDEN / "expected.json").read_text())
    return SimpleNamespace(folder=GOLDEN, tensors=load_file(GOLDEN / "expected.safetensors"), **values)


@pytest.fixture(scope="session")
def corrector():
    """The golden pair, on the GPU if there is one. Tests must leave it as it is."""
    model = load_corrector(GOLDEN / "hypothesizer", GOLDEN / "corrector")
    # The golden values are the corrector's alone.
    model.generation_config.max_encoder_calls = 0
    return model


@pytest.fixture
def targets(golden):
    return golden.tensors["embeddings"].clone()


@pytest.fixture
def pair(tmp_path):
    """A copy of the golden folders, to edit."""
    root = shutil.copytree(GOLDEN, tmp_path / "pair")

    def configure(*halves, **settings):
        for half in halves:
            path = root / half / "config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | settings))

    return SimpleNamespace(root=root, paths=(root / "hypothesizer", root / "corrector"), configure=configure)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
