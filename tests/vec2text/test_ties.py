"""Texts that the embedder reads alike have exactly the same cosine, and a rule chooses between them."""

import pytest
import torch

from vdlm_hf import vec2text
from vdlm_hf.models.vec2text.embedding import HypothesisEmbedder
from vdlm_hf.models.vec2text.tokenization import encode_texts

TARGET = "Ava sees the cup."
# Likeliest first, as a decoder would propose them.
PROPOSALS = ["Ben sees the cup.", "Ava sees the pen.", "ava sees the pen.", "AVA sees  the pen."]


@pytest.fixture
def parents(latent_only, monkeypatch):
    """Makes every decoding propose the same texts, and lists those that were sent for correction."""
    tokenizer, seen = latent_only.renderer.tokenizer, []
    proposals = [tuple(ids) for ids in encode_texts(tokenizer, PROPOSALS)]

    def decode(t5, inputs, mask, width, drafts=None):
        seen.extend(tokenizer.decode(ids, skip_special_tokens=True) for ids in drafts or ())
        return [proposals[:width]] * len(inputs)

    monkeypatch.setattr("vdlm_hf.models.vec2text.search._decode", decode)
    return seen


def test_casings_are_encoded_once(latent_only, monkeypatch):
    counts, pooled = [], latent_only.encoder.pooled
    monkeypatch.setattr(latent_only.encoder, "pooled", lambda rows: counts.append(len(rows)) or pooled(rows))
    embedder = HypothesisEmbedder(latent_only.encoder)
    assert torch.equal(embedder(PROPOSALS[:2])[1], embedder(PROPOSALS[2:])[1]) and counts == [2]


def test_our_search_keeps_the_likeliest_casing_alone(latent_only, parents):
    renderer = latent_only.renderer
    target = 0.6 * renderer.embed(PROPOSALS[1]) + 0.4 * renderer.embed(TARGET)
    assert renderer.invert(target, sequence_beam_width=4, max_encoder_calls=0).texts == [PROPOSALS[1]]
    assert sorted(parents) == sorted(PROPOSALS[:2])


def test_the_drop_in_keeps_every_casing_and_returns_the_first(latent_only, parents):
    assert vec2text.invert_strings([PROPOSALS[3]], latent_only.renderer, 3, 4) == [PROPOSALS[1]]
    assert set(parents) == set(PROPOSALS)
