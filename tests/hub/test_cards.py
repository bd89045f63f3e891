import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from mock_hub import Handler
from tiny_diffusion import masked_model
from transformers import pipeline

from vdlm_hf.hub.cards import addressed_to, read_card, with_metadata, write_card
from vdlm_hf.hub.privacy import public_settings
from vdlm_hf.hub.stamp import is_edited

ROOT = Path(__file__).parents[2]
METRICS = {"answer_accuracy": 0.123456, "bleu": 40.0, "eval_rows": 1200, "loss": float("nan")}


def card_of(model, folder, dataset_name=None, metrics=METRICS, **settings):
    write_card(model, folder, dataset_name=dataset_name, metrics=metrics, settings=settings)
    return read_card(folder)


def test_the_snippet_runs(any_model, tmp_path, monkeypatch, capsys):
    any_model.save_pretrained(tmp_path)
    (snippet,) = re.findall(r"```python\n(.*?)```", card_of(any_model, tmp_path), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippet, names)
    assert type(names["model"]) is type(any_model)
    assert capsys.readouterr().out.strip()


def test_metadata_holds_the_measured_scores_and_the_public_sources(model, tmp_path):
    model.config.encoder_config.source, model.config.renderer_config.backbone = "lab/encoder", "lab/t5"
    text = card_of(model, tmp_path, "lab/train", eval_dataset_name="lab/test")
    data = ModelCard(text).data
    assert (data.base_model, data.datasets) == (["lab/t5", "lab/encoder"], ["lab/train"])
    results = [(result.dataset_type, result.metric_type, result.metric_value) for result in data.eval_results]
    assert results == [("lab/test", "answer_accuracy", 0.1235), ("lab/test", "bleu", 40)]
    assert "1,200 evaluation rows" in text


@pytest.mark.parametrize("reads_context", [True, False])
def test_the_renderer_is_described_as_it_is(model, tmp_path, reads_context):
    model.config.renderer_config.reads_context = reads_context
    text = card_of(model, tmp_path)
    assert ("reads the prompt and the committed spans" in text) == reads_context
    assert ("correct" in text) != reads_context
    assert "output.scores" in text


def test_the_advertised_task_runs_from_the_hub(hub, monkeypatch):
    model, reply = masked_model(), Handler.reply
    model.push_to_hub("me/masked")
    tag = ModelCard(hub.repos["me/masked"]["main"]["README.md"].decode()).data.pipeline_tag

    def reply_with_tag(self, content, *args, **headers):
        return reply(
            self,
            content | {"pipeline_tag": tag, "library_name": "transformers"} if isinstance(content, dict) else content,
            *args,
            **headers,
        )

    monkeypatch.setattr(Handler, "reply", reply_with_tag)
    (sample,) = pipeline(model="me/masked")("ava", seed=0, num_steps=2, return_full_text=False)
    assert sample["generated_text"] == model.generate("ava", seed=0, num_steps=2).texts[0]


def test_a_card_without_scores_claims_none(model, tmp_path):
    text = card_of(model, tmp_path, metrics={})
    assert not ModelCard(text).data.eval_results
    assert "No scores were recorded" in text


def test_no_path_or_token_reaches_the_card(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret/rows").mkdir(parents=True)
    private = {
        "output_dir": "secret",
        "encoder": "secret/rows",
        "eval_dataset_name": "secret.csv",
        "hub_token": "secret",
        "note": "see /home/secret",
        "windows": "C:\\secret",
        "home": "~/secret",
        "extra": ["hf_secretsecret"],
    }
    text = card_of(model, tmp_path, "secret/rows", **private, planner={**private, "max_prompt_tokens": 77})
    assert "secret" not in text
    assert model.name_or_path not in text
    assert "| planner.max_prompt_tokens | `77` |" in text


def test_plain_settings_are_kept():
    settings = {"encoder": "lab/encoder", "answer_template": "It is {} m/s.", "rate": 1e-3, "bf16": False}
    assert dict(public_settings(settings | {"unset": None})) == settings


def test_a_users_text_stays_text(model, tmp_path):
    hostile = "`|\n# <img src=x> [a](b) {{ 7 * 7 }}"
    text = card_of(model, tmp_path / "<b>*name*", answer_template=hostile)
    html = MarkdownIt("commonmark").enable("table").render(ModelCard(text).text)
    assert "<h1>&lt;b&gt;*name*</h1>" in html
    assert "<img" not in html
    assert json.loads(re.search(r"\| answer_template \| `(.*)` \|", text)[1]) == hostile


def test_a_generated_card_is_replaced_and_an_edited_one_is_kept(model, tmp_path, caplog):
    card_of(model, tmp_path, metrics={"bleu": 11.0})
    generated = card_of(model, tmp_path, metrics={"bleu": 22.0})
    assert "| 22.0 |" in generated
    assert not is_edited(generated.replace("\n", "\r\n"))
    for edited in (generated.replace("22.0", "23.0"), generated + "Thanks.\n", "Mine.\n"):
        (tmp_path / "README.md").write_text(edited, encoding="utf-8")
        assert card_of(model, tmp_path) == edited
    assert "was edited" in caplog.text


def test_a_card_stays_generated_when_renamed_and_tagged(model, tmp_path):
    text = with_metadata(addressed_to(card_of(model, tmp_path), "me/007"), tags="new", license="mit")
    data = ModelCard(text).data
    assert (data.model_name, data.tags[-1], data.license, len(data.eval_results)) == ("007", "new", "mit", 2)
    assert 'checkpoint = "me/007"\n' in text
    assert not is_edited(text)


def test_the_script_builds_a_reference_card_from_a_run(trained_folder, tmp_path):
    run = shutil.copytree(trained_folder, tmp_path / "qa1")
    runpy.run_path(str(ROOT / "utils" / "build_model_cards.py"))["main"]([str(run), "--output_dir", str(tmp_path)])
    results = {result.metric_type: result for result in ModelCard.load(tmp_path / "qa1.md").data.eval_results}
    assert results["bleu"].metric_value == pytest.approx(json.loads((run / "metrics.json").read_text())["bleu"], 1e-3)
    assert results["bleu"].dataset_name.startswith("bAbI task 1 ")
    assert "| planner.steps | `150` |" in (tmp_path / "qa1.md").read_text(encoding="utf-8")
