"""What users of `Trainer` pass and call, and rows that teach nothing."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from platforms import apple_limits
from transformers import DataCollatorWithPadding

ROWS = Dataset.from_dict({"input_ids": [list(range(1, end)) for end in range(5, 14)], "prompt_length": [2] * 9})


def test_compute_metrics_and_predict_get_logits_and_labels(golden_model, trainer_for):
    def accuracy(evaluation):
        is_scored = evaluation.label_ids != -100
        return {"accuracy": (evaluation.predictions == evaluation.label_ids)[is_scored].mean()}

    model = golden_model("none")
    hooks = {"compute_metrics": accuracy, "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    metrics = trainer_for(model, ROWS, trainer_options=hooks).evaluate()
    logits, labels, predicted = trainer_for(model).predict(ROWS)
    assert logits.shape == (9, 12, 97) and (labels[:, :2] == -100).all()
    assert metrics["eval_accuracy"] == (logits.argmax(-1) == labels)[labels != -100].mean()
    assert metrics["eval_nll"] == pytest.approx(predicted["test_nll"])
    noisy = np.where(labels[-1] == -100, ROWS[-1]["input_ids"], 96)
    np.testing.assert_allclose(logits[-1], model(torch.tensor(noisy)[None]).logits[0].detach(), atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_stock_collator_changes_nothing(golden_model, trainer_for, side):
    model = golden_model()
    model.tokenizer.pad_token, model.tokenizer.padding_side = "<end>", side
    collator = DataCollatorWithPadding(model.tokenizer, pad_to_multiple_of=8)
    trainer = trainer_for(model, ROWS, trainer_options={"data_collator": collator})
    assert trainer.evaluate()["eval_nll"] == pytest.approx(trainer_for(model, ROWS).evaluate()["eval_nll"], abs=1e-4)
    assert trainer.data_collator is collator


def test_a_collators_labels_choose_what_is_learnt(golden_model, trainer_for):
    def collate(rows):
        ids = torch.tensor([row["input_ids"][:4] for row in rows])
        return {"input_ids": ids, "labels": ids.masked_fill(ids != 4, -100)}

    model, labels = golden_model(), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: labels.append(kwargs["labels"].flatten()), with_kwargs=True
    )
    trainer_for(model, ROWS, trainer_options={"data_collator": collate}).train()
    assert torch.cat(labels).unique().tolist() == [-100, 4]


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt_length": [1, 3]},
        {"prompt_length": [1, 9]},
        {"labels": [[1, 2, 3], [-100] * 3]},
        {"attention_mask": [[1, 1, 1], [1, 0, 0]], "prompt_length": [1, 1]},
    ],
)
def test_a_row_with_nothing_to_score_is_an_error(golden_model, trainer_for, columns):
    rows = Dataset.from_dict({"input_ids": [[1, 2, 3]] * 2} | columns)
    with pytest.raises(ValueError, match="Row 2 has no token to score"):
        trainer_for(golden_model(), rows)
    with pytest.raises(ValueError, match="no token to score"):
        trainer_for(golden_model()).with_targets(rows.to_list())


def test_validation_needs_no_float64_on_the_device(golden_model, trainer_for):
    trainer = trainer_for(golden_model(), ROWS)
    with apple_limits():
        nll = trainer.evaluate()["eval_nll"]
    assert nll == trainer.evaluate()["eval_nll"]
