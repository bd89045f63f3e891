import json
import math
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel

from vdlm_hf import SpanEncoder, VDLMConfig, Vec2TextCorrector
from vdlm_hf.models.attention import additive_mask, attend
from vdlm_hf.models.draws import RowDraws
from vdlm_hf.models.growing import grow_rows
from vdlm_hf.models.vdlm.denoiser import SlotPrediction
from vdlm_hf.models.vdlm.losses import draw_masks, planner_losses
from vdlm_hf.models.vdlm.sampling import ORDERS, Plan, fill, likeliest_lengths

STORED = Path(__file__).parents[1] / "checkpoints" / "vdlm-format-1"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_grouped_attention_matches_torch(dtype, tolerance):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 6, 4, 8), torch.randn(3, 2, 5, 8), torch.randn(3, 2, 5, 8)
    keep = torch.arange(5) < torch.tensor([[5], [2], [1]])
    expected = F.scaled_dot_product_attention(query, key, value, keep[:, None, None], enable_gqa=True)
    actual = attend(query.to(dtype), key.to(dtype), value.to(dtype), additive_mask(keep), 8**-0.5)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=0)


def test_masks_cover_pads_with_uniform_counts():
    uniforms, span_mask = RowDraws(0, range(8000)).uniform(6), torch.tensor([True, True, False, False])
    masks = draw_masks(uniforms, span_mask, suffix_share=0)
    torch.testing.assert_close(masks.sum(1).bincount() / 8000, torch.tensor([0] + [0.25] * 4), atol=0.02, rtol=0)
    torch.testing.assert_close(masks.float().mean(0), torch.full((4,), 2.5 / 4), atol=0.02, rtol=0)
    suffixes = draw_masks(uniforms, span_mask, suffix_share=1).int().unique(dim=0)
    assert suffixes.tolist() == [[0, 0, 1, 1], [0, 1, 1, 1], [1, 1, 1, 1]]


def test_losses_against_a_worked_example():
    # Slots: a visible span, a masked span, a masked pad.
    guess = torch.tensor([[[9.0, 9.0], [1.0, 3.0], [9.0, 9.0]]])
    prediction = SlotPrediction(
        guess, torch.tensor([[9.0, 0.0, math.log(3)]]), torch.zeros(1, 3, 2, 4), torch.ones(1, 3), guess
    )
    separators = torch.tensor([[[0, -100], [1, 0], [-100, -100]]])
    spans, masked = torch.tensor([[True, True, False]]), torch.tensor([[False, True, True]])
    losses = planner_losses(prediction, torch.zeros(1, 3, 2), spans, masked, separators)
    expected = [5, math.log(2) + math.log(4 / 3), 3 * math.log(4), (5.5 - 1) ** 2 + (0.25 - 1) ** 2]
    assert [3 * float(loss) for loss in losses] == pytest.approx(expected)


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=6))
def test_the_length_is_the_likeliest_by_brute_force(logits):
    logits = torch.tensor([logits])
    scores = [
        float(F.logsigmoid(-logits[0, :n]).sum() + F.logsigmoid(logits[0, n:]).sum())
        for n in range(1, 1 + logits.numel())
    ]
    length = likeliest_lengths(logits, Plan.blank(1, logits.numel(), 1, "cpu"))
    assert scores[length - 1] == pytest.approx(max(scores), abs=1e-4)


@given(st.integers(0, 999), st.integers(1, 7), st.sampled_from([None, 1, 2, 9]), st.sampled_from(ORDERS))
def test_any_predictions_give_a_finished_plan_without_gaps(seed, slots, num_steps, order):
    generator = torch.Generator().manual_seed(seed)

    def predict(latents, masked):
        shapes = [(5, slots, 2), (5, slots), (5, slots, 2, 3), (5, slots), (5, slots, 4)]
        return SlotPrediction(*(5 * torch.randn(shape, generator=generator) for shape in shapes))

    (*steps,) = fill(
        predict,
        Plan.blank(5, slots, 2, "cpu"),
        order=order,
        num_steps=num_steps,
        draws=RowDraws(0, range(5)),
        commit=lambda prediction, revealed, _: prediction.latents[revealed],
    )
    plan = steps[-1].after
    assert len(steps) <= (num_steps or slots) and not plan.masked.any()
    assert torch.equal(plan.span_mask, torch.arange(slots) < plan.span_mask.sum(1, keepdim=True).clamp(min=1))
    assert torch.equal(sum(step.revealed.int() for step in steps), plan.span_mask.int())


def test_slots_see_both_ways(model):
    ids, masked = torch.tensor([[5, 6]]), torch.tensor([[True, False, False]])
    changed = torch.zeros(1, 3, 24).index_fill(1, torch.tensor([2]), 1)
    first, second = (model(ids, latents=latents, masked=masked).latents[0, 0] for latents in (0 * changed, changed))
    assert not torch.allclose(first, second, atol=1e-4)


def test_the_encoder_is_stored_once_and_the_renderer_stands_alone(model, trained_folder, tmp_path):
    assert (
        sum(name.endswith("word_embeddings.weight") for name in load_file(trained_folder / "model.safetensors")) == 1
    )
    model.renderer.save_pretrained(tmp_path)
    renderer = AutoModel.from_pretrained(tmp_path)
    spans = ["The answer is red.", "Ava sees the cup."]
    assert isinstance(renderer, Vec2TextCorrector) and renderer.invert(renderer.embed(spans)).texts == spans


def test_a_renderer_for_another_latent_space_is_refused(model, encoder_folder):
    encoder = SpanEncoder.from_backbone(encoder_folder)
    encoder.fit_projection([encoder(tiny.NAMES)], 24)
    with pytest.raises(ValueError, match="made for another encoder or projection"):
        model.attach_renderer(Vec2TextCorrector.from_scratch(encoder, tiny.NAMES, hidden_size=32, num_layers=1))


def test_making_room_keeps_what_was_learnt(model, tmp_path):
    inputs = {"input_ids": torch.tensor([[5, 6]]), "latents": torch.zeros(1, 3, 24), "masked": torch.ones(1, 3).bool()}
    before = model(**inputs).separator_logits
    model.make_room(5, ["\t\t"])
    model.save_pretrained(tmp_path)
    grown = AutoModel.from_pretrained(tmp_path)
    assert (grown.config.num_slots, grown.config.separators[-1]) == (5, "\t\t")
    torch.testing.assert_close(grown(**inputs).separator_logits[..., :-1], before)


def test_new_rows_take_no_probability_from_confident_old_ones():
    torch.manual_seed(0)
    head, states = torch.nn.Linear(16, 8), 30 * torch.randn(50, 16)
    before = head(states).argmax(1)
    grow_rows(head, 264)
    assert torch.equal(head(states).argmax(1), before)


def test_a_format_1_checkpoint_gives_its_stored_output():
    expected = json.loads((STORED / "expected.json").read_text())
    output = AutoModel.from_pretrained(STORED, dtype="float32").generate(expected["prompts"], anchor=False)
    assert output.texts == expected["texts"]
    torch.testing.assert_close(output.latents[:, 0, :4], torch.tensor(expected["latents"]), atol=1e-3, rtol=0)
    assert json.loads((STORED / "config.json").read_text())["format_version"] == 1
    assert AutoConfig.from_pretrained(STORED).format_version == 2


def test_bad_configs():
    with pytest.raises(ValueError, match="Upgrade vdlm_hf"):
        VDLMConfig(format_version=99)
    with pytest.raises(ValueError, match="multiple of"):
        VDLMConfig(hidden_size=100)
