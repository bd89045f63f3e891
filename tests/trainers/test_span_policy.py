"""RL on text: exact log-probabilities, exploration that adapts, and rewards that reach the text."""

import copy
import math

import pytest
import tiny
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import TrainerControl, TrainerState

from vdlm_hf.models.draws import RowDraws
from vdlm_hf.models.vdlm.likelihood import PlanLikelihood, WrittenPlans
from vdlm_hf.models.vec2text.context import SpanTokens
from vdlm_hf.rewards import countdown_reward
from vdlm_hf.trainers.tracerl.objectives import group_advantages, sampled_kl
from vdlm_hf.trainers.tracerl.signal import PATIENCE, SignalSearch, has_equal_rewards
from vdlm_hf.trainers.tracerl.span_policy import TextSampler

ROWS = tiny.colour_rows()
PROMPTS = [row["prompt"] for row in ROWS]
ALWAYS_RED = [{"prompt": prompt, "answer": "The answer is red."} for prompt in PROMPTS]
SWAPPED = [{"prompt": row["prompt"], "answer": other["answer"]} for row, other in zip(ROWS, ROWS[::-1], strict=True)]


def ends_in_the_answer(completions, answer):
    return [text.endswith(right) for text, right in zip(completions, answer, strict=True)]


def share_of_red(model):
    return sum(text.endswith("is red.") for text in model.generate(PROMPTS).texts) / len(PROMPTS)


@torch.no_grad()
def test_a_texts_probability_is_how_often_it_is_sampled(model):
    model.generation_config.order, count = "left_to_right", 1500
    memory = model.planner.read_prompts(*model.prompt_states(encoder_ids=model.prompt_ids(PROMPTS[:1])))
    rollout = TextSampler(model)(PROMPTS[:1], memory, count, 1.8, RowDraws(0, range(count)))
    common = sorted(set(rollout.ids), key=lambda ids: (-rollout.ids.count(ids), ids))[:3]
    rows = [rollout.ids.index(ids) for ids in common]
    spans, plan = SpanTokens.from_ids([dict(enumerate(ids)) for ids in common], 0), rollout.plan
    plans = WrittenPlans(
        torch.zeros(3).long(), spans, plan.latents[rows], plan.span_mask[rows], rollout.trace.sum(1)[rows] - 1
    )
    probabilities = PlanLikelihood(model, PROMPTS[:1], memory)(plans, 1.8).sum(1).exp().tolist()
    assert 0.02 < probabilities[0] < 0.98
    for ids, probability in zip(common, probabilities, strict=True):
        assert rollout.ids.count(ids) / count == pytest.approx(probability, abs=4 * math.sqrt(probability / count))


def test_the_sampled_kl_is_unbiased():
    policy, reference = Categorical(torch.tensor([0.7, 0.2, 0.1])), Categorical(torch.tensor([0.3, 0.3, 0.4]))
    mean = (policy.probs * sampled_kl(policy.logits, reference.logits)).sum()
    assert float(mean) == pytest.approx(float(kl_divergence(policy, reference)), rel=1e-5)


def test_advantages_can_stay_unscaled():
    assert group_advantages(torch.tensor([3.0, 0, 0, 1, 1, 1]), 3, "none").tolist() == [2, -1, -1, 0, 0, 0]


def test_a_checker_on_text_moves_the_text_at_the_defaults(build, model):
    assert share_of_red(model) == 0.25
    settings = {"max_steps": 60, "per_device_train_batch_size": None}
    trainer = build("rl", model, ALWAYS_RED, extras={"reward_funcs": ends_in_the_answer}, **settings)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "temperature" in log]
    assert trainer.args.estimator == "spans" and logs[0]["frac_reward_zero_std"] > 0.6
    assert min(log["frac_reward_zero_std"] for log in logs) < 0.6
    assert share_of_red(model) > 0.7


@pytest.mark.parametrize("estimator", ["spans", "ppo", "pathwise"])
def test_beta_holds_the_policy_to_its_start_with_one_iteration(build, model, estimator):
    def final_kl(beta):
        settings = {"estimator": estimator, "beta": beta, "max_steps": 12, "logging_steps": 4, "warmup_steps": 0}
        settings |= {"temperature": 3.0} if estimator == "spans" else {}
        trainer = build("rl", copy.deepcopy(model), SWAPPED, per_device_train_batch_size=8, **settings)
        trainer.train()
        return trainer.state.log_history[2]["kl"]

    assert 0 < final_kl(30.0) < 0.5 * final_kl(1e-6)


@pytest.mark.parametrize("shrink", [1, 2])
def test_a_second_iteration_has_ratios_to_clip(build, model, shrink):
    settings = {"num_iterations": 2, "max_steps": 2, "logging_steps": 1, "warmup_steps": 0, "learning_rate": 0.01}
    trainer = build("rl", model, SWAPPED, temperature=3.0, shrink=shrink, **settings)
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (first["ratio"], first["clip_fraction"]) == (1, 0) and second["clip_fraction"] > 0


@pytest.mark.parametrize(("estimator", "name", "widest"), [("spans", "temperature", 4), ("ppo", "sigma", 3)])
def test_a_run_with_no_signal_widens_its_search_then_stops_and_says_why(build, model, estimator, name, widest):
    before = copy.deepcopy(model.state_dict())
    settings = {"estimator": estimator, "max_steps": 500, "logging_steps": 1, "per_device_train_batch_size": 1}
    trainer = build("rl", model, extras={"reward_funcs": lambda latents: [0] * len(latents)}, **settings)
    trainer.train()
    assert trainer.state.global_step < 3 * PATIENCE and "nothing to learn" in trainer.signal.stop_reason
    assert trainer.state.log_history[-2][name] == pytest.approx(widest)
    torch.testing.assert_close(model.state_dict(), before, atol=1e-6, rtol=0)


def searched(rewards, steps):
    search, rewards = SignalSearch(4.0, lambda groups: groups), torch.tensor(rewards)
    search.state.factor = 2.0
    for _ in range(steps):
        search.observe(has_equal_rewards(rewards.flatten(), 2), rewards)
        search.on_step_end(None, TrainerState(), TrainerControl())
    return search


def test_exploration_widens_for_groups_that_are_stuck_and_not_for_those_that_are_solved():
    assert searched([[0.0, 0], [0, 0], [0, 1]], 20).state.factor == 4
    assert searched([[1.0, 1], [1, 1], [0, 1]], 20).state.factor == 1


def test_a_latent_reward_moves_the_text_of_a_renderer_that_doubts_its_planner(build, model):
    model.renderer.context().trust.fill_(0.05)
    build("rl", model, SWAPPED, max_steps=50, learning_rate=0.01).train()
    right = ends_in_the_answer(model.generate(PROMPTS).texts, [row["answer"] for row in SWAPPED])
    assert model.renderer.context().trust > 0.25 and sum(right) > 0.9 * len(ROWS)


def test_the_supervised_mix_trains_the_renderer_too(build, model):
    solutions = [row | {"completion": row["completion"].replace("sees", "has")} for row in ROWS]
    trainer = build("rl", model, extras={"sft_dataset": solutions}, max_steps=30, logging_steps=5, learning_rate=0.01)
    trainer.train()
    losses = [log["sft_renderer_loss"] for log in trainer.state.log_history if "sft_renderer_loss" in log]
    assert losses[-1] < 0.5 * losses[0]
    assert sum(" has the " in text for text in model.generate(PROMPTS).texts) > 0.8 * len(PROMPTS)


def test_a_reward_is_found_by_its_import_path(build, model):
    rows = [{"prompt": "3,4,5,17"}] * 2
    trainer = build("rl", model, rows, extras={"reward_funcs": "vdlm_hf.rewards.countdown_reward"})
    assert trainer.rewards.functions == [countdown_reward]
    assert countdown_reward(["3,4,5,17"] * 2, ["3*4=12\n12+5=17", "3+4=7\n7+5=17"]) == [1, 0]
    with pytest.raises(ValueError, match=r"Could not import 'vdlm_hf\.rewards\.missing'"):
        build("rl", model, rows, extras={"reward_funcs": "vdlm_hf.rewards.missing"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimator": "spans", "sigma": 0.5}, "`sigma` would have no effect, since the estimator is spans"),
        ({"estimator": "ppo", "temperature": 1.0}, "`temperature` would have no effect"),
        ({"estimator": "pathwise", "epsilon": 0.1}, "`epsilon` would have no effect"),
        ({"estimator": "ppo", "gamma": 0.9}, "`use_value_network` is off"),
        ({"sft_weight": 2.0}, "no `sft_dataset`"),
    ],
)
def test_an_option_that_the_estimator_would_ignore_is_refused(build, model, settings, message):
    with pytest.raises(ValueError, match=message):
        build("rl", model, **settings)


def test_a_renderer_of_latents_alone_gets_gaussian_ppo(build, latent_only):
    assert build("rl", latent_only, extras={"reward_funcs": ends_in_the_answer}).args.estimator == "ppo"
