"""SSMMDLM around pretrained masked and causal language models."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_backbones
import torch
from peft import LoraConfig
from tiny_backbones import ARCHITECTURES, CAUSAL, MASKED
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, pipeline

from vdlm_hf import SSMMDLM
from vdlm_hf.hub.cards import read_card
from vdlm_hf.models.pretrained import UnreadableError
from vdlm_hf.models.ssm_mdlm.prompts import decode_ids

IDS = torch.tensor([[2, 9, 14, 5, 20, 11, 7, 3], [2, 6, 12, 30, 3, 0, 0, 0]])
REAL = IDS != 0


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_lm_gives_its_own_logits_and_states(backbone, name):
    own, model = AutoModelForMaskedLM.from_pretrained(backbone(name)), SSMMDLM.from_backbone(backbone(name))
    ids = IDS.masked_fill(IDS == 14, model.config.mask_token_id)
    inputs = {"input_ids": ids, "attention_mask": REAL.long(), "output_hidden_states": True}
    inputs |= {"token_type_ids": (IDS > 10).long()} if name == "bert" else {}
    ours, theirs = model(**inputs), own(**inputs)
    close(ours.logits[REAL], theirs.logits[REAL])
    close(ours.hidden_states[1][REAL], theirs.hidden_states[1][REAL])
    assert model.config.separable_head == (name != "esm")


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_lm_gets_a_mask_and_sees_to_its_right(backbone, name):
    own, model = AutoModelForCausalLM.from_pretrained(backbone(name)), SSMMDLM.from_backbone(backbone(name))
    size = own.config.vocab_size
    assert (model.tokenizer.mask_token_id, model.config.vocab_size) == (size, size + 1)
    changed = IDS[:1].masked_fill(IDS[:1] == 7, 8)
    assert (model(IDS[:1]).logits[0, 2] - model(changed).logits[0, 2]).abs().max() > 1e-3
    # In blocks of one, the shifted model is the causal model again.
    causal = SSMMDLM.from_backbone(backbone(name), block_size=1)
    close(causal(IDS[:1], prompt_length=torch.tensor([3])).logits[0, 1:, :size], own(IDS[:1]).logits[0, :-1])
    unshifted = SSMMDLM.from_backbone(backbone(name), right_shift_logits=False)
    close(unshifted(IDS[:1]).logits[0, :-1], model(IDS[:1]).logits[0, 1:])


@pytest.mark.parametrize("name", ["dit", "roberta", "gpt2", "llama"])
def test_the_usual_keywords_and_padding_on_the_left(any_model, name):
    model = any_model(name)
    expected = model(IDS[1:, :5]).logits
    padded = {"input_ids": IDS[1:].roll(3, 1), "attention_mask": REAL[1:].roll(3, 1).long()}
    close(model(**padded, token_type_ids=torch.zeros(1, 8).long()).logits[:, 3:], expected)
    embeddings = model.get_input_embeddings()(IDS[1:, :5])
    close(model(inputs_embeds=embeddings, position_ids=torch.arange(5)[None], return_dict=False)[0], expected)
    output = model(**padded, output_attentions=True, output_hidden_states=True)
    assert (len(output.attentions), len(output.hidden_states)) == (2, 3)
    close(output.attentions[0][0, :, 3:, 3:].sum(-1), torch.ones(2, 5))
    assert output.attentions[0][0, :, 3, 4:].all()


def test_the_fill_mask_pipeline(backbone, any_model):
    model = any_model("bert")
    ours = pipeline("fill-mask", model=model, tokenizer=model.tokenizer)("ava has a [MASK] hat")
    assert [row["token"] for row in ours] == [
        row["token"] for row in pipeline("fill-mask", backbone("bert"))("ava has a [MASK] hat")
    ]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_saved_model_needs_nothing_of_its_source(backbone, tmp_path, name):
    source = shutil.copytree(backbone(name), tmp_path / "source")
    model = SSMMDLM.from_backbone(source)
    if name != "esm":
        assert model.extend_vocabulary([], ["Ava Ava é\n"]) == 3
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(source)
    loaded = AutoModel.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    options = {"max_new_tokens": 6}
    assert loaded.generate("Ava has", **options).sequences.equal(model.generate("Ava has", **options).sequences)
    assert AutoModel.from_pretrained(tmp_path / "saved", dtype="bfloat16")(IDS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "block_size"), [("bert", None), ("modernbert", 2), ("gpt2", 4), ("llama", None)])
def test_lora_with_checkpointing_learns_and_reloads(any_model, trainer_for, tmp_path, name, block_size):
    model, rows = any_model(name, block_size=block_size), tiny.colour_rows()[:8]
    trainer = trainer_for(model, rows, LoraConfig(r=4), max_steps=8, activation_checkpointing=True)
    before = trainer.evaluate()["eval_nll"]
    trainer.train()
    assert trainer.evaluate()["eval_nll"] < before - 0.1
    adapted = [weight for key, weight in model.named_parameters() if "lora_B" in key]
    assert len(adapted) >= 8 and all(weight.any() for weight in adapted)
    trainer.save_model()
    loaded = AutoModel.from_pretrained(tmp_path)
    close(loaded(IDS).logits, model.eval()(IDS).logits)
    assert loaded.generation_config == model.generation_config
    card = read_card(tmp_path)
    assert name in card and str(tmp_path) not in card


def test_what_a_tokenizer_loses_becomes_tokens(any_model, trainer_for):
    model, completion = any_model("bert"), "Ava has a well-red hat.\nIt is 猫 too."
    before = model(IDS).logits
    trainer = trainer_for(model, [{"prompt": "ava 狗", "completion": completion}] * 2)
    row = trainer.train_dataset[0]
    assert decode_ids(model.tokenizer, row["input_ids"][row["prompt_length"] :]) == completion
    assert model.tokenizer.unk_token_id not in row["input_ids"]
    close(model(IDS).logits[..., : before.shape[-1]], before)
    with pytest.raises(ValueError, match="cannot write the completion of row 1"):
        trainer_for(any_model("bert"), [{"prompt": "ava", "completion": completion}], extend_vocabulary=False)


def test_what_cannot_be_a_backbone_is_refused(backbone, encoder_folder, tmp_path):
    with pytest.raises(ValueError, match=r"lacks \d+ weights"):
        SSMMDLM.from_backbone(encoder_folder)
    with pytest.raises(ValueError, match="is a t5 model"):
        SSMMDLM.from_backbone(tiny.tiny_encoder_folder(tmp_path, "t5"))
    with pytest.raises(ValueError, match="cannot see the tokens on its right"):
        SSMMDLM.from_backbone(backbone("gpt_neo"))
    with pytest.raises(ValueError, match=r"llama model.*from_backbone"):
        SSMMDLM.from_pretrained(backbone("llama"))
    with pytest.raises(ValueError, match="Unknown option blok_size"):
        SSMMDLM.from_backbone(backbone("bert"), blok_size=4)


def test_a_lost_head_is_an_error_unless_the_feedback_is_changed(golden_model, tmp_path):
    golden_model("none").save_pretrained(tmp_path)
    assert AutoModel.from_pretrained(tmp_path, feedback="lerp").lambda_head.raw_scale == 0
    path = Path(tmp_path, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"feedback": "slerp"}))
    with pytest.raises(ValueError, match="lambda_head"):
        AutoModel.from_pretrained(tmp_path)


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch, trainer_for):
    monkeypatch.setenv("TOY_MARKER", str(marker := tmp_path / "ran"))
    source = tiny_backbones.own_code_folder(tmp_path / "source")
    with pytest.raises(ValueError, match="trust_remote_code"):
        SSMMDLM.from_backbone(source)
    assert not marker.exists()
    model = SSMMDLM.from_backbone(source, trust_remote_code=True)
    assert (model.tokenizer.mask_token, model.config.max_position_embeddings) == ("<|hole|>", 80)
    close(model(IDS).logits[:, 1:], model.lm(IDS).logits[:, :-1])
    assert model.generate("ava", temperature=50, seed=0).sequences.max() < len(model.tokenizer)

    trainer_for(model, [{"prompt": "ava", "completion": "red"}] * 8).train()
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(source)
    marker.unlink()
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModel.from_pretrained(tmp_path / "saved")
    assert not marker.exists()
    close(AutoModel.from_pretrained(tmp_path / "saved", trust_remote_code=True)(IDS).logits, model(IDS).logits)


def test_real_distilbert_fills_a_blank():
    try:
        model = SSMMDLM.from_backbone("distilbert/distilbert-base-uncased")
    except (OSError, UnreadableError):
        pytest.skip("DistilBERT cannot be downloaded")
    assert model.generate("Paris is the [MASK] of France.").texts == ["paris is the capital of france."]
