import shutil

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, AutoTokenizer, T5EncoderModel

from vdlm_hf import SpanEncoder, VDLMForLatentDiffusion
from vdlm_hf.models.encoder.projection import fit_whitening

TEXTS = ["Ava has a red hat.", "no", "What colour is it? It is a pink box and a blue cup too.", "no"]
PLANNER = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "num_slots": 2}


@pytest.mark.parametrize(
    ("kind", "pooling", "pool"),
    [
        ("bert", None, lambda states: states.mean(0)),
        ("bert", "cls", lambda states: states[0]),
        ("t5", None, lambda states: states.mean(0)),
        ("gpt2", None, lambda states: states[-1]),
    ],
)
def test_a_batch_matches_the_backbone_on_single_texts(tmp_path, kind, pooling, pool):
    folder = tiny.tiny_encoder_folder(tmp_path / "encoder", kind)
    backbone, tokenizer = (
        (T5EncoderModel if kind == "t5" else AutoModel).from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    expected = [pool(backbone(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0]) for text in TEXTS]
    model = VDLMForLatentDiffusion.from_encoder(SpanEncoder.from_backbone(folder, pooling=pooling), **PLANNER)
    model.save_pretrained(tmp_path / "model")
    loaded = AutoModel.from_pretrained(tmp_path / "model").train()
    torch.testing.assert_close(loaded.encoder(TEXTS), torch.stack(expected), atol=1e-5, rtol=1e-5)
    assert not any(parameter.requires_grad for parameter in loaded.encoder.parameters())
    assert loaded.generate("", render=False).latents.isfinite().all()


@pytest.mark.parametrize("mode", ["mean", "lasttoken", "weightedmean", ("cls", "max", "mean_sqrt_len_tokens")])
def test_sentence_transformers_recipes(encoder_folder, tmp_path, mode):
    pooling = Pooling(48, mode)
    modules = [Transformer(encoder_folder), pooling, Dense(pooling.get_embedding_dimension(), 12), Normalize()]
    peer = SentenceTransformer(modules=modules, prompts={"query": "yes "}, default_prompt_name="query", device="cpu")
    peer.save(str(tmp_path), create_model_card=False)
    np.testing.assert_allclose(SpanEncoder.from_backbone(tmp_path)(TEXTS), peer.encode(TEXTS), atol=1e-5)


def test_the_default_encoder_gives_the_vectors_of_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        peer = SentenceTransformer(name, device="cpu")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    texts = [*TEXTS, "", "  Ünïcode £3.50\n", "word " * 250]
    np.testing.assert_allclose(SpanEncoder.from_backbone(name)(texts), peer.encode(texts), atol=1e-5)


@pytest.fixture(scope="module")
def encoder(encoder_folder):
    return SpanEncoder.from_backbone(encoder_folder)


@given(st.lists(st.integers(4, 50), max_size=200))
def test_windows_hold_every_token_once(encoder, ids):
    windows = encoder.windows.windows(ids)
    assert [token for window in windows for token in window[1:-1]] == ids
    assert all(len(window) <= 32 for window in windows)


def test_a_span_beyond_the_window_is_refused(encoder):
    with pytest.raises(ValueError, match="limit of 30 tokens"):
        encoder(["no " * 31])


@given(st.integers(0, 1000), st.integers(1, 6))
def test_whitening_keeps_the_top_directions_at_unit_variance(seed, size):
    points = np.random.default_rng(seed).normal(size=(200, 8)) * np.arange(1, 9) + 5
    mean, matrix = fit_whitening(torch.tensor(points).split(64), size)
    top = np.linalg.svd(points - points.mean(0), full_matrices=False)[0][:, :size] * 200**0.5
    np.testing.assert_allclose(np.abs((points - mean.numpy()) @ matrix.numpy()), np.abs(top), atol=1e-3)


def test_whitening_a_single_text_stays_finite():
    assert fit_whitening([torch.ones(3, 8)], 4)[1].isfinite().all()


def test_a_large_encoder_stays_out_of_checkpoints_and_is_checked_on_load(tmp_path):
    folder = tiny.tiny_encoder_folder(tmp_path / "encoder", "gpt2")
    model = VDLMForLatentDiffusion.from_encoder(SpanEncoder.from_backbone(folder, stored=False), **PLANNER)
    model.save_pretrained(tmp_path / "model")
    assert not [name for name in load_file(tmp_path / "model" / "model.safetensors") if "text_model" in name]
    loaded = AutoModel.from_pretrained(tmp_path / "model", encoder_dtype=torch.bfloat16)
    assert (loaded.encoder.backbone.dtype, loaded.planner.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(loaded.encoder(TEXTS), model.encoder(TEXTS), atol=0.05, rtol=0)

    shutil.rmtree(folder)
    tiny.tiny_encoder_folder(folder, "gpt2", seed=1)
    with pytest.raises(ValueError, match="not the one that this model was trained with"):
        AutoModel.from_pretrained(tmp_path / "model").encoder(TEXTS)
