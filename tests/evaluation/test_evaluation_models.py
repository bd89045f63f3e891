"""Evaluating models: answers, diagnosis, the output folder and the card."""

import json
import shutil

import pytest
import tiny
import torch
from huggingface_hub import ModelCard

import vdlm_command
from vdlm_hf.evaluation.answering import Planning
from vdlm_hf.evaluation.run import evaluate
from vdlm_hf.hub.stamp import is_edited


def scramble(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)


def test_texts_are_the_models_own_and_can_be_scored_again(model, rows_file, tmp_path):
    rows = tiny.colour_rows()
    evaluation = evaluate(model, data=rows_file, output_dir=tmp_path / "out", num_corrections=1)
    texts = model.generate([row["prompt"] for row in rows], num_corrections=1).texts
    assert [prediction["text"] for prediction in evaluation.predictions] == texts
    assert evaluation.score == sum(text.endswith(row["answer"]) for text, row in zip(texts, rows, strict=True)) / 96
    assert json.loads((tmp_path / "out" / "results.json").read_text()) == evaluation.results
    assert evaluate(data=rows_file, predictions=tmp_path / "out" / "predictions.jsonl").score == evaluation.score


def test_options_are_chosen_by_cosine_without_the_renderer(model, choice_rows, write):
    scramble(model.renderer.hypothesizer)
    rows = [row | {"answer": row["answer"].split()[-1][:-1], "choices": tiny.COLOURS} for row in choice_rows]
    path = write("rows.jsonl", rows)
    results = evaluate(model, data=path, answer_template="The answer is {}.", num_corrections=0).results
    assert (results["protocol"]["method"], results["chance"]) == ("cosine", 0.25) and results["score"] > 0.9


@pytest.mark.parametrize("has_choices", [False, True])
@pytest.mark.parametrize("broken, sound", [("planner", "renderer"), ("renderer", "planner")])
def test_the_diagnosis_names_the_broken_stage(broken, sound, has_choices, model, choice_rows, write):
    renderer = model.renderer
    scramble(model.planner if broken == "planner" else renderer.hypothesizer)
    path = write("rows.jsonl", choice_rows if has_choices else tiny.colour_rows()[:32])
    diagnosis = evaluate(model, data=path, diagnose=True, num_corrections=0).results["diagnosis"]
    assert diagnosis["limited_by"] == broken
    assert max(diagnosis[broken]["score"], diagnosis["together"]["score"]) < 0.6 and diagnosis[sound]["score"] > 0.9
    assert model.renderer is renderer


def test_inversion_by_a_planner_or_its_renderer(model, rows_file):
    whole, part = (evaluate(m, "inversion", rows_file, split_spans=True, num_steps=0) for m in (model, model.renderer))
    assert whole.predictions == part.predictions and whole.results["rows"] == 6 * 4 + 1 + 4
    references, texts = ([p[name] for p in whole.predictions] for name in ("reference", "text"))
    cosines = torch.cosine_similarity(*(model.encoder(side, project=False) for side in (references, texts)))
    assert whole.results["metrics"]["cosine"] == pytest.approx(cosines.mean().item(), abs=1e-4)


def test_an_interrupted_run_continues(model, rows_file, tmp_path, monkeypatch):
    monkeypatch.setattr(Planning, "rows_at_once", 4)
    options = {"data": rows_file, "limit": 10, "order": "random"}
    unbroken, generate, sizes = evaluate(model, **options), model.generate, []

    def interrupted_once(prompts, **settings):
        sizes.append(len(prompts))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return generate(prompts, **settings)

    monkeypatch.setattr(model, "generate", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, output_dir=tmp_path, **options)
    with (tmp_path / "answers" / "model.jsonl").open("a") as file:
        file.write('{"text": "of a batch that was cut"}\n{"te')
    for _ in range(2):
        assert evaluate(model, output_dir=tmp_path, **options) == unbroken
    assert sizes == [4, 4, 4, 2]


def test_a_folder_of_other_work_is_refused(model, rows_file, tmp_path):
    options = {"data": rows_file, "limit": 2, "output_dir": tmp_path / "out"}
    evaluate(model, **options)
    with pytest.raises(ValueError, match="differs in settings"):
        evaluate(model, **options, num_revisions=1)
    with pytest.raises(ValueError, match="holds other files"):
        evaluate(model, **options | {"output_dir": tmp_path})
    scramble(model.planner)
    with pytest.raises(ValueError, match="differs in weights_digest"):
        evaluate(model, **options)


def test_results_flow_into_the_card(trained_folder, rows_file, tmp_path, capsys):
    folder = shutil.copytree(trained_folder, tmp_path / "model")
    command = ["evaluate", str(folder), "--data", rows_file, "--update_card", "--no-anchor", "--limit"]
    for limit in ("3", "5", "5"):
        capsys.readouterr()
        assert vdlm_command.main([*command, limit]) == 0
    score, text = json.loads(capsys.readouterr().out)["score"], (folder / "README.md").read_text()
    entries = [entry for entry in ModelCard(text).data.eval_results if entry.dataset_name.startswith("file")]
    assert len({entry.dataset_name for entry in entries}) == 2 and entries[-1].metric_value == round(score, 4)
    assert text.count("| file |") == 2 and f" | answer_accuracy | {score:.4f} |" in text
    assert "| 5 (" in text and "prompts are in the training data" in text
    assert "`anchor=False`" in text and "colours" not in text and not is_edited(text)
    (folder / "README.md").write_text("Mine")
    assert vdlm_command.main([*command, "3"]) == 1 and (folder / "README.md").read_text() == "Mine"


def test_an_adapter_is_applied(model, choice_rows, write, tmp_path):
    peft = pytest.importorskip("peft")
    options = {"data": write("rows.jsonl", choice_rows[:2]), "num_corrections": 0}
    plain = evaluate(model, **options).predictions[0]["option_cosines"]
    linear = [name for name, part in model.named_modules() if "planner" in name and type(part) is torch.nn.Linear]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=linear[-6:], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    live, saved = (evaluate(m, **options).predictions[0]["option_cosines"] for m in (adapted, tmp_path / "adapter"))
    assert saved == pytest.approx(live, abs=1e-4) and saved != pytest.approx(plain, abs=1e-4)


def test_a_masked_diffusion_model_chooses_and_writes(fond_of_red, write):
    row = {"prompt": "what colour ?", "completion": "red red"}
    assert evaluate(fond_of_red, data=write("a.jsonl", [row]), max_new_tokens=2, temperature=0).score == 1
    choice = row | {"choices": ["cup hat", "red red", "pen"]}
    assert evaluate(fond_of_red, data=write("b.jsonl", [choice])).score == 1


def test_what_a_model_cannot_do_is_explained(model, masked_model, rows_file, write):
    long = write("long.jsonl", [{"prompt": "red " * 5000, "completion": "red"}])
    for candidate, options, message in [
        (model.renderer, {}, "takes no prompts"),
        (masked_model, {"task": "inversion"}, "needs a renderer"),
        (masked_model, {"diagnose": True}, "needs a planner"),
        (model, {"num_correction": 1}, "Unknown generation option"),
        (model, {"data": long}, "longer than the limit"),
        (masked_model, {"data": long}, "context"),
        (None, {}, "either a model or"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(candidate, **{"data": rows_file} | options)
