"""What the first release saved, with the texts that its code gave, loads, trains further and is saved anew.

Each adapter changes some of its base's texts, and names that base relative to `tests/checkpoints`.
"""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from vdlm_hf import PlannerTrainer, PlannerTrainingArguments, RendererTrainer, RendererTrainingArguments
from vdlm_hf.models.base import FORMAT_VERSION

STORED = Path(__file__).with_name("checkpoints")
PLANNER, PLANNER_ADAPTER = "vdlm-format-1", "vdlm-adapter-format-1"
RENDERER, RENDERER_ADAPTER = "renderer-format-1", "renderer-adapter-format-1"
BASES = {PLANNER_ADAPTER: PLANNER, RENDERER_ADAPTER: RENDERER}
STAGES = {
    "planner": (PlannerTrainer, PlannerTrainingArguments),
    "renderer": (RendererTrainer, RendererTrainingArguments),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The lone renderer is the planner's, saved by itself. Its weights are stored once."""
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("format_1") / "checkpoints")
    weights = load_file(STORED / PLANNER / "model.safetensors")
    own = {key.removeprefix("renderer."): value for key, value in weights.items() if key.startswith("renderer.")}
    save_file(own, folder / RENDERER / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(autouse=True)
def beside_the_bases(checkpoints, monkeypatch):
    monkeypatch.chdir(checkpoints)


def load(name):
    return AutoModel.from_pretrained(name, dtype="float32")


def saved_format(folder):
    return json.loads((folder / "config.json").read_text())["format_version"]


def expected(name):
    return json.loads((STORED / name / "expected.json").read_text())


def texts(model, name):
    stored = expected(name)
    if "prompts" in stored:
        return model.generate(stored["prompts"]).texts
    return model.invert(model.embed(stored["spans"])).texts


def trained(stage, model, folder, **extras):
    trainer_class, arguments_class = STAGES[stage]
    arguments = arguments_class(output_dir=str(folder), max_steps=3, learning_rate=1e-4, **tiny.QUIET)
    trainer = trainer_class(model, arguments, train_dataset=tiny.colour_rows(), **extras)
    assert 0 < trainer.train().training_loss < float("inf")
    trainer.save_model()


@pytest.mark.parametrize("name", [PLANNER, PLANNER_ADAPTER, RENDERER, RENDERER_ADAPTER])
def test_it_gives_its_old_texts(name):
    assert texts(load(name), name) == expected(name)["texts"]


@pytest.mark.parametrize(("adapter", "base"), BASES.items())
def test_an_adapter_loads_through_peft(adapter, base):
    assert texts(PeftModel.from_pretrained(load(base), adapter), adapter) == expected(adapter)["texts"]
    assert expected(adapter)["texts"] != expected(base)["texts"]


@pytest.mark.parametrize("name", [PLANNER, RENDERER])
def test_it_is_saved_in_the_present_format(name, tmp_path):
    assert saved_format(STORED / name) == 1
    load(name).save_pretrained(tmp_path)
    assert saved_format(tmp_path) == FORMAT_VERSION
    assert texts(load(tmp_path), name) == expected(name)["texts"]


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        ("planner", PLANNER),
        ("planner", PLANNER_ADAPTER),
        ("renderer", PLANNER),
        ("renderer", RENDERER),
        ("renderer", RENDERER_ADAPTER),
    ],
)
def test_it_trains_further(stage, name, tmp_path):
    trained(stage, name, tmp_path)
    start = load(name) if name not in BASES else PeftModel.from_pretrained(load(BASES[name]), name).merge_and_unload()
    model, before = load(tmp_path), start.state_dict()
    assert any(not torch.allclose(before[key], value) for key, value in model.state_dict().items() if key in before)
    assert saved_format(tmp_path) == FORMAT_VERSION
    # Three small steps forget nothing.
    assert texts(model, name) == expected(name)["texts"]


@pytest.mark.parametrize(("stage", "name"), [("planner", PLANNER), ("renderer", RENDERER)])
def test_it_takes_a_new_adapter(stage, name, tmp_path):
    trained(stage, name, tmp_path, peft_config=LoraConfig(r=2))
    assert (tmp_path / "adapter_config.json").is_file()
    assert texts(load(tmp_path), name) == expected(name)["texts"]
