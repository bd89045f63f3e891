import json
import resource
import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from vdlm_command import main
from vdlm_hf import PlannerTrainer, RendererTrainer
from vdlm_hf.evaluation.metrics import bleu, match_rate
from vdlm_hf.recipes import rl_stage

ROWS = tiny.colour_rows()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_finished_run_holds_a_model_a_card_and_true_scores(trained_folder, model):
    metrics, rows = (
        json.loads((trained_folder / "metrics.json").read_text()),
        read_lines(trained_folder / "predictions.jsonl"),
    )
    assert [row["text"] for row in rows] == model.generate([row["prompt"] for row in rows]).texts
    assert metrics["exact_match"] == sum(row["text"] == row["reference"] for row in rows) / len(rows) > 0.8
    assert (metrics["eval_rows"], metrics["train_rows"]) == (9, 84)
    assert "model-index" in (trained_folder / "README.md").read_text() and (trained_folder / "report.html").is_file()
    assert not (trained_folder / "checkpoints").exists()
    assert not [
        path for path in trained_folder.rglob("*.*") if str(trained_folder.parents[1]).encode() in path.read_bytes()
    ]


def test_generate_from_a_prompt_and_a_file(trained_folder, tmp_path, capsys):
    assert main(["generate", str(trained_folder), "--prompt", ROWS[1]["prompt"]]) == 0
    assert capsys.readouterr().out == ROWS[1]["completion"] + "\n"
    (tmp_path / "in.csv").write_text("Prompt\n" + "".join(row["prompt"] + "\n" for row in ROWS[:3]))
    assert main(["generate", str(trained_folder), "--input", str(tmp_path / "in.csv")]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["prompt"], row["text"]) for row in printed] == [
        (row["prompt"], row["completion"]) for row in ROWS[:3]
    ]
    assert printed[0]["steps"] == ROWS[0]["completion"].split("\n")


@pytest.mark.parametrize("stage", [PlannerTrainer, RendererTrainer])
def test_an_interrupted_run_continues_to_the_same_model(train, tmp_path, monkeypatch, stage, capsys):
    steps, compute_loss = [], stage.compute_loss

    def interrupted_once(self, *args, **kwargs):
        steps.append(self.state.global_step)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return compute_loss(self, *args, **kwargs)

    assert train("whole") == 0
    monkeypatch.setattr(stage, "compute_loss", interrupted_once)
    assert (train(save_steps=2), train(save_steps=2), train()) == (130, 0, 0)
    assert steps == [0, 1, 2, 3, 4, 5, 4, 5]
    assert "already holds this run, finished" in capsys.readouterr().err
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")), atol=0, rtol=0
    )


def test_a_disk_that_fills_during_a_checkpoint_loses_no_finished_work(train, tmp_path, monkeypatch, capsys):
    compute_loss, limits = PlannerTrainer.compute_loss, resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling_the_disk(self, *args, **kwargs):
        if self.state.global_step == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        return compute_loss(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(PlannerTrainer, "compute_loss", filling_the_disk)
        try:
            status = train(save_steps=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Free some space" in capsys.readouterr().err
    assert (train(save_steps=2), train("whole")) == (0, 0)
    assert "Continuing the planner from checkpoint-2" in capsys.readouterr().err
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")), atol=0, rtol=0
    )


def test_a_folder_with_another_run_or_other_files_is_left_alone(train, tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    assert train() == 0
    before = (tmp_path / "out" / "model.safetensors").read_bytes()
    assert (train(seed=1), train("mine")) == (1, 1)
    assert "holds a different run, which differs in seed" in capsys.readouterr().err
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == before
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_yaml_settings_flags_over_them_and_plain_text(train, tmp_path):
    (tmp_path / "prose.txt").write_text("".join(f"{row['prompt']} It is red.\n" for row in ROWS))
    (tmp_path / "run.yaml").write_text("num_slots: 2\nnum_prompt_layers: 3\nlearning_rate: 1e-3\n")
    assert train(dataset_name=tmp_path / "prose.txt", config=tmp_path / "run.yaml", num_prompt_layers=1) == 0
    config = AutoModel.from_pretrained(tmp_path / "out").config
    assert (config.num_slots, config.num_prompt_layers) == (2, 1)
    assert {row["reference"] for row in read_lines(tmp_path / "out" / "predictions.jsonl")} == {" What colour is it?"}


@pytest.mark.parametrize(("after", "outcome"), [(0.4, "undone"), (0.5, "kept")])
def test_rl_is_kept_only_if_held_out_accuracy_does_not_fall(
    train, tmp_path, trained_folder, monkeypatch, after, outcome
):
    scores = iter([0.5, after])
    monkeypatch.setattr(rl_stage, "score", lambda *_: ({"answer_accuracy": next(scores), "exact_match": 0}, []))
    bare = tmp_path / "bare.jsonl"
    bare.write_text("".join(json.dumps(row | {"answer": row["prompt"].split()[3]}) + "\n" for row in ROWS))
    start = {"model_name_or_path": trained_folder, "dataset_name": bare, "renderer_steps": 0, "learning_rate": 0}
    assert train(**start) == 0
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["rl_stage"].startswith(outcome)
    weights = [
        load_file(folder / "model.safetensors")["planner.latent_head.weight"]
        for folder in (tmp_path / "out", trained_folder)
    ]
    assert torch.equal(*weights) == (outcome == "undone")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("question,reply\na,b\n", {}, "present are: question, reply"),
        ("question,reply\na,b\n", {"prompt_column": "query"}, "no column 'query'"),
        ("prompt,completion\n", {}, "no rows"),
        ("prompt,completion\na,b\n", {}, "Too few distinct prompts"),
        ("prompt,completion\n" + "".join(f"{n},b\n" for n in range(12)), {"rl_steps": 5}, "to judge RL"),
        (None, {"max_prompt_tokens": 3}, "limit of 3 tokens"),
        (None, {"answer_template": "So {}"}, "RL cannot run"),
        (None, {"encoder_dtype": "bf16"}, "must be one of"),
        (None, {"encoder_device": "gpu"}, "not available"),
        (None, {"noise_level": -1}, "at least 0"),
        (None, {"hiden_size": 8}, "hiden_size"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_files(train, tmp_path, capsys, content, settings, message):
    if content:
        (tmp_path / "rows.csv").write_text(content)
        settings = settings | {"dataset_name": tmp_path / "rows.csv"}
    assert train(**settings) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "changes",
    [
        {"answer": ["a", "b"]},
        {"completion": "d = {}; red", "answer": "red"},
        {"prompt": None, "completion": None, "text": "red"},
    ],
)
def test_answers_that_do_not_suit_rl_skip_it(train, tmp_path, changes):
    rows = [{name: cell for name, cell in (row | changes).items() if cell is not None} for row in ROWS]
    rows = [row | {"text": f"{number} red"} if "text" in row else row for number, row in enumerate(rows)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert train(dataset_name=tmp_path / "rows.jsonl", max_steps=1) == 0
    assert "do not suit" in json.loads((tmp_path / "out" / "metrics.json").read_text())["rl_stage"]


def test_a_renderer_for_another_encoder_is_refused(train, tmp_path, trained_folder, capsys):
    assert train("other", encoder=tiny.tiny_encoder_folder(tmp_path / "encoder", seed=1)) == 0
    assert train(model_name_or_path=trained_folder, renderer_name_or_path=tmp_path / "other") == 1
    assert "made for another encoder" in capsys.readouterr().err


def test_help_imports_no_heavy_library():
    program = "import sys, vdlm_command\ntry: vdlm_command.main(['--help'])\nfinally: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("False\n")


def test_scores_group_references_by_prompt():
    prompts, references = ["p", "p", "q"], ["a b c d e", "A B C D F", "v w x y z"]
    texts = ["a b c d f", "a b c d f", "v w x y q"]
    assert match_rate(prompts, references, ["A B C D F", "A B C D F", "a b c d e"]) == pytest.approx(2 / 3)
    assert bleu(prompts, references, texts) == pytest.approx(100 * (9 / 10 * 7 / 8 * 5 / 6 * 3 / 4) ** 0.25)


def test_plain_text_of_one_span_has_no_score(train, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"ava has {number} hats\n" for number in range(40)))
    assert train(dataset_name=tmp_path / "lines.txt", max_steps=1) == 0
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["eval_rows"] == 0 and "exact_match" not in metrics
