"""Generation with a trained renderer that reads its context."""

import pytest
import tiny
import torch
from transformers import AutoTokenizer

from vdlm_hf.models.vdlm.batch import Request
from vdlm_hf.models.vdlm.candidates import keep_best, two_way_log_probabilities
from vdlm_hf.models.vdlm.familiarity import FLOOR, PromptFamiliarity

ROWS = tiny.colour_rows()
PROMPTS = [row["prompt"] for row in ROWS]


def test_a_substituted_latent_changes_its_span_and_no_other(model):
    output = model.generate(PROMPTS)
    assert model.generate(PROMPTS, latents=output.latents, span_mask=output.span_mask).steps == output.steps
    latents, last = output.latents.clone(), output.span_mask.sum(1) - 1
    latents[range(len(ROWS)), last] = model.encoder(["The answer is pink."])
    steps = model.generate(PROMPTS, latents=latents, span_mask=output.span_mask).steps
    expected = [[*spans[:-1], "The answer is pink."] for spans in output.steps]
    assert sum(a == b for a, b in zip(steps, expected, strict=True)) > 0.9 * len(ROWS)


@pytest.mark.parametrize("change", [lambda mask: None, lambda mask: ~mask, lambda mask: mask[:1], torch.zeros_like])
def test_a_plan_that_does_not_fit_is_refused(model, change):
    output = model.generate(PROMPTS[:2])
    with pytest.raises(ValueError, match="`span_mask` that is true"):
        model.generate(PROMPTS[:2], latents=output.latents, span_mask=change(output.span_mask))


def test_the_threshold_sets_how_many_spans_a_step_commits(model):
    prompt = next(prompt for prompt in PROMPTS if " hat" in prompt)
    for threshold, steps in ((0.0, [0, 0, 0]), (1.0, [0, 1, 2])):
        (trace,) = model.generate(prompt, order="confidence", threshold=threshold, output_trace=True).trace
        assert [commitment.step for commitment in trace] == steps


def test_a_score_is_at_most_the_product_of_its_spans_probabilities(model):
    output = model.generate(PROMPTS)
    products = output.confidences.where(output.span_mask, 1).prod(1).double()
    assert (output.scores <= products + 1e-6).all() and output.scores.median() > 0.8


@pytest.mark.parametrize("kind", ["model", "latent_only"])
def test_foreign_prompts_score_below_familiar_ones(request, kind):
    foreign = ["What is the capital of France?", "7 + 9", "", PROMPTS[0] * 3]
    scores = request.getfixturevalue(kind).generate(foreign + PROMPTS).scores
    assert ((scores >= 0) & (scores <= 1)).all()
    assert scores[:4].max() < min(0.25, scores[4:].quantile(0.1))


def test_new_tokens_are_familiar_only_where_training_prompts_bring_them_too():
    fixed, named = PromptFamiliarity(), PromptFamiliarity()
    fixed.fit([[1, 2, 10 + a, 3, 20 + b] for a in range(8) for b in range(8)])
    named.fit([[1, 2, 100 + number, 3, 20] for number in range(64)])
    assert fixed([[1, 2, 10, 3, 21], [1, 2, 999, 3, 20]]).tolist() == pytest.approx([1, FLOOR**2])
    assert named([[1, 2, 999, 3, 20], [1, 2, 999, 3, 20] * 2]).tolist() == pytest.approx([1, FLOOR**2], abs=FLOOR)


def test_samples_need_no_flow_head_and_depend_on_their_seed_alone(model):
    options = {"do_sample": True, "temperature": 3.0, "num_return_sequences": 4, "seed": 1}
    texts = model.generate(PROMPTS[:6], **options).texts
    assert model.planner.flow is None and len(set(texts[:4])) > 1
    assert model.generate(PROMPTS[5::-1], **options, batch_size=5).texts[-4:] == texts[:4]
    assert model.generate(PROMPTS[0], **options | {"top_k": 1}).texts == model.generate(PROMPTS[0]).texts * 4


def test_a_text_that_is_cut_short_scores_zero(model):
    whole, cut = model.generate(PROMPTS[0]), model.generate(PROMPTS[0], max_new_tokens=3)
    assert len(model.renderer.tokenizer.tokenize(cut.texts[0])) == 3 and whole.texts[0].startswith(cut.texts[0])
    assert cut.scores == 0 < whole.scores == model.generate(PROMPTS[0], max_new_tokens=100).scores


def test_input_ids_lose_nothing_that_the_renderer_reads(model, trained_folder):
    prompts = ["AVA has a red cup 😀.  What colour is it?", PROMPTS[7]]
    inputs = AutoTokenizer.from_pretrained(trained_folder)(prompts, padding=True, return_tensors="pt")
    from_ids, from_texts = model.generate(**inputs), model.generate(prompts)
    assert from_ids.texts == from_texts.texts and from_ids.scores.equal(from_texts.scores)


def test_a_renderer_left_in_training_mode_generates_without_dropout(model):
    expected = model.generate(PROMPTS[:8]).scores
    model.renderer.set_dropout(0.5)
    model.renderer.train()
    assert model.generate(PROMPTS[:8]).scores.equal(expected) and model.renderer.training


def test_streamed_ids_decode_to_the_text(model):
    class Collector(list):
        put, end = list.append, lambda self: None

    prompt = next(prompt for prompt in PROMPTS if " hat" in prompt)
    (text,) = model.generate(prompt, streamer=(pieces := Collector()), order="left_to_right").texts
    assert len(pieces) > 2 and model.tokenizer.decode(torch.cat(pieces[1:])) == text


def test_best_of_keeps_the_text_that_is_likeliest_both_ways_and_leaves_sure_texts_alone(model):
    doubtful = [f"{name} sees a {name} and yes" for name in tiny.NAMES]
    prompts = [PROMPTS[0], *doubtful, doubtful[0]]
    # A blunt renderer's likeliest token is often the start of an unlikely text.
    model.renderer.hypothesizer.t5.decoder.final_layer_norm.weight.data *= 0.85
    greedy, best = model.generate(prompts), model.generate(prompts, best_of=33, output_trace=True)
    requests = [
        Request(prompt, ids, None, None) for prompt, ids in zip(prompts, model.prompt_ids(prompts), strict=True)
    ]
    with torch.no_grad():
        before, after = (two_way_log_probabilities(model, requests, output) for output in (greedy, best))
    assert (after > before - 1e-3).all()
    assert best.texts[0] == greedy.texts[0] and best.texts[-1] == best.texts[1]
    assert all(sorted(c.text for c in trace) == sorted(s) for trace, s in zip(best.trace, best.steps, strict=True))
    assert model.generate([], best_of=4).texts == []
    assert model.generate(doubtful, best_of=4, max_new_tokens=2).scores.sum() == 0


@torch.no_grad()
def test_a_likelier_candidate_replaces_the_text_with_all_its_fields(model):
    prompt, wrong = PROMPTS[0], {1: "The answer is pink."}
    requests = [Request(prompt, model.prompt_ids([prompt])[0], None, None)]
    output, others = model.generate(prompt, fixed_spans=wrong), model.generate([prompt] * 2, fixed_spans=[wrong, None])
    keep_best(model, requests, output, [0], others)
    assert output.texts == [ROWS[0]["completion"]] and torch.equal(output.latents[0], others.latents[1])
