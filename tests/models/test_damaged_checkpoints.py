"""A missing or damaged part is an error with its cause, in every loader."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny_diffusion import LFS_POINTER, cut, masked_model, untrained_planner, with_random_adapter
from transformers import AutoModel

import vdlm_command
from vdlm_hf import SSMMDLM, SpanEncoder, VDLMForLatentDiffusion, Vec2TextCorrector
from vdlm_hf.models.loading import load_model
from vdlm_hf.trainers.adapters import load_merged


@pytest.fixture(scope="module")
def originals(encoder_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    untrained_planner(encoder_folder).save_pretrained(folder / "planner")
    masked_model().save_pretrained(folder / "masked")
    tiny.tiny_encoder_folder(folder / "t5", "t5")
    shutil.copytree(encoder_folder, folder / "encoder")
    return folder


@pytest.fixture
def planner(originals, tmp_path):
    return shutil.copytree(originals / "planner", tmp_path / "planner")


@pytest.fixture(params=["planner", "masked", "encoder", "t5"])
def part(request, originals, tmp_path):
    """A folder, and the call that loads it."""
    folder = shutil.copytree(originals / request.param, tmp_path / "part")
    loaders = {
        "encoder": SpanEncoder.from_backbone,
        "t5": lambda t5: Vec2TextCorrector.from_backbone(SpanEncoder.from_backbone(originals / "encoder"), t5),
    }
    return folder, lambda: loaders.get(request.param, AutoModel.from_pretrained)(str(folder))


def rewrite(path, change):
    """Replace the file's first matrix by what `change` makes of it, or drop it for `None`."""
    weights = load_file(path)
    name = next(name for name, weight in weights.items() if weight.ndim == 2)
    weights[name] = change(weights[name])
    save_file({name: weight.clone() for name, weight in weights.items() if weight is not None}, path)


DAMAGE = {
    "cut short": cut,
    "git lfs pull": lambda path: path.write_text(LFS_POINTER),
    "lacks 1 weights": lambda path: rewrite(path, lambda weight: None),
    "but its config needs": lambda path: rewrite(path, lambda weight: weight[1:]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_weights(part, message):
    folder, load = part
    DAMAGE[message](folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load()


@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_torch_file(originals, tmp_path, share):
    folder = shutil.copytree(originals / "encoder", tmp_path / "encoder")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    cut(folder / "pytorch_model.bin", share)
    with pytest.raises(ValueError, match="cut short"):
        SpanEncoder.from_backbone(folder)


@pytest.mark.parametrize("damage", [Path.unlink, cut])
def test_a_damaged_vocabulary(part, damage):
    folder, load = part
    damage(folder / "tokenizer.json")
    with pytest.raises(ValueError, match="tokenizer of"):
        load()


@pytest.mark.parametrize("kind", ["Bert", "T5", "GPT2", "XLMRoberta"])
def test_a_tokenizer_class_that_builds_itself_without_a_vocabulary(planner, kind):
    (planner / "tokenizer.json").unlink()
    (planner / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": f"{kind}Tokenizer"}))
    with pytest.raises(ValueError, match="has no vocabulary"):
        AutoModel.from_pretrained(planner)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "renderer_tokenizer"])
def test_a_lost_tokenizer(planner, name):
    (planner / name).rename(planner / "elsewhere")
    with pytest.raises(ValueError, match="download the model again"):
        AutoModel.from_pretrained(planner)


def test_weights_that_the_config_has_no_place_for(planner):
    with pytest.raises(ValueError, match="has no place"):
        AutoModel.from_pretrained(planner, num_hidden_layers=1)


def test_another_kind_of_model_is_not_random_weights(originals):
    with pytest.raises(ValueError, match="not an SSMMDLM"):
        SSMMDLM.from_pretrained(originals / "encoder")


def test_diverged_weights(planner):
    rewrite(planner / "model.safetensors", lambda weight: weight * torch.nan)
    with pytest.raises(ValueError, match="holds NaN"):
        load_model(str(planner))


def test_diverged_weights_are_not_converted(tmp_path, capsys):
    source = shutil.copytree(Path(__file__).parents[1] / "golden" / "mdlm", tmp_path / "mdlm")
    rewrite(source / "model.safetensors", lambda weight: weight * torch.nan)
    assert vdlm_command.main(["convert", str(source), "--output_dir", str(tmp_path / "out")]) == 1
    assert "holds NaN" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("message", ["cut short", "lacks 1 weights"])
@pytest.mark.parametrize("damaged", ["planner/model.safetensors", "adapter/adapter_model.safetensors"])
def test_a_damaged_adapter_or_base(planner, tmp_path, damaged, message):
    adapter = str(tmp_path / "adapter")
    with_random_adapter(AutoModel.from_pretrained(planner)).save_pretrained(adapter)
    VDLMForLatentDiffusion.from_pretrained(adapter)
    DAMAGE[message](tmp_path / damaged)
    for load in (AutoModel.from_pretrained, lambda name: load_merged(name, AutoModel.from_pretrained)):
        with pytest.raises(ValueError, match=message):
            load(adapter)


def test_a_merged_model_saved_over_its_adapter_is_not_adapted_twice(planner, tmp_path):
    adapted = with_random_adapter(AutoModel.from_pretrained(planner))
    adapted.save_pretrained(tmp_path / "out")
    merged = adapted.merge_and_unload()
    merged.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / "out").state_dict(), merged.state_dict())
    assert (tmp_path / "out" / "adapter-1" / "adapter_model.safetensors").is_file()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes.")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_weights_get_the_mode_of_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        masked_model().save_pretrained(tmp_path, max_shard_size="10KB")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o666 & ~umask}
