"""The fast sampler against the dense one, as distributions over whole sequences."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from ssm_dense import DenseSampler

from vdlm_hf.models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.sampling import draw_tokens
from vdlm_hf.models.ssm_mdlm.schedules import draw_reveal_steps

SAMPLES, LENGTH, TOKENS, STEPS = 6000, 3, 4, 4


def tiny_model(device, **overrides):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "conditioning_size": 4}
    model = SSMMDLM(SSMMDLMConfig(vocab_size=TOKENS + 1, **sizes, **overrides))
    torch.manual_seed(4)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.6)
    return model.to(device).eval()


def blanks(device, rows=SAMPLES):
    return torch.full((rows, LENGTH), TOKENS, device=device)


def chance_of_one_law(first, second):
    places = TOKENS ** np.arange(LENGTH)
    table = np.stack([np.bincount(rows.cpu().numpy() @ places, minlength=TOKENS**LENGTH) for rows in (first, second)])
    rare = table.sum(0) < 10
    table = np.column_stack([table[:, ~rare], table[:, rare].sum(1)])
    return chi2_contingency(table[:, table.any(0)]).pvalue


@pytest.mark.parametrize(
    ("top_p", "overrides"),
    [
        (1.0, {"feedback": "none"}),
        (1.0, {}),
        (0.7, {}),
        (0.7, {"feedback": "lerp", "feedback_lambda": 0.8, "time_conditioning": True}),
    ],
)
def test_same_law_as_the_dense_sampler(device, top_p, overrides):
    model = tiny_model(device, **overrides)
    dense = DenseSampler(model, blanks(device), STEPS, top_p, cache=False).run()
    fast = model.generate(blanks(device), num_steps=STEPS, top_p=top_p, seed=0, batch_size=SAMPLES).sequences
    assert chance_of_one_law(dense, fast) > 1e-3


@pytest.mark.parametrize(
    ("top_p", "overrides"), [(0.7, {}), (1.0, {"feedback": "lerp"}), (1.0, {"feedback_min_time": 0.3})]
)
def test_the_comparison_notices_a_wrong_law(device, top_p, overrides):
    dense = DenseSampler(tiny_model(device), blanks(device), STEPS, 1.0, cache=False).run()
    wrong = (
        tiny_model(device, **overrides)
        .generate(blanks(device), num_steps=STEPS, top_p=top_p, seed=0, batch_size=SAMPLES)
        .sequences
    )
    assert chance_of_one_law(dense, wrong) < 1e-6


@pytest.mark.parametrize(
    ("options", "most_per_token"),
    [({}, 9), ({"order": "confidence"}, 1), ({"block_size": 4}, 1), ({"remasking": 0.1}, 8)],
)
def test_a_million_steps_cost_no_more_than_the_tokens_need(golden_model, options, most_per_token):
    model, passes = golden_model(), []
    model.final_norm.register_forward_hook(lambda *_: passes.append(1))
    output = model.generate(max_new_tokens=32, num_steps=10**6, seed=0, **options)
    assert (output.sequences != 96).all() and 32 <= len(passes) <= 32 * most_per_token
    assert output.tokens_per_forward.item() == pytest.approx(32 / len(passes))


def test_masks_outlast_a_time_with_that_probability():
    steps = draw_reveal_steps(1_000_000, 4, torch.Generator().manual_seed(0))
    shares = steps.bincount(minlength=5) / len(steps)
    assert shares[:4].tolist() == pytest.approx([0.25] * 4, abs=2e-3)
    assert 0 < shares[4] < 5e-5


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_bf16_logits_keep_their_tail(device, temperature):
    logits = torch.full((4000, 201), -6.0, dtype=torch.bfloat16, device=device)
    logits[:, 0] = 0
    tokens = draw_tokens(logits, temperature, 1.0, torch.Generator().manual_seed(0))
    tail = 200 * np.exp(-6 / temperature)
    assert (tokens > 0).float().mean().item() == pytest.approx(tail / (1 + tail), abs=0.025)
