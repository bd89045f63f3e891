"""An encoder gives the vectors of its own library, or an error."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoConfig, AutoModel

from vdlm_hf import SpanEncoder, VDLMForLatentDiffusion

TEXTS = ["Ava has a red hat.", "no"]
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(scope="module")
def saved(encoder_folder, tmp_path_factory):
    modules = [Transformer(encoder_folder), Pooling(48, "cls"), Dense(48, 12), Normalize()]
    folder = tmp_path_factory.mktemp("embedder")
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def embedder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "embedder")


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("name", ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_a_lost_part_of_the_recipe_is_an_error(embedder, name):
    (embedder / name).unlink()
    with pytest.raises(ValueError, match=r"lacks .*(json|safetensors)"):
        SpanEncoder.from_backbone(embedder)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "pooler_output"}}}),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": False}}),
        ("sentence_bert_config.json", {"setting_of_a_later_release": 1}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("config_sentence_transformers.json", {"truncate_dim": 4}),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
        ("2_Dense/config.json", {"use_residual": True}),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused(embedder, name, fields):
    update(embedder / name, **fields)
    with pytest.raises(ValueError, match="cannot reproduce"):
        SpanEncoder.from_backbone(embedder)


def test_a_repositorys_own_module_is_not_taken_for_the_librarys(embedder):
    modules = json.loads((embedder / "modules.json").read_text())
    modules[0]["type"] = "custom_st.Transformer"
    (embedder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match=r"custom_st\.Transformer"):
        SpanEncoder.from_backbone(embedder)


def test_an_embedder_with_a_chat_template_is_refused(tmp_path):
    folder, tokenizer = tiny.tiny_encoder_folder(tmp_path / "base"), tiny.tiny_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}the answer is {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    SentenceTransformer(modules=[Transformer(folder), Pooling(48)], device="cpu").save(
        str(tmp_path / "chat"), create_model_card=False
    )
    with pytest.raises(ValueError, match="a chat template"):
        SpanEncoder.from_backbone(tmp_path / "chat")


def test_settings_under_an_old_file_name_count(embedder):
    (embedder / "sentence_bert_config.json").unlink()
    (embedder / "sentence_roberta_config.json").write_text('{"max_seq_length": 9}')
    encoder, peer = SpanEncoder.from_backbone(embedder), SentenceTransformer(str(embedder), device="cpu")
    assert encoder.config.window == peer.max_seq_length == 9
    np.testing.assert_allclose(encoder(TEXTS), peer.encode(TEXTS), atol=1e-5)


def test_a_pooling_that_the_dense_layer_cannot_take_is_refused(embedder):
    with pytest.raises(ValueError, match="takes 48 values"):
        SpanEncoder.from_backbone(embedder, pooling="cls+mean")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("clip", {"text_config": LAYERS, "vision_config": LAYERS}), ("vit", LAYERS), ("dpr", LAYERS)],
)
def test_a_model_without_token_states_is_refused(tmp_path, kind, settings):
    AutoModel.from_config(AutoConfig.for_model(kind, **settings)).save_pretrained(tmp_path)
    tiny.tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"A {kind} model is no text encoder"):
        SpanEncoder.from_backbone(tmp_path)


@pytest.mark.parametrize("texts", ["hello", ["no", None]])
def test_anything_but_a_list_of_texts_is_refused(encoder_folder, texts):
    encoder = SpanEncoder.from_backbone(encoder_folder)
    for call in (encoder, encoder.span_ids):
        with pytest.raises(ValueError, match="a list of texts"):
            call(texts)


def test_a_stored_encoder_is_never_rounded(encoder_folder):
    vectors = [SpanEncoder.from_backbone(encoder_folder, dtype=dtype)(TEXTS) for dtype in ("auto", torch.bfloat16)]
    assert torch.equal(*vectors)


def test_a_fine_tuned_copy_does_not_pass_for_the_encoder(tmp_path):
    folder = tiny.tiny_encoder_folder(tmp_path / "encoder")
    encoder = SpanEncoder.from_backbone(folder, stored=False)
    VDLMForLatentDiffusion.from_encoder(encoder, hidden_size=32, num_attention_heads=2).save_pretrained(
        tmp_path / "model"
    )
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "model").encoder(TEXTS), encoder(TEXTS))
    weights = load_file(f"{folder}/model.safetensors")
    save_file({name: weight * 1.01 for name, weight in weights.items()}, f"{folder}/model.safetensors")
    with pytest.raises(ValueError, match="not the one that this model was trained with"):
        AutoModel.from_pretrained(tmp_path / "model").encoder(TEXTS)


def test_token_latents_follow_newly_loaded_weights(encoder_folder, tmp_path):
    encoder = SpanEncoder.from_backbone(encoder_folder)
    other = SpanEncoder.from_backbone(tiny.tiny_encoder_folder(tmp_path, seed=1))
    encoder.token_latents([[5, 6]])
    encoder.load_state_dict(other.state_dict())
    assert torch.equal(encoder.token_latents([[5, 6]]), other.token_latents([[5, 6]]))
