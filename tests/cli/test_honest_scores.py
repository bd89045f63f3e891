"""No score passes off rows that were trained on as unseen, or stands beside other weights."""

import json
import shutil

import pytest
import tiny
from transformers import AutoModel

from vdlm_hf.evaluation.overlap import NOT_RECORDED, RECORD_NAME
from vdlm_hf.evaluation.run import evaluate

ROWS = tiny.colour_rows()
SHORT = {"max_steps": 1, "rl_steps": 0}


def results(folder):
    lines = (folder / "predictions.jsonl").read_text().splitlines()
    return json.loads((folder / "metrics.json").read_text()), {json.loads(line)["prompt"] for line in lines}


def test_a_continued_run_holds_out_only_what_was_never_trained_on(train, write_rows, tmp_path, trained_folder):
    _, held = results(trained_folder)
    longer = write_rows("longer.jsonl", [ROWS[0] | {"prompt": "Ava sees a pen."}, *reversed(ROWS)])
    assert train(model_name_or_path=trained_folder, dataset_name=longer, seed=7, **SHORT) == 0
    metrics, held_again = results(tmp_path / "out")
    assert held_again - {"Ava sees a pen."} == held and metrics["overlapping_prompts"] == 0

    # This run trains on all but one of those prompts.
    kept = min(held)
    others = write_rows("others.jsonl", [row for row in ROWS if row["prompt"] != kept])
    assert train("all", dataset_name=others, eval_dataset_name=longer, **SHORT) == 0
    trained = evaluate(tmp_path / "all", data=write_rows("held.jsonl", [r for r in ROWS if r["prompt"] in held]))
    assert train("next", model_name_or_path=tmp_path / "all", **SHORT) == 0
    metrics, unseen = results(tmp_path / "next")
    assert kept in unseen and len(unseen) == len(held) - trained.results["overlapping_prompts"] < len(held)
    assert metrics["overlapping_prompts"] == 0


def test_overlap_is_counted_in_the_output_and_the_card(train, write_rows, tmp_path, capsys):
    shouted = [row | {"prompt": row["prompt"].upper()} for row in ROWS[45:52]]
    files = {"dataset_name": write_rows("a.jsonl", ROWS[:50]), "eval_dataset_name": write_rows("b.jsonl", shouted)}
    assert train(**files, **SHORT) == 0
    assert '"overlapping_prompts": 5' in capsys.readouterr().out
    assert "5 of the evaluation prompts" in (tmp_path / "out" / "README.md").read_text()


def test_evaluating_on_training_rows_says_so(trained_folder, rows_file):
    found = evaluate(trained_folder, data=rows_file).results
    assert found["overlapping_prompts"] == results(trained_folder)[0]["train_rows"] and "overlap_note" not in found


def test_an_unrecorded_past_is_stated(train, trained_folder, tmp_path):
    start = shutil.copytree(trained_folder, tmp_path / "start", ignore=shutil.ignore_patterns(RECORD_NAME))
    assert train(model_name_or_path=start, **SHORT) == 0
    metrics, _ = results(tmp_path / "out")
    assert (metrics["overlapping_prompts"], metrics["overlap_note"]) == (None, NOT_RECORDED)
    assert "not recorded" in (tmp_path / "out" / "README.md").read_text()


def test_deleted_weights_are_rebuilt_and_changed_ones_are_kept(train, tmp_path, capsys):
    weights = tmp_path / "out" / "model.safetensors"
    assert train(**SHORT) == 0
    before = weights.read_bytes()
    weights.unlink()
    assert train(**SHORT) == 0 and weights.read_bytes() == before

    model = AutoModel.from_pretrained(tmp_path / "out")
    model.planner.latent_head.weight.data += 1
    model.save_pretrained(tmp_path / "out")
    changed = weights.read_bytes()
    assert train(**SHORT) == 1 and "has changed since" in capsys.readouterr().err
    assert weights.read_bytes() == changed != before


def test_a_failed_evaluation_keeps_the_model_and_is_resumed(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vdlm_hf.recipes.vdlm.score", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(**SHORT)
    assert AutoModel.from_pretrained(tmp_path / "out").renderer is not None
    assert train(**SHORT) == 0 and results(tmp_path / "out")[0]["eval_rows"]
