"""`Trainer`'s keywords have their usual effect in the planner, renderer and RL trainers, or are refused."""

import re

import numpy as np
import pytest
import tiny
import torch
from platforms import apple_limits

from vdlm_hf.data.ordering import collate_visits

ROWS = tiny.colour_rows()
STAGES = ["planner", "renderer", "rl"]


@pytest.mark.parametrize("stage", STAGES)
def test_compute_metrics_gets_what_predict_returns(build, model, stage):
    seen = []

    def count(prediction):
        seen.append(prediction)
        return {"rows": len(prediction.label_ids)}

    trainer = build(stage, model, extras={"compute_metrics": count}, per_device_eval_batch_size=4)
    metrics, output = trainer.evaluate(ROWS[:10]), trainer.predict(ROWS[:10])
    assert metrics["eval_rows"] == output.metrics["test_rows"] == 10
    np.testing.assert_equal((seen[0].predictions, seen[0].label_ids), (output.predictions, output.label_ids))
    figures = {name[5:]: value for name, value in metrics.items() if not re.search("time|second|epoch", name)}
    assert all(output.metrics[f"test_{name}"] == pytest.approx(value) for name, value in figures.items())


def test_the_planner_predicts_the_spans_latents(build, model):
    predictions, labels, _ = build("planner", model).predict(ROWS[:8])
    answers = model.encoder([row["answer"] for row in ROWS[:8]]).cpu().numpy()
    last = (labels[..., 0] != -100).sum(1) - 1
    assert last.tolist() == [1, 2, 1, 1] * 2
    np.testing.assert_allclose(labels[range(8), last], answers, atol=1e-3)
    assert np.mean((predictions[range(8), last] - answers) ** 2) < 0.2 * np.mean(answers**2)


@pytest.mark.parametrize("kind", ["model", "latent_only"])
def test_the_renderer_predicts_its_tokens(build, request, kind):
    model = request.getfixturevalue(kind)
    logits, labels, _ = build("renderer", model, per_device_eval_batch_size=3).predict(ROWS[:8])
    written = model.renderer.tokenizer.decode(labels[0][labels[0] != -100], skip_special_tokens=True)
    assert written.startswith("Ava sees the cup.")
    assert np.mean((logits.argmax(-1) == labels)[labels != -100]) > 0.9


@pytest.mark.parametrize(("stage", "figure"), [("renderer", "exact_match"), ("rl", "reward")])
def test_a_score_does_not_depend_on_the_evaluation_batches(build, model, stage, figure):
    wrong = {"completion": "Cy sees the pen.\nThe answer is blue.", "answer": "The answer is blue."}
    rows = [*ROWS[:4], ROWS[0] | wrong]
    scores = [build(stage, model, per_device_eval_batch_size=size).evaluate(rows)[f"eval_{figure}"] for size in (4, 5)]
    assert 0.5 < scores[0] < 1 and scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize("stage", STAGES)
def test_a_data_collator_makes_every_batch(build, model, stage):
    sizes = []

    def collate(features):
        sizes.append(len(features))
        return collate_visits(features)

    trainer = build(stage, model, extras={"data_collator": collate}, max_steps=1)
    trainer.train()
    trainer.evaluate(ROWS[:5])
    assert sizes[0] == 32 and sizes[-1] == 5


def test_a_collator_that_gives_no_batch_is_told_what_to_call(build, model):
    with pytest.raises(ValueError, match="collate_visits"):
        build("planner", model, extras={"data_collator": lambda features: {"x": torch.zeros(1)}}).train()


def test_a_given_optimizer_class_is_used(build, model):
    trainer = build("planner", model, extras={"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})})
    assert isinstance(trainer.create_optimizer(), torch.optim.SGD)


@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing_factor": 0.1},
        {"neftune_noise_alpha": 5.0},
        {"train_sampling_strategy": "sequential"},
        {"dataloader_drop_last": True},
        {"extras": {"compute_loss_func": print}},
        {"extras": {"processing_class": tiny.tiny_tokenizer()}},
    ],
    ids=lambda settings: next(iter(settings.get("extras", settings))),
)
def test_what_would_have_no_effect_is_refused(build, model, settings):
    name = next(iter(settings.get("extras", settings)))
    if name == "processing_class":
        settings["extras"][name].add_tokens(["foreign"])
    with pytest.raises(ValueError, match=name):
        build("planner", model, **settings)


@pytest.mark.parametrize(
    ("stage", "settings"), [("planner", {}), ("renderer", {}), ("rl", {}), ("rl", {"use_value_network": True})]
)
def test_training_and_generating_need_nothing_that_apples_gpus_lack(build, model, stage, settings):
    with apple_limits():
        trainer = build(stage, model if stage == "rl" else None, max_steps=1, **settings)
        trainer.train()
        assert trainer.evaluate(ROWS[:2])
        assert model.generate(ROWS[0]["prompt"], do_sample=True).scores > 0


def test_the_simulated_gpu_does_refuse_float64():
    source = compile("values.double()", "vdlm_hf/simulated.py", "eval")
    values = torch.ones(1)
    with apple_limits(), pytest.raises(AssertionError, match="float64"):
        eval(source, {"values": values})
