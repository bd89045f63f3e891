import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from vdlm_hf.models.ssm_mdlm import SSMMDLMConfig, vocabulary
from vdlm_hf.models.ssm_mdlm.feedback import LambdaHead, soft_mask
from vdlm_hf.models.ssm_mdlm.geometry import karcher_mean, slerp
from vdlm_hf.models.ssm_mdlm.objective import add_noise, likelihood_metrics, stratified_times
from vdlm_hf.models.ssm_mdlm.schedules import even_schedule

quick = settings(max_examples=30)
seeds, shares, angles = st.integers(0, 2**31), st.floats(0, 1), st.floats(0.02, 3.0)


def on_circle(*angles):
    return torch.tensor([[math.cos(angle), math.sin(angle)] for angle in angles], dtype=torch.float64)


@quick
@given(angles, shares)
def test_slerp_turns_by_its_share_of_the_angle(angle, share):
    point = slerp(on_circle(0), on_circle(angle), torch.tensor([[share]], dtype=torch.float64))
    torch.testing.assert_close(point, on_circle(share * angle))


@quick
@given(angles, shares)
def test_karcher_mean_on_a_circle_is_the_mean_angle(angle, weight):
    mean = karcher_mean(on_circle(0, angle), torch.tensor([1 - weight, weight], dtype=torch.float64), 3)
    torch.testing.assert_close(mean, on_circle(weight * angle)[0], atol=1e-5, rtol=0)


@quick
@given(seeds, shares, st.sampled_from(["slerp", "slerp_euclid_mean", "lerp_renorm"]))
def test_spherical_feedback_keeps_the_masks_norm(seed, share, kind):
    mask, *candidates = torch.randn(4, 5, 16, generator=torch.Generator().manual_seed(seed))
    weights = normalize(mask[:, :3].abs(), p=1, dim=-1)
    mixed = soft_mask(kind, mask, torch.stack(candidates, 1), weights, torch.full((5,), share), 3)
    torch.testing.assert_close(mixed.norm(dim=-1), mask.norm(dim=-1))


@quick
@given(st.integers(1, 50), st.integers(1, 80))
def test_a_schedule_reveals_every_mask_evenly(masks, num_steps):
    reveals = [step.reveals for step in even_schedule(masks, num_steps)]
    assert (sum(reveals), len(reveals)) == (masks, min(masks, num_steps)) and max(reveals) - min(reveals) <= 1


def test_chunked_cross_entropy_matches_the_stock_loss(monkeypatch):
    monkeypatch.setattr(vocabulary, "rows_per_chunk", lambda *_: 3)
    torch.manual_seed(0)
    logits, targets, weights = torch.randn(8, 6, requires_grad=True), torch.randint(5, (8,)), torch.rand(8)
    ours = vocabulary.cross_entropy(logits.clone(), targets, mask_token_id=5)
    stock = torch.nn.functional.cross_entropy(logits[:, :5], targets, reduction="none")
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(torch.autograd.grad(ours, logits, weights), torch.autograd.grad(stock, logits, weights))


def test_times_cover_every_stratum_and_set_the_mask_rate():
    generator = torch.Generator().manual_seed(0)
    times = stratified_times(10, generator)
    assert ((times.sort().values - 0.001) / 0.999 * 10).long().tolist() == list(range(10))
    uniform = torch.rand(10, 20_000, generator=generator)
    masked = add_noise(SSMMDLMConfig(), uniform >= 0, None, times, uniform).masked
    torch.testing.assert_close(masked.float().mean(-1), times, atol=0.015, rtol=0)


def test_the_standard_error_matches_the_spread_over_seeds():
    generator, tokens, runs = torch.Generator().manual_seed(0), torch.full((200,), 50), []
    for _ in range(300):
        times = stratified_times(200, generator)
        losses = tokens * (1 + 6 * times + torch.randn(200, generator=generator))
        runs.append(likelihood_metrics(losses, tokens, times))
    nll, error = torch.tensor([[run["nll"], run["nll_stderr"]] for run in runs]).T
    assert nll.mean() == pytest.approx(4.0, abs=0.02)
    assert error.mean().item() == pytest.approx(nll.std().item(), rel=0.15)
    assert runs[0]["ppl"] == pytest.approx(2 ** runs[0]["bpd"]) == pytest.approx(math.exp(runs[0]["nll"]))


def test_the_head_tracks_the_loss():
    head = LambdaHead()
    head.track(torch.tensor(4.0))
    head.track(torch.tensor(3.0))
    assert (head.initial_nll, head.current_nll_ema) == (4.0, pytest.approx(3.99))
