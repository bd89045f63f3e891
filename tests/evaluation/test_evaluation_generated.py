"""The generated tasks and WebNLG in `vdlm evaluate`."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from sacrebleu import corpus_bleu

from vdlm_hf.data.tasks import GENERATED_TASKS
from vdlm_hf.evaluation.run import evaluate

TRIPLES = [
    {"prompt": "Zo | city | Rome", "completion": "Zo lies in the city of Rome .", "seen": True},
    {"prompt": "Zo | city | Rome", "completion": "Rome is the city where Zo is .", "seen": True},
    {
        "prompt": "Ava | job | pilot\nAva | age | 30",
        "completion": "Ava is a pilot who is 30 years old .",
        "seen": False,
    },
]


@pytest.mark.parametrize("task", GENERATED_TASKS)
def test_a_generated_task_scores_the_whole_text(task):
    texts = [row["completion"] for row in GENERATED_TASKS[task].rows(train_size=0)["test"][:4]]
    texts[0] = texts[0].partition("\n")[2]
    results = evaluate(None, task, predictions=texts, limit=4).results
    assert (results["score"], results["data"]) == (0.75, "generated")


def test_countdown_reads_the_published_layout_and_accepts_any_solution(write, tmp_path):
    write("cd3_test.jsonl", [{"input": "2,3,9,14", "output": "2+3=5,9+5=14"}])
    four = write("cd4_test.jsonl", [{"input": "1,2,3,4,10", "output": "1+2=3,3+4=7,3+7=11"}])
    results = evaluate(None, "countdown", tmp_path, predictions=["9+3=12\n12+2=14"]).results
    assert results["metrics"] == {"solved": 1, "exact_match": 0}
    assert evaluate(None, "countdown", tmp_path, predictions=["9+5=14"]).score == 0
    with pytest.raises(ValueError, match=r"Row 1 .* its solution is wrong"):
        evaluate(None, "countdown4", four, predictions=[""])


def test_webnlg_scores_seen_and_unseen_apart(write):
    texts = ["rome is the city where zo is .", "Ava is a pilot who is 30 ."]
    results = evaluate(None, "webnlg", write("test.jsonl", TRIPLES), predictions=texts).results
    unseen = corpus_bleu(texts[1:], [[TRIPLES[2]["completion"]]], force=True).score
    assert results["metrics"]["bleu_seen"] == pytest.approx(100)
    assert results["metrics"]["bleu_unseen"] == pytest.approx(unseen) and unseen < results["metrics"]["bleu"] < 100
    assert results["groups"]["unseen"] == {"score": pytest.approx(unseen / 100), "stderr": None, "rows": 1}


def test_webnlg_needs_data():
    with pytest.raises(ValueError, match="--data"):
        evaluate("no/model", "webnlg")


def test_webnlg_training_rows(write, tmp_path, monkeypatch, capsys):
    write("train.jsonl", TRIPLES)
    monkeypatch.setattr(sys, "argv", ["prepare_data.py", "webnlg", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "utils" / "prepare_data.py"), run_name="__main__")
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert rows == [{"prompt": row["prompt"], "completion": row["completion"]} for row in TRIPLES]
