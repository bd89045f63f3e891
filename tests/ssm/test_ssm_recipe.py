"""`vdlm train --model_type ssm_mdlm`."""

import json

import pytest
import tiny
from transformers import AutoModel

import vdlm_command
from vdlm_hf.recipes import ssm, ssm_stage


@pytest.fixture
def train(tmp_path, rows_file):
    def run(**settings):
        common = {"model_type": "ssm_mdlm", "dataset_name": rows_file, "output_dir": tmp_path / "run"}
        assert vdlm_command.main(["train", *tiny.as_flags(tiny.QUIET | common | settings)]) == 0
        return AutoModel.from_pretrained(tmp_path / "run"), json.loads((tmp_path / "run" / "metrics.json").read_text())

    return run


def test_a_new_model_stops_when_held_out_rows_are_solved(train, tmp_path, monkeypatch):
    monkeypatch.setattr(ssm_stage, "CHECK_INTERVAL", 30)
    model, metrics = train(hidden_size=64, num_hidden_layers=2, per_device_train_batch_size=16)
    assert metrics["exact_match"] == 1 and metrics["tokens_per_forward"] > 2 and metrics["ppl"] < 1.2
    assert model.config.block_size == 4 and model.generation_config.threshold is not None
    row = tiny.colour_rows()[1]
    assert model.generate(row["prompt"]).texts == [row["completion"]]
    whole, with_blank = model.prompt_ids(["Ava has a red hat", "Ava has a [MASK] hat"])
    assert with_blank == [*whole[:4], model.config.mask_token_id, whole[5]]
    names = {path.name for path in (tmp_path / "run").iterdir()}
    assert {"README.md", "report.html", "predictions.jsonl", "run.json"} <= names and "checkpoints" not in names


@pytest.mark.parametrize(("name", "use_peft"), [("bert", False), ("llama", True)])
def test_a_pretrained_model_is_fine_tuned_in_blocks(train, backbone, name, use_peft):
    settings = {"model_name_or_path": backbone(name), "use_peft": use_peft, "per_device_train_batch_size": 8}
    model, metrics = train(**settings, max_steps=30, learning_rate=1e-2)
    assert (model.lm.config.model_type, model.config.block_size) == (name, 4)
    assert metrics["ppl"] < (60 if use_peft else 8)


def test_plain_text_is_scored_by_perplexity(train, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{row['prompt']}\n" for row in tiny.colour_rows()))
    model, metrics = train(dataset_name=tmp_path / "lines.txt", max_steps=20, hidden_size=32, max_length=32)
    assert next(iter(metrics)) == "ppl" and metrics["ppl"] < 100
    assert model.config.block_size is None and model.generation_config.order == "ancestral"


def test_a_row_that_is_too_long_is_named_by_its_place_in_the_file(tmp_path, capsys):
    rows = [*tiny.colour_rows(), {"prompt": "Ava " * 50, "completion": "Red."}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = {"model_type": "ssm_mdlm", "dataset_name": tmp_path / "rows.jsonl", "output_dir": tmp_path / "run"}
    assert vdlm_command.main(["train", *tiny.as_flags(run, {"max_length": 40})]) == 1
    assert "Row 97 has" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_fastest_sampler_that_loses_nothing_is_chosen(monkeypatch):
    results = iter([(0.9, 4.0), (0.998, 3.0), (1.0, 2.0), (1.0, 1.0), (0.95, 1.0)])

    def scored(rows, speeds):
        score, speed = next(results)
        speeds.append(speed)
        return {"exact_match": score}, []

    monkeypatch.setattr(ssm, "_writer", lambda model, speeds, **settings: speeds)
    monkeypatch.setattr(ssm, "score_rows", scored)
    assert ssm.best_sampler(None, None) == {"threshold": 0.7}
