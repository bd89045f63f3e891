import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM

from vdlm_hf.models.ssm_mdlm import SSMMDLM, SSMMDLMConfig

FORMAT_1 = Path(__file__).with_name("format_1")


def test_the_default_is_the_public_model_with_a_slerp_head():
    with torch.device("meta"):
        plain, default = SSMMDLM(SSMMDLMConfig(feedback="none")), SSMMDLM(SSMMDLMConfig())
    assert (plain.num_parameters(), default.num_parameters()) == (169_627_218, 169_627_221)
    assert (default.config.feedback, default.config.mask_token_id) == ("slerp", 50257)


def test_a_fresh_model_predicts_uniformly(fresh_model):
    assert not fresh_model()(torch.tensor([[1, 96, 3]])).logits.any()


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForMaskedLM])
def test_saving_keeps_weights_head_tokenizer_and_settings(golden_model, device, tmp_path, auto_class):
    model = golden_model()
    model.generation_config.num_steps = 5
    model.save_pretrained(tmp_path)
    loaded = auto_class.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert loaded.generate("w1 [MASK] [MASK]", seed=0).texts == model.generate("w1 [MASK] [MASK]", seed=0).texts
    assert loaded.generation_config.num_steps == 5


def test_a_plain_model_can_load_with_a_fresh_head(golden_model, golden, tmp_path):
    golden_model("none").save_pretrained(tmp_path)
    model = SSMMDLM.from_pretrained(tmp_path, feedback="lerp", dtype=torch.bfloat16)
    masked = golden["input_ids"] == 96
    shares = model.lambda_head(golden["entropy"][masked].cpu())
    torch.testing.assert_close(shares, golden["lambda_init"][masked].cpu(), atol=2e-5, rtol=0)
    with pytest.raises(ValueError, match="Unknown feedback"):
        SSMMDLM.from_pretrained(tmp_path, feedback="slrp")


def test_a_format_1_checkpoint_still_gives_its_output(device):
    model, expected = (
        AutoModel.from_pretrained(FORMAT_1).to(device),
        json.loads((FORMAT_1 / "expected.json").read_text()),
    )
    ids = torch.tensor(expected["input_ids"], device=device)
    logits = model(ids, feedback_rows=torch.tensor([True], device=device)).logits
    torch.testing.assert_close(logits.cpu(), torch.tensor(expected["logits"]), atol=1e-4, rtol=0)
    assert model.generate(ids).sequences.tolist() == expected["sequences"]


def test_only_the_chosen_rows_get_feedback(golden_model, golden, device):
    logits = golden_model()(
        golden["input_ids"], feedback_rows=torch.tensor([False, True, False], device=device)
    ).logits
    expected = torch.stack([golden["logits"][0], golden["slerp_logits"][1], golden["logits"][2]])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_every_parameter_gets_a_gradient_under_autocast(golden_model, golden, device, checkpointing):
    model, ids = golden_model().train(), golden["input_ids"]
    if checkpointing:
        model.activation_checkpointing_enable()
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(ids, labels=golden["clean_ids"], feedback_rows=ids[:, 0] >= 0, return_logits=False).loss
    loss.backward()
    assert [name for name, part in model.named_parameters() if part.grad is None or not part.grad.any()] == []


def test_a_batch_with_no_label_has_zero_loss(golden_model, golden):
    ids = golden["clean_ids"]
    loss = golden_model()(ids, labels=torch.full_like(ids, -100), feedback_rows=ids[:, 0] >= 0).loss
    loss.backward()
    assert loss == 0


@pytest.mark.parametrize("label", [96, 97, -1])
def test_a_label_must_be_a_token_other_than_the_mask(golden_model, golden, label):
    with pytest.raises(ValueError, match="labels"):
        golden_model()(golden["input_ids"], labels=torch.full_like(golden["input_ids"], label))


@pytest.mark.parametrize(
    "settings",
    [
        {"feedback": "mean"},
        {"feedback_lambda": 1.5},
        {"hidden_size": 36},
        {"mask_token_id": 60000},
        {"feedback_top_k": 0},
        {"feedback_min_time": 0.9},
    ],
)
def test_a_config_that_cannot_work_is_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SSMMDLMConfig(**settings)


def test_the_convolution_is_a_depthwise_one_that_skips_padding(fresh_model):
    model, states = fresh_model(convolution_reach=2), torch.randn(2, 7, 32)
    kernel = model.convolution.weight.T[:, None]
    expected = states + torch.nn.functional.conv1d(states.mT, kernel, padding=2, groups=32).mT
    real = torch.arange(9).expand(2, -1) % 4 != 1
    padded = torch.ones(2, 9, 32).masked_scatter(real[..., None], states)
    torch.testing.assert_close(model.convolution(padded, model.layout(real, real))[real], expected.flatten(0, 1))
