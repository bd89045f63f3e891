"""Every golden tensor, at the tolerances of its README."""

import pytest
import torch
from ssm_dense import dense_log_probs, dense_loss
from torch.nn.functional import normalize

from vdlm_hf.models.ssm_mdlm.feedback import LambdaHead, soft_mask, summarise
from vdlm_hf.models.ssm_mdlm.geometry import karcher_mean
from vdlm_hf.models.ssm_mdlm.objective import noise_level, token_losses
from vdlm_hf.models.ssm_mdlm.sampling import nucleus
from vdlm_hf.models.ssm_mdlm.vocabulary import token_log_probs

LOGITS, LOSS, FINE = 1e-4, 3e-4, 2e-5
MASK = 96


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.fixture
def masked(golden):
    return golden["input_ids"] == MASK


@pytest.fixture
def prediction(golden, masked):
    return summarise(masked.flatten().nonzero()[:, 0], golden["log_probs"][masked], 3)


def two_passes(model, golden):
    ids = golden["input_ids"]
    labels = golden["clean_ids"].masked_fill(ids != MASK, -100)
    return model(ids, labels=labels, feedback_rows=torch.ones_like(ids[:, 0]).bool())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_logits(golden_model, golden, attention):
    model = golden_model()
    model.set_attn_implementation(attention)
    close(model(golden["input_ids"]).logits, golden["logits"], LOGITS)


def test_time_conditioning(golden_model, golden):
    model = golden_model(time_conditioning=True)
    close(noise_level(golden["t"]), golden["sigma"], FINE)
    close(model(golden["input_ids"], time=golden["t"]).logits, golden["logits_time_conditioned"], LOGITS)
    with pytest.raises(ValueError, match="Pass time"):
        model(golden["input_ids"])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("padding_starts", [0, 5, 13])
def test_padding_anywhere_leaves_logits_alone(golden_model, golden, padding_starts, attention):
    model = golden_model()
    model.set_attn_implementation(attention)
    real = torch.ones_like(golden["input_ids"]).bool()
    real[:, padding_starts : padding_starts + 7] = False
    ids = torch.full_like(golden["input_ids"], MASK).masked_scatter(real, golden["input_ids"][:, :13])
    close(model(ids, attention_mask=real.long()).logits[real], golden["logits_short"].flatten(0, 1), LOGITS)


def test_log_probs_and_top_p(golden, masked):
    log_probs = token_log_probs(golden["logits"][masked], MASK)
    close(log_probs[:, :MASK], golden["log_probs"][masked][:, :MASK], LOGITS)
    assert (log_probs[:, MASK] < -1e5).all()
    close(nucleus(golden["log_probs"].exp(), 0.9), golden["top_p_probs"], FINE)


def test_lambda(golden_model, golden, masked, prediction, device):
    head = golden_model().lambda_head
    close(prediction.entropy, golden["entropy"][masked], FINE)
    close(head(prediction.entropy), golden["lambda"][masked], FINE)
    close(LambdaHead().to(device)(prediction.entropy), golden["lambda_init"][masked], FINE)
    head.initial_nll, head.current_nll_ema = golden["head_nll"]
    close(head(prediction.entropy), golden["lambda_scaled"][masked], FINE)


def test_karcher_mean(golden_model, golden, masked, prediction):
    points = normalize(golden_model().embed_tokens(prediction.token_ids), dim=-1)
    close(karcher_mean(points, prediction.log_probs.softmax(-1), 3), golden["karcher_mean"][masked], FINE)


@pytest.mark.parametrize(
    ("name", "feedback", "share"),
    [
        ("lerp", "lerp", None),
        ("slerp", "slerp", None),
        ("slerp_fixed", "slerp", 0.3),
        ("slerp_euclid", "slerp_euclid_mean", None),
        ("lerp_renorm", "lerp_renorm", None),
    ],
)
def test_feedback_embeddings_and_logits(golden_model, golden, prediction, name, feedback, share):
    model = golden_model(feedback, feedback_lambda=share)
    close(model.embed(golden["input_ids"], prediction).embeddings, golden[f"{name}_embeds"], FINE)
    if f"{name}_logits" in golden:
        close(two_passes(model, golden).logits, golden[f"{name}_logits"], LOGITS)


@pytest.mark.parametrize(("feedback", "prefix"), [("none", ""), ("lerp", "lerp_"), ("slerp", "slerp_")])
def test_losses(golden_model, golden, feedback, prefix):
    losses = token_losses(two_passes(golden_model(feedback), golden).token_nll, golden["t"])
    close(losses, golden[f"{prefix}token_loss"], LOSS)
    if feedback == "none":
        close(losses.mean(), golden["loss"], LOSS)


def test_gradients(golden_model, golden):
    model = golden_model()
    token_losses(two_passes(model, golden).token_nll, golden["t"]).mean().backward()
    close(torch.stack([part.grad for part in model.lambda_head.parameters()]), golden["slerp_grad_head"], FINE)
    close(model.embed_tokens.weight.grad, golden["slerp_grad_embedding"], FINE)


@torch.no_grad()
def test_feedback_carries_from_step_to_step(golden_model, golden):
    model = golden_model()
    layout = model.layout(golden["input_ids"], None)
    hidden = model.encode(model.embed(golden["input_ids"]).embeddings, layout)
    for ids, expected in zip(golden["chain_ids"], golden["chain_slerp_logits"], strict=True):
        prediction = model.predict(hidden.flatten(0, 1), (ids == MASK).flatten().nonzero()[:, 0])
        hidden = model.encode(model.embed(ids, prediction).embeddings, layout)
        close(model.lm_head(hidden), expected, LOGITS)


def test_slerp_edge_cases(golden):
    table, share = golden["edge_table"].clone().requires_grad_(), golden["edge_lambda"].clone().requires_grad_()
    top = golden["edge_log_probs"].topk(3)
    mixed = soft_mask("slerp", table[-1].expand(5, -1), table[top.indices], top.values.softmax(-1), share, 3)
    close(mixed, golden["edge_slerp_embeds"], FINE)
    mixed.sum().backward()
    assert table.grad.isfinite().all() and share.grad.isfinite().all()


def test_the_benchmarks_baseline_is_faithful(golden_model, golden):
    model, possible = golden_model(), golden["log_probs"] > -1e5
    log_probs = dense_log_probs(model, golden["input_ids"], golden["t"])
    close(log_probs[possible], golden["log_probs"][possible], LOGITS)
    assert (log_probs[~possible] < -1e5).all()
    loss = dense_loss(model, golden["clean_ids"], golden["input_ids"], golden["t"])
    close(loss, golden["slerp_token_loss"].mean(), LOSS)
