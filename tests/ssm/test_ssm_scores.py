"""Scores, and what users of transformers' `generate` type."""

import pytest
import tiny
import torch
from transformers import TextIteratorStreamer

from vdlm_hf.models.ssm_mdlm.vocabulary import token_log_probs


def replayed_scores(model, output, stop_at_end):
    """From the trace and plain passes, which is exact without feedback."""
    log_probs = torch.zeros(output.sequences.shape)
    for before, after in zip(output.trace, output.trace[1:], strict=False):
        logits = model(before, attention_mask=output.attention_mask).logits.detach()
        drawn = token_log_probs(logits, model.config.mask_token_id).gather(2, after[..., None])[..., 0]
        log_probs += torch.where(before != after, drawn, 0)
    scores = []
    for row, values in zip(output.sequences, log_probs, strict=True):
        ends = ((row == model.config.eos_token_id) & (values != 0)).nonzero().flatten().tolist()
        scores.append(values[: ends[0] + 1 if ends and stop_at_end else None].sum())
    return torch.stack(scores).double()


@pytest.mark.parametrize("order", ["ancestral", "confidence"])
@pytest.mark.parametrize(
    ("prompts", "is_continuation"), [(["ava", "ben has a"], True), (["a [MASK] [MASK] hat"], False), ([""], False)]
)
def test_a_score_is_the_probability_of_the_text_as_it_was_revealed(order, prompts, is_continuation):
    model = tiny.tiny_ssm(feedback="none").eval()
    model.lm_head.bias.data[model.config.eos_token_id] += 3
    options = {"temperature": 0.8, "top_p": 0.9, "num_steps": 3, "num_return_sequences": 4, "max_new_tokens": 6}
    output = model.generate(prompts, order=order, seed=0, return_trace=True, **options)
    assert (output.sequences[:, -6:-1] == model.config.eos_token_id).any()
    torch.testing.assert_close(output.scores.log(), replayed_scores(model, output, is_continuation), atol=1e-3, rtol=0)


def test_every_window_counts():
    model = tiny.tiny_ssm()
    short, long = (model.generate(max_new_tokens=count, num_steps=2, seed=0).scores for count in (32, 64))
    assert 0 < long < 1e-20 * short


def test_without_sampling_there_is_one_text():
    model, options = tiny.tiny_ssm(), {"max_new_tokens": 8, "num_steps": 4}
    assert len({model.generate("ava", do_sample=False, **options).texts[0] for _ in range(3)}) == 1
    greedy, top_1 = (
        model.generate("ava", order="confidence", **options, **more) for more in ({"do_sample": False}, {"top_k": 1})
    )
    assert greedy.texts == top_1.texts


def test_conversations_and_a_streamer():
    model, options = tiny.tiny_ssm(), {"max_new_tokens": 4, "num_steps": 2, "seed": 0}
    turns = [{"role": "system", "content": "no"}, {"role": "user", "content": "ava"}]
    streamer = TextIteratorStreamer(model.tokenizer, skip_prompt=True, timeout=1)
    texts = model.generate(turns, streamer=streamer, **options).texts
    assert texts == model.generate("system: no\nuser: ava", **options).texts == ["".join(streamer)]
    with pytest.raises(ValueError, match="one text, not 2"):
        model.generate([turns, turns], streamer=streamer, **options)
