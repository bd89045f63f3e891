"""What reaches the Hub is whole, private where asked, and beside no other weights' scores."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from tiny_diffusion import LFS_POINTER, cut, masked_model, untrained_planner, with_random_adapter
from transformers import AutoModel

import vdlm_command
from vdlm_hf.evaluation.card import add_to_card
from vdlm_hf.hub import push_folder
from vdlm_hf.hub.cards import Run, read_card, render_card, write_card
from vdlm_hf.hub.scores import read_metrics, weights_digest, write_metrics
from vdlm_hf.hub.stamp import is_edited

REPO = "me/model"
METRICS = {"bleu": 12.35}
FORMAT_1 = Path(__file__).parents[1] / "checkpoints" / "vdlm-format-1"
RESULTS = {
    "protocol": {"hub_id": None, "rows_digest": "abcdefgh", "num_fewshot": 0, "settings": {}},
    **{"task": "own", "groups": [], "metric": "accuracy", "metrics": {"accuracy": 0.6789}, "score": 0.6789},
    **{"stderr": None, "chance": None, "rows": 20, "seed": 0, "overlapping_prompts": 3},
}


def score(model, folder, metrics=METRICS):
    model.save_pretrained(folder)
    write_card(model, folder, dataset_name=None, metrics=metrics, settings={})
    write_metrics(folder, metrics)
    return folder


@pytest.fixture
def run(encoder_folder, tmp_path):
    return score(untrained_planner(encoder_folder), tmp_path / "run")


@pytest.fixture
def format_1_run(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "old")
    (folder / "metrics.json").write_text(json.dumps(METRICS))
    card = render_card(AutoModel.from_pretrained(folder), "old", Run(metrics=METRICS))
    (folder / "README.md").write_text(card, encoding="utf-8")
    return folder


def trained_further(folder):
    model = AutoModel.from_pretrained(folder)
    model.planner.slot_embedding.weight.data[-1, -1] += 1
    return model


def edit(folder):
    card = read_card(folder).replace("## Limits", "Thanks to my cat.\n\n## Limits")
    (folder / "README.md").write_text(card, encoding="utf-8")


def holding(hub, text, repo=REPO):
    return {name for name, content in hub.files(repo).items() if text.encode() in content}


def card(hub):
    return hub.files(REPO)["README.md"].decode()


def diverge(folder):
    model = AutoModel.from_pretrained(folder)
    model.planner.slot_embedding.weight.data[0] = torch.nan
    model.save_pretrained(folder)


DAMAGE = {
    "cut short": lambda folder: cut(folder / "model.safetensors"),
    "git lfs pull": lambda folder: (folder / "model.safetensors").write_text(LFS_POINTER),
    "lacks its tokenizer": lambda folder: shutil.rmtree(folder / "renderer_tokenizer"),
    "tokenizer of": lambda folder: (folder / "tokenizer.json").unlink(),
    "generation_config.json": lambda folder: (folder / "generation_config.json").unlink(),
    "not valid JSON": lambda folder: cut(folder / "config.json"),
    "holds NaN": diverge,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused_before_any_upload(hub, run, message, capsys):
    DAMAGE[message](run)
    assert vdlm_command.main(["push", str(run), REPO]) == 1
    assert message in capsys.readouterr().err
    assert not hub.repos


@pytest.mark.parametrize("is_card_edited", [False, True])
@pytest.mark.parametrize("kind", ["run", "format_1_run"])
def test_scores_go_up_until_other_weights_are_saved_over_theirs(hub, request, kind, is_card_edited):
    folder = request.getfixturevalue(kind)
    if is_card_edited:
        edit(folder)
    push_folder(folder, REPO)
    AutoModel.from_pretrained(folder, dtype="float32").push_to_hub("me/from-memory")
    assert holding(hub, "12.3") == holding(hub, "12.3", "me/from-memory") == {"README.md", "metrics.json"}
    trained_further(folder).save_pretrained(folder)
    push_folder(folder, REPO)
    AutoModel.from_pretrained(folder).push_to_hub("me/from-memory")
    assert holding(hub, "12.3") == holding(hub, "12.3", "me/from-memory") == set()
    assert "No scores were recorded" in card(hub)
    assert ("Thanks to my cat" in card(hub)) == is_card_edited


def test_an_adapter_saved_into_a_run_does_not_inherit_its_scores(hub, run):
    with_random_adapter(AutoModel.from_pretrained(run)).save_pretrained(run)
    push_folder(run, REPO)
    assert holding(hub, "12.3") == holding(hub, str(run)) == set()


def test_a_card_edited_on_the_hub_keeps_its_words_and_gets_the_new_scores(hub, run):
    push_folder(run, REPO)
    edited = card(hub).replace("## Limits", "Thanks to my cat.\n\n## Limits").replace("---", "---\nlicense: mit", 1)
    hub.commit(REPO, hub.files(REPO) | {"README.md": edited.encode()})
    push_folder(run, REPO)
    assert card(hub) == edited
    push_folder(score(trained_further(run), run, {"bleu": 67.0}), REPO)
    data = ModelCard(card(hub)).data
    assert (data.license, [result.metric_value for result in data.eval_results]) == ("mit", [67])
    assert "Thanks to my cat" in card(hub) and "| 67.0 |" in card(hub) and "12.3" not in card(hub)


def test_benchmark_rows_are_tied_to_their_weights(hub, run):
    add_to_card(AutoModel.from_pretrained(run), run, RESULTS)
    push_folder(run, REPO)
    assert all(text in card(hub) for text in ("12.3", "0.6789", "20 (3 prompts are in the training data)"))
    (model := trained_further(run)).save_pretrained(run)
    push_folder(run, REPO)
    assert "0.6789" not in card(hub)
    add_to_card(model, run, RESULTS | {"task": "other", "score": 0.5, "metrics": {"accuracy": 0.5}})
    assert "0.5000" in read_card(run) and "0.6789" not in read_card(run) and "12.3" not in read_card(run)


def test_the_digest_ignores_sharding_and_follows_the_sampler(run, tmp_path):
    model = AutoModel.from_pretrained(run)
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert weights_digest(tmp_path / "shards") == weights_digest(run)
    assert read_metrics(run) == METRICS
    model.generation_config.num_revisions += 1
    model.generation_config.save_pretrained(run)
    assert read_metrics(run) == {}


@pytest.mark.parametrize(
    ("count", "sentence"),
    [(0, "No evaluation prompt occurs"), (1200, "1,200 of the evaluation"), (None, "is not recorded")],
)
def test_the_card_states_the_overlap_and_does_not_list_it_as_a_score(count, sentence):
    text = render_card(masked_model(), "name", Run(metrics=METRICS | {"overlapping_prompts": count}))
    assert sentence in text
    assert [result.metric_type for result in ModelCard(text).data.eval_results] == ["bleu"]


def test_pefts_own_push_is_private_where_asked_and_names_no_path(hub, run):
    adapted = with_random_adapter(AutoModel.from_pretrained(run))
    hub.commit(REPO, {})
    with pytest.raises(ValueError, match="exists and is public"):
        adapted.push_to_hub(REPO, private=True)
    assert not hub.files(REPO)
    adapted.push_to_hub(REPO)
    assert "is a PEFT adapter" in card(hub)
    assert holding(hub, str(run)) == holding(hub, "12.3") == set()


def test_other_objects_keep_the_stock_push(hub, encoder_folder):
    AutoModel.from_pretrained(encoder_folder).push_to_hub(REPO)
    assert "model.safetensors" in hub.files(REPO) and not holding(hub, "vdlm_hf")


def test_paths_in_the_metrics_stay_here(hub, run):
    write_metrics(run, METRICS | {"data": {"file": str(run / "rows.jsonl"), "names": ["secret.csv"], "rows": 5}})
    push_folder(run, REPO)
    assert json.loads(hub.files(REPO)["metrics.json"])["data"] == {"names": [], "rows": 5}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_readme_with_a_licence_alone_gets_our_card_and_keeps_the_licence(hub, run, newline):
    hub.commit(REPO, {"README.md": newline.join(["---", "license: mit", "tags: [mine]", "---", ""]).encode()})
    for _ in range(2):
        push_folder(run, REPO)
        data = ModelCard(card(hub)).data
        assert data.license == "mit" and {"mine", "vdlm_hf"} <= set(data.tags)
        assert "| 12.35 |" in card(hub) and not is_edited(card(hub))


def test_an_earlier_models_tokenizer_files_are_removed(hub):
    stale = ["special_tokens_map.json", "renderer_tokenizer/tokenizer.json"]
    hub.commit(REPO, dict.fromkeys([*stale, "onnx/config.json"], b"{}"))
    masked_model().push_to_hub(REPO)
    assert "onnx/config.json" in hub.files(REPO) and not set(stale) & set(hub.files(REPO))
