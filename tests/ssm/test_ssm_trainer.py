import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModel, TrainerCallback


def test_training_learns_the_text(fresh_model, trainer_for):
    trainer = trainer_for(fresh_model(), max_steps=80, bf16=True)
    before = trainer.evaluate()
    assert before["eval_nll"] == pytest.approx(math.log(96), abs=3 * before["eval_nll_stderr"])
    trainer.train()
    after = trainer.evaluate()
    assert after["eval_ppl"] < 6
    assert after["eval_feedback_norm_ratio"] == pytest.approx(1, abs=1e-3)
    assert 0 < after["eval_feedback_lambda"] < 1


def test_fine_tuning_learns_to_answer_and_to_stop(fresh_model, trainer_for):
    pairs = {"prompt": ["w1", "w2 w3 w4"], "completion": ["w10 w10 w10", "w20"]}
    model = fresh_model(dropout=0.0)
    trainer_for(model, Dataset.from_dict({name: column * 8 for name, column in pairs.items()}), max_steps=300).train()
    assert model.generate(pairs["prompt"], order="confidence", temperature=0, num_steps=4).texts == pairs["completion"]


def test_validation_depends_on_its_seed_but_not_on_batches_or_padding(golden_model, trainer_for):
    rows = Dataset.from_dict({"input_ids": [list(range(length)) for length in range(3, 20)]})
    padded = rows.map(
        lambda row: {"input_ids": [96, 96, *row["input_ids"]], "attention_mask": [0, 0] + [1] * len(row["input_ids"])}
    )
    model = golden_model()
    nll = trainer_for(model, rows, per_device_eval_batch_size=1).evaluate()["eval_nll"]
    assert trainer_for(model, rows, per_device_eval_batch_size=7).evaluate()["eval_nll"] == pytest.approx(
        nll, abs=1e-4
    )
    assert trainer_for(model).evaluate(padded)["eval_nll"] == pytest.approx(nll, abs=1e-4)
    assert trainer_for(model, rows, eval_seed=1).evaluate()["eval_nll"] != pytest.approx(nll, abs=1e-3)


def test_training_masks_completions_only_and_feeds_back_in_the_band(golden_model, trainer_for):
    pairs = Dataset.from_dict({"prompt": ["w1 w1", "w1"] * 8, "completion": ["w2", "w2 w2 w2 w2"] * 8})
    model, calls = golden_model(), []
    model.register_forward_pre_hook(lambda module, args, kwargs: calls.append(kwargs), with_kwargs=True)
    trainer = trainer_for(model, pairs, max_steps=10, feedback_probability=0.5, fill_completions=False)
    trainer.train()
    gates = [call["feedback_rows"] is not None for call in calls]
    assert gates == [trainer.gate_is_open(step) for step in range(10)] and len(set(gates)) == 2
    assert sum(map(trainer.gate_is_open, range(1000))) == pytest.approx(500, abs=50)
    for call in calls:
        assert (call["labels"] != 1).all() and (call["labels"][:, 0] == -100).all()
        assert (call["labels"][~call["attention_mask"]] == -100).all()
        if call["feedback_rows"] is not None:
            assert call["feedback_rows"].tolist() == [0.2 <= time <= 0.8 for time in call["time"].tolist()]


def test_head_and_backbone_have_their_own_rates(golden_model, trainer_for):
    model = golden_model()
    head, bias = model.lambda_head.raw_scale.item(), model.lm_head.bias.detach().clone()
    rates = {"learning_rate": 1e-3, "lambda_learning_rate": 0.05}
    trainer_for(model, max_steps=1, ema_decay=0, feedback_probability=1, **rates).train()
    # Adam's first step has the size of its learning rate.
    assert abs(model.lambda_head.raw_scale.item() - head) == pytest.approx(0.05, rel=0.01)
    assert (model.lm_head.bias - bias).abs().max().item() == pytest.approx(1e-3, rel=0.01)


def test_the_result_is_the_moving_average(golden_model, trainer_for):
    model = golden_model()
    expected = model.lm_head.bias.detach().clone()

    class Follow(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            decay = [2 / 11, 3 / 12, 0.3, 0.3][state.global_step - 1]
            expected.copy_(decay * expected + (1 - decay) * model.lm_head.bias.detach())

    trainer = trainer_for(model, ema_decay=0.3, eval_strategy="steps", eval_steps=2)
    trainer.add_callback(Follow())
    trainer.train()
    torch.testing.assert_close(model.lm_head.bias.detach(), expected)
    during = [line["eval_nll"] for line in trainer.state.log_history if "eval_nll" in line]
    assert during[-1] == pytest.approx(trainer.evaluate()["eval_nll"])


@pytest.mark.parametrize("lora", [False, True])
def test_resuming_gives_the_same_model(golden_model, trainer_for, tmp_path, lora):
    options = {
        "save_strategy": "steps",
        "save_steps": 2,
        "gradient_accumulation_steps": 2,
        "lambda_follows_loss": True,
    }
    models = golden_model(), golden_model()
    for model, resume_from in zip(models, [None, str(tmp_path / "checkpoint-2")], strict=True):
        trainer_for(model, peft_config=LoraConfig(r=2) if lora else None, **options).train(resume_from)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=1e-4, rtol=0)
    if not lora:
        saved = load_file(tmp_path / "checkpoint-4" / "model.safetensors")
        assert saved["lm_head.weight"].equal(models[1].lm_head.weight.cpu())


def test_an_adapter_learns_and_reloads_with_its_head(golden_model, trainer_for, golden, device, tmp_path):
    golden_model().save_pretrained(tmp_path / "base")
    trainer = trainer_for(tmp_path / "base", peft_config=LoraConfig(r=4), max_steps=10)
    before = trainer.evaluate()["eval_nll"]
    trainer.train()
    assert trainer.evaluate()["eval_nll"] < before - 1
    trainer.save_model(tmp_path / "adapter")
    loaded = AutoModel.from_pretrained(tmp_path / "adapter").to(device)
    inputs = {"input_ids": golden["input_ids"], "feedback_rows": golden["t"] > 0}
    torch.testing.assert_close(loaded(**inputs).logits, trainer.model(**inputs).logits, atol=1e-4, rtol=0)
    assert loaded.tokenizer.mask_token_id == 96


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([1, 2, 500], {}, "outside the vocabulary"),
        ([1] * 13, {}, "context is 12"),
        ([96] * 12, {}, "mask"),
        ([1], {"max_length": 13}, "max_length"),
        ([1], {"ema_decay": 1}, "ema_decay"),
        ([1], {"feedback_probability": 2}, "feedback_probability"),
    ],
)
def test_bad_input_is_explained(fresh_model, trainer_for, ids, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(fresh_model(), Dataset.from_dict({"input_ids": [ids]}), **options).train()


def test_two_ranks_agree_with_each_other_and_validate_as_one(golden_model, golden, trainer_for, tmp_path):
    golden_model().save_pretrained(tmp_path / "start")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", "2"]
    subprocess.run([sys.executable, *launch, Path(__file__).with_name("two_ranks.py"), tmp_path], check=True)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first["ranks"] == 2 and first["head"] != golden["head_raw"][0]
    rows = Dataset.from_dict({"input_ids": [list(range(length)) for length in range(5, 20)]})
    assert trainer_for(tmp_path / "run", rows).evaluate()["eval_nll"] == pytest.approx(first["nll"], abs=1e-4)
