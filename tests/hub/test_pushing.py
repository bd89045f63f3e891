import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from tiny_diffusion import PROMPT, with_random_adapter
from transformers import AutoModel

import vdlm_command
from vdlm_hf.hub import push_folder
from vdlm_hf.hub.cards import read_card, write_card

REPO = "me/model"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def card(hub, repo=REPO):
    return hub.files(repo)["README.md"].decode()


def latents(model):
    return model.generate(PROMPT, render=False).latents


@pytest.fixture
def scored(folder, model):
    write_card(model, folder, dataset_name=None, metrics={"bleu": 12.5}, settings={})
    return folder


def test_every_model_comes_back_the_same(hub, any_model):
    any_model.push_to_hub("model", tags=["mine"], private=True)
    loaded = AutoModel.from_pretrained(REPO)
    torch.testing.assert_close(loaded.state_dict(), any_model.state_dict(), rtol=0, atol=0)
    assert loaded.tokenizer.get_vocab() == any_model.tokenizer.get_vocab()
    assert {"vdlm_hf", "mine"} <= set(ModelCard(card(hub)).data.tags)
    assert f'checkpoint = "{REPO}"' in card(hub)
    assert hub.private == {REPO}


def test_a_revision_selects_its_own_weights_and_settings(hub, model, tmp_path):
    before, first = model.generate(PROMPT), model.push_to_hub(REPO)
    model.planner.slot_embedding.weight.data += 1
    model.generation_config.num_revisions = 2
    model.push_to_hub(REPO)
    model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id=REPO, revision="next")
    old, new = (AutoModel.from_pretrained(REPO, revision=revision) for revision in (first.oid, "next"))
    assert old.generate(PROMPT).texts == before.texts
    assert torch.equal(old.generate(PROMPT).latents, before.latents)
    assert torch.equal(latents(new), latents(model))
    assert (old.generation_config.num_revisions, new.generation_config.num_revisions) == (0, 2)


def test_a_process_that_never_imported_the_package_loads_through_the_shim(hub, model, tmp_path):
    model.push_to_hub(REPO)
    script = f"""
import json, sys
from transformers import AutoModel
model = AutoModel.from_pretrained({REPO!r}, trust_remote_code=True)
model.save_pretrained("again")
heavy = [name for name in ("datasets", "trl", "evaluate") if name in sys.modules]
print(json.dumps([type(model).__module__, model.generate({PROMPT!r}).texts, heavy]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [type(model).__module__, model.generate(PROMPT).texts, []]
    (shim,) = (tmp_path / "again").rglob("*.py")
    assert shim.read_text().splitlines()[2:] == ["from vdlm_hf import VDLMConfig, VDLMForLatentDiffusion"]


def test_the_command_publishes_the_model_and_nothing_private(hub, folder, tmp_path_factory, capsys):
    for name in ("training_args.bin", ".lock", ".env", "checkpoints/model.safetensors", "checkpoint-1/config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("private")
    before = contents(folder)
    assert vdlm_command.main(["push", str(folder), REPO]) == 0
    tokenizers = [f"{part}tokenizer{end}.json" for part in ("", "encoder_tokenizer/") for end in ("", "_config")]
    expected = ["README.md", "config.json", "generation_config.json", "load_vdlm_hf.py", "metrics.json", *tokenizers]
    assert set(hub.files(REPO)) == {"model.safetensors", *expected}
    local = str(tmp_path_factory.getbasetemp()).encode()
    assert [name for name, content in hub.files(REPO).items() if local in content] == []
    assert "answer_accuracy" in card(hub)
    assert capsys.readouterr().out.startswith(f"{hub.url}/{REPO}/commit/")
    assert contents(folder) == before


@pytest.mark.parametrize("stage", ["/repos/create", "/preupload/", "/commit/"])
def test_a_refused_upload_leaves_the_run_intact(hub, scored, stage, capsys):
    before, hub.refuses = contents(scored), stage
    assert vdlm_command.main(["push", str(scored), REPO]) == 1
    assert "You may not write here" in capsys.readouterr().err
    assert contents(scored) == before
    assert not hub.messages


def test_what_nobody_could_load_is_refused_before_a_repository_is_made(hub, scored, tmp_path):
    with pytest.raises(ValueError, match="holds no saved model"):
        push_folder(tmp_path / "nowhere", REPO)
    config = json.loads((scored / "config.json").read_text())
    config["encoder_config"] |= {"stored": False, "source": str(tmp_path)}
    (scored / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="Push the encoder"):
        push_folder(scored, REPO)
    assert not hub.repos


def test_scores_follow_a_model_only_while_it_is_unchanged(hub, scored):
    model = AutoModel.from_pretrained(scored)
    model.push_to_hub(REPO)
    AutoModel.from_pretrained(REPO).push_to_hub("me/copy")
    assert "| 12.5 |" in card(hub)
    assert "| 12.5 |" in card(hub, "me/copy")
    assert hub.files("me/copy")["metrics.json"] == (scored / "metrics.json").read_bytes()
    model.generation_config.num_revisions += 1
    model.push_to_hub("me/resampled")
    assert "12.5" not in card(hub, "me/resampled")
    model.generation_config.num_revisions -= 1
    model.planner.slot_embedding.weight.data += 1
    model.push_to_hub(REPO)
    assert "12.5" not in card(hub)
    assert "metrics.json" not in hub.files(REPO)


def test_a_card_edited_here_is_published_as_it_is(hub, scored):
    edited = read_card(scored) + "\nThanks to my cat.\n"
    (scored / "README.md").write_text(edited, encoding="utf-8")
    push_folder(scored, REPO)
    AutoModel.from_pretrained(scored).push_to_hub("me/other")
    assert card(hub) == card(hub, "me/other") == edited


def test_a_card_edited_on_the_hub_is_kept_unless_replacing_is_asked_for(hub, scored, caplog):
    hub.commit(REPO, {"README.md": b"Written on the Hub.\n"})
    push_folder(scored, REPO)
    assert card(hub) == "Written on the Hub.\n"
    assert "replace_card" in caplog.text
    assert vdlm_command.main(["push", str(scored), REPO, "--replace_card"]) == 0
    assert "| 12.5 |" in card(hub)


def test_weights_of_an_earlier_push_do_not_shadow_new_ones(hub, model):
    hub.commit(REPO, {"model.safetensors": b"old", "adapter_config.json": b"{}", "figure.png": b"mine"})
    model.push_to_hub(REPO, max_shard_size="200KB")
    assert torch.equal(latents(AutoModel.from_pretrained(REPO)), latents(model))
    assert "figure.png" in hub.files(REPO)


def test_an_adapter_takes_a_local_base_along(hub, folder, tmp_path):
    base = AutoModel.from_pretrained(folder)
    plain, adapted = latents(base), with_random_adapter(base)
    adapted.save_pretrained(tmp_path / "adapter")
    push_folder(tmp_path / "adapter", REPO)
    shutil.rmtree(folder)
    assert not torch.allclose(latents(adapted), plain)
    torch.testing.assert_close(latents(AutoModel.from_pretrained(REPO)), latents(adapted))
    assert not any(str(tmp_path).encode() in content for content in hub.files(REPO).values())
    assert "is a PEFT adapter" in card(hub)
    with pytest.raises(ValueError, match="neither a Hub id nor a saved model"):
        push_folder(tmp_path / "adapter", REPO)


def test_an_adapter_refers_to_a_base_on_the_hub(hub, scored, tmp_path, capsys):
    push_folder(scored, "me/base")
    adapted = with_random_adapter(AutoModel.from_pretrained("me/base"))
    adapted.save_pretrained(tmp_path / "adapter")
    AutoModel.from_pretrained(tmp_path / "adapter").push_to_hub(REPO)
    assert "model.safetensors" not in hub.files(REPO)
    data = ModelCard(card(hub)).data
    assert (data.base_model, data.base_model_relation, data.eval_results) == (["me/base"], "adapter", None)
    capsys.readouterr()
    for name in (REPO, str(tmp_path / "adapter")):
        assert vdlm_command.main(["generate", name, "--prompt", PROMPT]) == 0
        assert capsys.readouterr().out == adapted.generate(PROMPT).texts[0] + "\n"
    write_card(adapted, tmp_path / "adapter", dataset_name=None, metrics={}, settings={})
    del hub.repos["me/base"]
    with pytest.raises(ValueError, match="neither a folder here nor on the Hub"):
        push_folder(tmp_path / "adapter", REPO)


def test_a_config_is_not_pushed_without_its_model(model, hub, tmp_path):
    with pytest.raises(ValueError, match="with its weights"):
        model.config.push_to_hub("me/model", private=True)
    with pytest.raises(ValueError, match="with its weights"):
        model.config.save_pretrained(tmp_path, push_to_hub=True)
