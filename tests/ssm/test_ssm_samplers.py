"""Orders, blocks, thresholds and remasking; where a text ends; what may fill a blank."""

import pytest
import tiny
import torch
from platforms import apple_limits
from transformers import SuppressTokensLogitsProcessor, TextIteratorStreamer

from vdlm_hf.models.ssm_mdlm.sampling import choose_by_rank
from vdlm_hf.models.ssm_mdlm.schedules import remasking_schedule
from vdlm_hf.models.ssm_mdlm.settings import SSMMDLMGenerationConfig

MASK, END = 96, 95
SAMPLERS = [{}, {"order": "confidence"}, {"order": "margin", "block_size": 2}, {"threshold": 0.5}, {"remasking": 0.2}]


def scripted(*distributions):
    """A logits processor that gives the n-th token after a one-word prompt these probabilities of w1, w2, w3, END."""
    table = torch.zeros(len(distributions), 97)
    table[:, [1, 2, 3, END]] = torch.tensor(distributions, dtype=torch.float32)

    def process(ids, logits):
        place = ids.shape[1] - (ids == 50).int().argmax(-1) - 1
        return table[place.clamp(max=len(table) - 1)].log()

    return {"logits_processor": [process], "max_new_tokens": len(distributions), "temperature": 0}


def reveal_order(output):
    return (output.trace[:, 0, 2:] == MASK).sum(0).tolist()


def test_margin_and_confidence_rank_differently(golden_model):
    script = scripted([0.5, 0.48, 0.02, 0], [0.45, 0.3, 0.25, 0], [0.9, 0.1, 0, 0]) | {"return_trace": True}
    assert reveal_order(golden_model().generate("w50", order="confidence", **script)) == [2, 3, 1]
    assert reveal_order(golden_model().generate("w50", order="margin", **script)) == [3, 2, 1]
    assert reveal_order(golden_model().generate("w50", order="margin", block_size=2, **script)) == [2, 1, 3]


def test_a_threshold_reveals_all_that_are_sure_and_at_least_one(golden_model):
    script = scripted([0.6, 0.4, 0, 0], [0.95, 0.05, 0, 0], [0.7, 0.3, 0, 0], [0, 0.92, 0.08, 0])
    output = golden_model().generate("w50", threshold=0.9, return_trace=True, **script)
    assert reveal_order(output) == [3, 1, 2, 1] and output.texts == ["w1 w1 w1 w2"]
    assert output.tokens_per_forward.item() == pytest.approx(4 / 3)


@pytest.mark.parametrize("sampler", [{"order": "confidence"}, {"order": "margin"}, {"threshold": 0.9}])
def test_padding_is_never_committed_before_the_text(golden_model, sampler):
    script = scripted([0.7, 0.3, 0, 0], [0.2, 0.8, 0, 0], *[[0, 0, 0, 1]] * 8)
    output = golden_model().generate("w50", return_trace=True, **script, **sampler)
    order = reveal_order(output)
    assert output.texts == ["w1 w2"] and min(order[2:]) >= max(order[:2]) and output.tokens_per_forward >= 1


def test_a_sure_end_goes_with_the_last_mask_before_it():
    masked, is_sure, is_end = torch.tensor(
        [[[1, 1, 1], [1, 1, 1]], [[0, 1, 1], [0, 0, 1]], [[0, 1, 1], [0, 0, 1]]]
    ).bool()
    chosen = choose_by_rank(torch.tensor([[0.5, 1, 1], [0.5, 0.4, 1]]), masked, torch.tensor([1, 1]), is_sure, is_end)
    assert chosen.tolist() == [[True, True, True], [True, False, False]]


@pytest.mark.parametrize("block_size", [None, 4])
def test_a_generous_length_costs_nothing(fresh_model, trainer_for, block_size):
    pairs = [{"prompt": "w1", "completion": "w10 w11 w12 w13 w14"}, {"prompt": "w2 w3", "completion": "w20"}]
    model, work = fresh_model(dropout=0.0, block_size=block_size, max_position_embeddings=1024), []
    trainer_for(model, pairs * 8, max_steps=120, use_muon=True, ema_decay=0).train()
    model.layers[0].register_forward_pre_hook(lambda _, inputs: work.append(inputs[0].numel()))
    prompts = [row["prompt"] for row in pairs]
    usual, usual_work = model.generate(prompts, do_sample=False, return_trace=True), sum(work)
    generous = model.generate(prompts, do_sample=False, max_new_tokens=600)
    assert usual.texts == generous.texts == [row["completion"] for row in pairs] and sum(work) == 2 * usual_work
    # The default that training saved reveals the short answer before its padding.
    assert usual.trace[1, 1, 3] == 20 and (usual.trace[1, 1, 4:7] == MASK).all()


def test_format_1_settings_keep_the_length_that_they_were_trained_at():
    assert SSMMDLMGenerationConfig.from_dict({"max_new_tokens": 24}).canvas_length == 24
    assert SSMMDLMGenerationConfig.from_dict({"max_new_tokens": 24, "canvas_length": None}).canvas_length is None


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_blank_gets_a_token_of_text(sampler):
    model = tiny.tiny_ssm()
    model.lm_head.bias.data[model.tokenizer.all_special_ids] += 30
    texts = model.generate("ava [MASK] a [MASK] [MASK]", num_return_sequences=3, num_steps=8, **sampler).texts
    assert [len(text.split()) for text in texts] == [5, 5, 5]


def test_remasking_keeps_the_share_of_masks_and_has_its_rate():
    masks, masked, generator = 20_000, 20_000, torch.Generator().manual_seed(0)
    for step in remasking_schedule(masks, 10, 0.2, generator):
        assert masked / masks == pytest.approx(step.time, abs=0.015)
        sigma = min(0.2, (step.time - 0.1) / (1 - step.time)) if step.time < 1 else 0
        assert step.remasks / masks == pytest.approx(sigma * (1 - step.time), abs=0.01)
        masked += step.remasks - step.reveals
    assert masked == 0


def test_remasking_masks_its_own_tokens_again_and_never_given_ones(golden_model, golden):
    model, ids, seen = golden_model("none"), golden["input_ids"][1:2], []
    model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] == MASK))
    filled = model.generate(ids, remasking=0.3, num_steps=12, seed=0).sequences
    masks = torch.cat(seen)
    assert (masks[1:] & ~masks[:-1]).any() and not masks[:, ids[0] != MASK].any() and (filled != MASK).all()


def test_a_stock_logits_processor_applies_and_one_that_bans_everything_is_an_error(golden_model):
    model = golden_model()
    options = {"max_new_tokens": 8, "num_steps": 2}
    assert (
        model.generate(logits_processor=[SuppressTokensLogitsProcessor(range(2, 97))], **options).sequences.max() < 2
    )
    with pytest.raises(ValueError, match="leaves no token"):
        model.generate(logits_processor=[SuppressTokensLogitsProcessor(range(96))], **options)


def test_a_streamer_gets_each_block_as_it_is_finished(golden_model):
    model = golden_model(block_size=2)
    streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True, timeout=1)
    output = model.generate("w50", streamer=streamer, **scripted(*[[1, 0, 0, 0]] * 6))
    assert list(streamer) == ["w1", " w1 w1", " w1 w1", " w1"] and output.texts == ["w1 w1 w1 w1 w1 w1"]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("block_size", [None, 2])
def test_sampling_needs_no_float64_on_the_device(golden_model, sampler, block_size):
    model, options = (
        golden_model(block_size=block_size),
        {"max_new_tokens": 4, "num_steps": 3, "top_p": 0.9, "seed": 0},
    )
    with apple_limits():
        output = model.generate(["w1", "w2 [MASK]"], **options, **sampler)
    assert output.texts == model.generate(["w1", "w2 [MASK]"], **options, **sampler).texts


@pytest.mark.parametrize(
    "options", [{"threshold": 0}, {"remasking": 1}, {"block_size": 0}, {"threshold": 0.5, "remasking": 0.1}]
)
def test_bad_settings_are_explained(golden_model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        golden_model().generate(**options)
