import asyncio
import copy
import math

import pytest
import tiny
import torch
from torch.distributions import Normal

from vdlm_hf.models.draws import RowDraws
from vdlm_hf.models.vdlm.sampling import Plan
from vdlm_hf.trainers.tracerl.answers import AnswerKey
from vdlm_hf.trainers.tracerl.holding import ends_wrongly
from vdlm_hf.trainers.tracerl.objectives import (
    clipped_surrogate,
    clipped_value_loss,
    gaussian_kl,
    gaussian_log_ratio,
    generalized_advantages,
    group_advantages,
)
from vdlm_hf.trainers.tracerl.replay import replay
from vdlm_hf.trainers.tracerl.rollout import roll_out, scored_steps

ROWS = tiny.colour_rows()
# The planner knows how to copy the colour. Answers alone now ask for the next one instead.
NEXT = dict(zip(tiny.COLOURS, tiny.COLOURS[1:] + tiny.COLOURS[:1], strict=True))
SHIFTED = [{"prompt": row["prompt"], "answer": NEXT[row["prompt"].split()[3]]} for row in ROWS]
TEMPLATE = {"answer_template": "The answer is {}."}


def prompts_of(model, rows):
    ids = model.tokenizer([row["prompt"] for row in rows], return_tensors="pt").input_ids
    return model.planner.read_prompts(*model.prompt_states(ids))


def test_log_ratios_and_kl_against_densities_and_monte_carlo():
    torch.manual_seed(0)
    means, old_means, sigma = 0.2 * torch.randn(8), 0.2 * torch.randn(8), torch.tensor(0.5)
    actions = Normal(means, sigma).sample((200_000,))
    expected = (Normal(means, sigma).log_prob(actions) - Normal(old_means, sigma).log_prob(actions)).sum(1)
    torch.testing.assert_close(gaussian_log_ratio(actions, means, old_means, sigma), expected, atol=1e-4, rtol=0)
    assert float(gaussian_kl(means, old_means, sigma)) == pytest.approx(float(expected.mean()), rel=0.02)


def test_gae_against_a_worked_example():
    values, valid = torch.tensor([[0.2, 0.4, 0.6], [0.5, 9, 9]]), torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    advantages, returns = generalized_advantages(torch.tensor([1.0, 2.0]), values, valid, gamma=0.9, lam=0.5)
    # δ is 0.16, 0.14 and 0.4 in the first row, and γλ is 0.45.
    torch.testing.assert_close(advantages, torch.tensor([[0.304, 0.32, 0.4], [1.5, 0, 0]]))
    torch.testing.assert_close(returns, torch.tensor([[0.81, 0.9, 1], [2, 0, 0]]))


def test_clipping():
    objective, clipped = clipped_surrogate(torch.tensor([2, 2, 0.5, 0.5]).log(), torch.tensor([1.0, -1, 1, -1]), 0.2)
    assert objective.tolist() == pytest.approx([1.2, -2, 0.5, -0.8]) and clipped.tolist() == [True, False, False, True]
    losses = clipped_value_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2)
    assert losses.tolist() == pytest.approx([0.32, 2])


def test_advantages_are_relative_to_the_group_and_ignore_what_is_missing():
    rewards = torch.tensor([1, 0, math.nan, 0.1, 0.1, 0.1])
    assert group_advantages(rewards, 3, "group").tolist() == [1, -1, 0, 0, 0, 0]
    assert group_advantages(rewards, 3, "batch").tolist() == pytest.approx([2.5**0.5, -(2.5**0.5), 0, 0, 0, 0])


def test_an_answer_must_beat_its_near_misses():
    vectors = {"7": [1, 0, 0], "8": [0.95, 0.31, 0], "cat": [0, 0, 1], "dog": [0, 1, 0]}
    key = AnswerKey(
        ["7", "cat"], [None, ["cat", "dog"]], lambda texts: torch.tensor([vectors.get(t, [-1.0, 0, 0]) for t in texts])
    )
    finals = torch.tensor([[1, 0.1, 0], [1, 0.3, 0], [0.3, 0, 1], [9, 0, 0.1], [0, 1, 0.9]])
    assert key.score([0, 0, 0, 1, 1], finals, threshold=0.5).hits.tolist() == [1, 0, 0, 1, 0]


def test_a_few_scattered_guesses_are_not_taken_for_another_wording():
    torch.manual_seed(0)
    latents = torch.randn(4, 200)
    key = AnswerKey(list("abcd"), [None] * 4, lambda texts: latents)
    key.require_likeness(range(4), 0.3 * latents + 0.7 * torch.randn(4, 200))
    with pytest.raises(ValueError, match="look nothing like"):
        key.require_likeness(range(4), 0.3 * latents + 0.7 * torch.randn(200))


@pytest.mark.parametrize("order", ["confidence", "left_to_right"])
def test_rollouts_are_what_generate_plans(model, order):
    model.generation_config.order = order
    plan = roll_out(model, prompts_of(model, ROWS[:6]), 1, None, RowDraws(0, range(6))).plan
    torch.testing.assert_close(plan.latents, model.generate([row["prompt"] for row in ROWS[:6]], render=False).latents)


@torch.no_grad()
def test_a_replay_gives_the_means_that_were_sampled_from(build, model):
    settings = {"estimator": "ppo", "explore": "all", "exploration_directions": 0, "sigma": 0.4, "final_sigma": 0.2}
    exploration = build("rl", model, use_cpu=True, **settings).exploration
    prompts = prompts_of(model, ROWS)
    rollout = roll_out(model, prompts, 2, exploration, RowDraws(0, range(len(ROWS))))
    masked, scored = scored_steps(rollout, shrink=1)
    means = (replay(model.planner, prompts, rollout.plan.latents, masked).latents * scored[..., None]).sum(1)
    sampled_means = (rollout.predictions.latents * rollout.revealed[..., None]).sum(1)
    spans, sigmas = rollout.plan.span_mask, rollout.sigmas
    assert gaussian_log_ratio(rollout.plan.latents, means, sampled_means, sigmas)[spans].abs().max() < 1e-3
    assert sigmas[spans].unique().tolist() == pytest.approx([0.2, 0.3, 0.4])
    assert float(((rollout.plan.latents - means)[spans] / sigmas[spans][:, None]).std()) == pytest.approx(1, abs=0.03)
    merged_masked, merged = scored_steps(rollout, shrink=2)
    assert torch.equal(merged[:, 0], scored[:, 0] | scored[:, 1]) and torch.equal(merged_masked[:, 1], masked[:, 2])


@pytest.mark.parametrize("order", ["left_to_right", "random"])
@torch.no_grad()
def test_sharing_a_groups_passes_changes_no_prediction(build, model, order):
    model.generation_config.order = order
    exploration = build("rl", model, use_cpu=True, estimator="ppo", explore="last", sigma=1.0).exploration
    prompts = prompts_of(model, ROWS)
    rollout = roll_out(model, prompts, 4, exploration, RowDraws(0, range(len(ROWS))))
    separately = torch.stack(
        [model.planner(prompts, s.before.latents, s.before.masked).latents for s in rollout.steps], 1
    )
    replayed = replay(model.planner, prompts, rollout.plan.latents, rollout.masked).latents
    torch.testing.assert_close(replayed[rollout.masked], separately[rollout.masked], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        rollout.predictions.latents[rollout.masked], separately[rollout.masked], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("shrink", [1, 2])
def test_ratios_are_one_before_an_update_and_move_after_it(build, model, shrink):
    settings = {"num_iterations": 2, "max_steps": 2, "logging_steps": 1, "warmup_steps": 0, "explore": "all"}
    settings |= {"beta": 0.01}
    trainer = build("rl", model, SHIFTED, shrink=shrink, use_value_network=True, **settings, **TEMPLATE)
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert (first["ratio"], first["kl"], first["clip_fraction"]) == pytest.approx((1, 0, 0), abs=1e-9)
    assert second["kl"] > 0 and second["ratio"] != 1 and second["value_loss"] != first["value_loss"]


@pytest.mark.parametrize(
    "settings",
    [{"estimator": "pathwise"}, {"estimator": "ppo"}, {"use_value_network": True, "num_generations": 4}],
    ids=["pathwise", "ppo", "value"],
)
def test_reward_rises_without_rendering_and_the_steps_hold(build, model, settings):
    trainer = build("rl", model, SHIFTED, max_steps=80, learning_rate=0.01, **settings, **TEMPLATE)
    assert trainer.evaluate(SHIFTED)["eval_rendered_accuracy"] == 0
    with pytest.MonkeyPatch.context() as patch:
        for name in ("invert", "hypothesize"):
            patch.setattr(model.renderer, name, lambda *_, **__: pytest.fail("The renderer was called."))
        trainer.train()
    scores = trainer.evaluate(SHIFTED)
    assert min(scores[f"eval_{name}"] for name in ("reward", "rendered_accuracy", "reward_agreement")) > 0.9
    steps = model.generate([row["prompt"] for row in ROWS]).steps
    assert sum(row["completion"].startswith(plan[0]) for row, plan in zip(ROWS, steps, strict=True)) > 0.9 * len(ROWS)


def test_multiple_choice_is_learnt(build, model):
    rows = [row | {"choices": tiny.COLOURS} for row in SHIFTED]
    trainer = build("rl", model, rows, max_steps=40, learning_rate=0.01, **TEMPLATE)
    trainer.train()
    assert trainer.evaluate(rows)["eval_reward"] > 0.9


def test_users_rewards_get_columns_and_weights_and_choose_the_estimator(build, model):
    def first_coordinate(latents, span_mask, answer):
        assert len(answer) == len(span_mask)
        return latents[:, 0, 0]

    def right_text(prompts, completions, completion, **kwargs):
        return [
            None if " hat" in p else float(a == b) for p, a, b in zip(prompts, completions, completion, strict=True)
        ]

    latent = build("rl", copy.deepcopy(model), extras={"reward_funcs": first_coordinate}, max_steps=20)
    before = latent.evaluate(ROWS)["eval_reward"]
    latent.train()
    assert latent.args.estimator == "pathwise" and latent.evaluate(ROWS)["eval_reward"] > before + 0.3

    mixed = build("rl", model, extras={"reward_funcs": [right_text, "answer"]}, reward_weights=[4, 1], max_steps=1)
    assert mixed.args.estimator == "spans" and mixed.evaluate(ROWS)["eval_reward"] == pytest.approx(4 * 0.75 + 1)
    mixed.train()
    assert mixed.state.log_history[0]["rewards/right_text"] > 0.9


@pytest.mark.parametrize(
    ("reward", "settings"),
    [
        (lambda latents: [0.1] * len(latents), {}),
        (lambda latents: [None] * len(latents), {}),
        (lambda latents: [math.nan] * len(latents), {"use_value_network": True}),
        (lambda latents: (-1 - latents.square().sum((1, 2))).sqrt(), {"estimator": "pathwise"}),
    ],
    ids=["equal", "none", "nan", "nan_gradient"],
)
def test_uninformative_rewards_leave_the_weights_alone(build, model, reward, settings):
    before = copy.deepcopy(model.planner.state_dict())
    build("rl", model, extras={"reward_funcs": reward}, max_steps=6, **settings).train()
    torch.testing.assert_close(model.planner.cpu().state_dict(), before, atol=1e-6, rtol=0)


def test_conversational_rows_and_async_rewards_work_as_in_trl(build, model):
    async def mentions_the_name(prompts, completions):
        return [c[0]["content"][:2] == p[0]["content"][:2] for p, c in zip(prompts, completions, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS[:8]]
    trainer = build("rl", model, rows, extras={"reward_funcs": mentions_the_name})

    async def in_a_notebook():
        return trainer.evaluate(rows)

    assert trainer.evaluate(rows)["eval_reward"] == asyncio.run(in_a_notebook())["eval_reward"] == 1


def test_moving_the_end_earns_nothing(model):
    rows = [row for row in ROWS if " hat" in row["prompt"]][:1] * 2 + ROWS[:1] * 2
    right = model.generate([row["prompt"] for row in rows], render=False)
    span_mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 1, 1]]).bool()
    plan = Plan(right.latents, ~span_mask, span_mask, span_mask, None, None)
    assert ends_wrongly(model.planner, prompts_of(model, rows), plan).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            [row | {"answer": row["completion"].split("\n")[0]} for row in ROWS],
            {},
            "look nothing like.*--answer_template",
        ),
        ([{"prompt": "a"}], {}, "no `answer` column"),
        ([{"prompt": "a", "answer": "x", "choices": ["y", "z"]}], {}, "Row 1: the answer 'x'"),
        (ROWS, {"estimator": "pathwise", "extras": {"reward_funcs": lambda completions: None}}, "needs rewards with"),
        (ROWS, {"extras": {"reward_funcs": lambda latents: [1.0]}}, "one number, or None, for each"),
        (ROWS, {"extras": {"reward_funcs": lambda latents: 1.0}}, "but returned 1.0"),
        (ROWS, {"extras": {"reward_funcs": lambda latents: None}}, "but returned None"),
        (ROWS, {"extras": {"reward_funcs": lambda latents: [-math.inf] * len(latents)}}, "infinite reward"),
        (ROWS, {"pooling": "cls"}, "`pooling` is 'cls'"),
        (ROWS, {"latent_size": 7}, "`latent_size` is 7"),
        (ROWS, {"reward_weights": [1, 2]}, "1 rewards but 2"),
        (ROWS, {"estimator": "ppo", "sigma": 0}, "needs noise"),
    ],
)
def test_bad_input_fails_before_training(build, model, rows, settings, message):
    with pytest.raises(ValueError, match=message):
        build("rl", model, rows, **settings)
