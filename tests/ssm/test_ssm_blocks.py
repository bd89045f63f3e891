"""Block diffusion: its masks, its one-pass loss and its cache."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ssm_plain import plain_texts
from transformers import SuppressTokensLogitsProcessor

from vdlm_hf.evaluation.likelihood import likelihood_bound
from vdlm_hf.models.ssm_mdlm import SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.objective import add_noise

MODELS = [
    ("dit", {}),
    ("dit", {"right_shift_logits": True, "convolution_reach": 2}),
    ("bert", {}),
    ("distilbert", {}),
    ("roberta", {}),
    ("modernbert", {}),
    ("gpt2", {}),
    ("llama", {}),
]
PROMPTS = ["ava has a red hat and a pen", "ben", "cy sees the [MASK] box and the cup and a [MASK] [MASK]"]
ALWAYS = {"feedback_lambda": 0.5, "feedback_min_time": 0, "feedback_max_time": 1}


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(1, 6), st.integers(1, 12))
def test_each_block_has_as_many_masks_as_its_time_says(seed, size, prompt, length):
    torch.manual_seed(seed)
    columns = torch.arange(prompt + length + 2).expand(3, -1)
    real = columns < prompt + length
    is_target = real & (columns >= prompt)
    noise = add_noise(SSMMDLMConfig(block_size=size), is_target, real, torch.rand(3), torch.rand(real.shape))
    assert not noise.masked[~is_target].any() and (noise.prompt_length == prompt).all()
    for masked, time in zip(*(part[:, prompt:-2].split(size, 1) for part in noise[:2]), strict=True):
        torch.testing.assert_close(masked.float().mean(1, keepdim=True).expand_as(time), time)
        assert masked.any(1).all()


@pytest.mark.parametrize(("name", "options"), MODELS)
def test_one_training_pass_gives_what_each_block_gives_alone(any_model, name, options):
    model = any_model(name, block_size=3, **ALWAYS, **options)
    torch.manual_seed(0)
    clean, prompts, lengths = torch.randint(4, 40, (2, 13)), torch.tensor([4, 2]), torch.tensor([13, 9])
    real = torch.arange(13) < lengths[:, None]
    is_target = real & (torch.arange(13) >= prompts[:, None])
    noise = add_noise(model.config, is_target, real, torch.tensor([0.4, 0.9]), torch.rand(2, 13))
    inputs = noise.model_inputs(model.config, clean)
    together = model(**inputs, attention_mask=real).logits
    for row in range(2):
        for start in range(prompts[row], lengths[row], 3):
            stop = min(start + 3, lengths[row])
            ids = torch.cat([clean[row, :start], inputs["input_ids"][row, start:stop]])[None]
            alone = model(ids, prompt_length=prompts[row, None], feedback_rows=torch.tensor([True])).logits
            torch.testing.assert_close(together[row, start:stop], alone[0, start:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "options"), MODELS)
@pytest.mark.parametrize(
    "sampler",
    [{"threshold": 0.06}, {"order": "ancestral", "temperature": 1.0}, {"remasking": 0.3, "num_steps": 5}],
    ids=lambda sampler: next(iter(sampler)),
)
def test_the_cache_changes_no_token(any_model, name, options, sampler):
    model, widths = any_model(name, block_size=4, **ALWAYS, **options), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].numel()))
    sampler = {"max_new_tokens": 14, "seed": 0, "order": "margin", "temperature": 0.0} | sampler
    cached, work = model.generate(PROMPTS, **sampler), sum(widths)
    uncached = model.generate(PROMPTS, use_cache=False, **sampler)
    assert cached.sequences.equal(uncached.sequences) and work < sum(widths) - work
    torch.testing.assert_close(cached.scores.log(), uncached.scores.log(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "options"), MODELS)
def test_the_sampler_sees_what_training_sees(any_model, name, options):
    model = any_model(name, block_size=4, feedback="none", **options)
    no_end = [SuppressTokensLogitsProcessor([3])]
    output = model.generate(
        "ava has a", logits_processor=no_end, max_new_tokens=8, order="confidence", temperature=0, return_trace=True
    )
    total = 0.0
    for before, after in itertools.pairwise(output.trace):
        labels = after.masked_fill(before == after, -100)
        total -= model(before, labels=labels, prompt_length=torch.tensor([4])).token_nll.sum().item()
    assert output.scores.log().item() == pytest.approx(total, abs=1e-3)


def test_a_block_model_writes_past_its_context(any_model):
    model = any_model("gpt2", block_size=4)
    assert model.generate(max_new_tokens=70).sequences.shape == (1, 71)


@pytest.mark.parametrize("block_size", [None, 2])
def test_the_likelihood_bound_obeys_the_time_band(any_model, block_size):
    """The exact bound is a mean over every set of masks. Only sets whose share lies in the band get feedback."""
    band = {"feedback_min_time": 0.4, "feedback_max_time": 0.6}
    model, target = any_model("dit", block_size=block_size, feedback="lerp", feedback_lambda=1, **band), [9, 14, 5, 20]
    size, head = block_size or 4, [model.config.bos_token_id, 7]

    def exact(has_feedback):
        total = 0.0
        for start, count in itertools.product(range(2, 6, size), range(1, size + 1)):
            for places in itertools.combinations(range(start, start + size), count):
                clean = torch.tensor([[*head, *target][: start + size]])
                masked = torch.isin(torch.arange(start + size), torch.tensor(places))[None]
                output = model(
                    clean.masked_fill(masked, model.config.mask_token_id),
                    labels=clean.masked_fill(~masked, -100),
                    feedback_rows=torch.tensor([has_feedback(count / size)]),
                    prompt_length=torch.tensor([2]),
                )
                total -= output.token_nll.sum().item() / count / math.comb(size, count)
        return total

    right, unbanded = exact(lambda time: time == 0.5), exact(lambda time: True)
    estimate = likelihood_bound(model, [7], target, 2048, seed=0)
    assert estimate == pytest.approx(right, abs=0.06) and abs(unbanded - right) > 0.15


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_benchmarks_plain_loop_writes_the_same_texts(any_model, name):
    model = any_model(name, block_size=4, feedback_lambda=0.5)
    model.generation_config.max_new_tokens = 12
    assert plain_texts(model, PROMPTS[:2]) == model.generate(PROMPTS[:2]).texts
