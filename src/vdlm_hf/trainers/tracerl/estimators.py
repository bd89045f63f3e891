"""The three ways from a batch of prompts to a loss whose gradient raises the reward."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from ...models.draws import RowDraws
from ...models.vdlm.denoiser import PromptMemory, PromptStates, SlotPrediction
from ...models.vdlm.likelihood import PlanLikelihood
from ...models.vdlm.sampling import Plan
from .holding import drift_losses, ends_wrongly, random_step
from .objectives import gaussian_kl, group_advantages, masked_mean
from .ppo import Experience, Reader, collect, ppo_loss
from .replay import replay
from .rollout import Rollout, roll_out
from .signal import has_equal_rewards
from .span_policy import collect_texts, span_policy_loss

if TYPE_CHECKING:
    from .trainer import LatentTraceRLTrainer, RewardedPrompts

OTHER_OUTPUTS_WEIGHT = 0.3
# The surrogate's gradient grows as 1/σ. Scaled by this and σ, it weighs about as much as the pathwise one.
PPO_SCALE = 0.1


class Prompts(NamedTuple):
    """Some `rows` of `data`: the encoder's states, and what the policy and the starting policy read of them."""

    data: "RewardedPrompts"
    rows: list[int]
    visits: list[int]
    states: PromptStates
    policy: PromptMemory
    reference: PromptMemory


class Estimator:
    def __init__(self, trainer: "LatentTraceRLTrainer") -> None:
        self.trainer, self.args, self.model = trainer, trainer.args, trainer.base_model

    def sample(self, prompts: Prompts) -> Experience:
        """Roll out plans for one or more updates."""
        return {}

    def loss(self, prompts: Prompts, experience: Experience) -> torch.Tensor:
        raise NotImplementedError

    def _earnings(self, prompts: Prompts, plan: Plan, spans: list[list[str]] | None) -> torch.Tensor:
        """What each of a rollout's plans earned: NaN where there is nothing to learn from."""
        trainer, rows = self.trainer, [row for row in prompts.rows for _ in range(self.args.num_generations)]
        objective, rewards = trainer.earnings(plan, spans, prompts.data, rows)
        if spans is None:
            with torch.no_grad():
                void = ends_wrongly(trainer.reference, prompts.reference, plan)
            trainer.record(wrong_length=void)
            objective = objective.masked_fill(void, torch.nan)
            rewards = {name: reward.masked_fill(void, 0) for name, reward in rewards.items()}
        trainer.record(reward=trainer.rewards.weighted(list(rewards.values())))
        trainer.record(**{f"rewards/{name}": reward for name, reward in rewards.items()})
        self._watch_signal(objective)
        return objective

    def _watch_signal(self, objective: torch.Tensor) -> None:
        # A lone plan is compared with the batch's others.
        group = self.args.num_generations if self.args.num_generations > 1 else len(objective)
        self.trainer.signal.observe(is_equal := has_equal_rewards(objective, group), objective.view(-1, group))
        self.trainer.record(frac_reward_zero_std=is_equal)

    def _noisy_rollout(self, prompts: Prompts) -> tuple[Rollout, torch.Tensor]:
        factor, draws = self.trainer.signal.state.factor, RowDraws(self.args.seed, prompts.visits)
        self.trainer.record(sigma=torch.tensor(self.args.sigma * factor))
        exploration = self.trainer.exploration.widened(factor)
        rollout = roll_out(self.model, prompts.policy, self.args.num_generations, exploration, draws)
        return rollout, self._earnings(prompts, rollout.plan, None)

    def _hold(
        self, policy: SlotPrediction, start: SlotPrediction, masked: torch.Tensor, span_mask: torch.Tensor
    ) -> torch.Tensor:
        drift, other_outputs = drift_losses(policy, start, masked, span_mask, self.trainer.exploration.basis)
        self.trainer.record(drift=drift)
        return self.args.hold_weight * drift + OTHER_OUTPUTS_WEIGHT * other_outputs

    def _hold_at_one_step(
        self, prompts: Prompts, latents: torch.Tensor, trace: torch.Tensor, span_mask: torch.Tensor
    ) -> torch.Tensor:
        """One step of one plan for each prompt is enough to see drift."""
        masked = random_step(trace, RowDraws(self.args.seed + 1, prompts.visits))
        with torch.no_grad():
            start = replay(self.trainer.reference, prompts.reference, latents, masked)
        return self._hold(replay(self.model.planner, prompts.policy, latents, masked), start, masked, span_mask)


class Pathwise(Estimator):
    """The reward's own gradient, through the reparameterised rollout."""

    def _watch_signal(self, objective: torch.Tensor) -> None:
        self.trainer.signal.observe(objective.isnan(), objective[:, None])

    def loss(self, prompts: Prompts, experience: Experience) -> torch.Tensor:
        rollout, objective = self._noisy_rollout(prompts)
        # A reward that is NaN sends NaN back along its plan, even when it is left out of the loss.
        rollout.plan.latents.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        plan, rewarded, policy = rollout.plan, objective.isfinite(), rollout.predictions
        with torch.no_grad():
            start = replay(self.trainer.reference, prompts.reference, plan.latents, rollout.masked)
        hold = self._hold(policy, start, rollout.masked, plan.span_mask)
        if self.args.beta:
            basis, sigmas = self.trainer.exploration.basis, rollout.sigmas[:, None]
            kls = gaussian_kl(policy.latents @ basis, start.latents @ basis, sigmas.where(sigmas > 0, 1))
            self.trainer.record(
                kl=(kl := masked_mean(kls.flatten(1), (rollout.revealed & (sigmas > 0)).flatten(1), 1))
            )
            hold = hold + self.args.beta * kl.mean()
        # With nothing to learn, an adaptive optimiser would blow the hold's rounding error up to a full step.
        return rewarded.any() * hold - torch.where(rewarded, objective, 0).mean()


class GaussianPPO(Estimator):
    """The paper's: PPO whose actions are the noisy latents."""

    def sample(self, prompts: Prompts) -> Experience:
        return collect(*self._noisy_rollout(prompts), self.args)

    def loss(self, prompts: Prompts, experience: Experience) -> torch.Tensor:
        trainer, args, value_network = self.trainer, self.args, self.trainer.value_network
        critic = value_network and Reader(value_network, value_network.read_prompts(*prompts.states))
        policy, start = Reader(self.model.planner, prompts.policy), Reader(trainer.reference, prompts.reference)
        loss, figures = ppo_loss(experience, policy, start, critic, trainer.exploration.basis, args)
        trainer.record(**figures)
        firsts = (experience[name][:: args.num_generations] for name in ("actions", "trace", "span_mask"))
        hold = experience["rewards"].any() * self._hold_at_one_step(prompts, *firsts)
        return PPO_SCALE * args.sigma * trainer.signal.state.factor * loss + hold


class SpanPolicy(Estimator):
    """PPO whose actions are the renderer's tokens."""

    def sample(self, prompts: Prompts) -> Experience:
        trainer, args, group = self.trainer, self.args, self.args.num_generations
        temperature = torch.tensor(args.temperature * trainer.signal.state.factor)
        trainer.record(temperature=temperature)
        draws = RowDraws(args.seed, [visit * group + member for visit in prompts.visits for member in range(group)])
        texts = [prompts.data.prompts[row] for row in prompts.rows]
        rollout = trainer.sample_texts(texts, prompts.policy, group, float(temperature), draws)
        advantages = group_advantages(self._earnings(prompts, rollout.plan, rollout.spans), group, args.scale_rewards)
        start_id = self.model.renderer.config.hypothesizer_config.decoder_start_token_id
        return collect_texts(rollout, advantages, args, start_id) | {
            "temperature": temperature,
            "first_latents": rollout.plan.latents[::group],
            "first_trace": rollout.trace[::group],
            "first_span_mask": rollout.plan.span_mask[::group],
        }

    def loss(self, prompts: Prompts, experience: Experience) -> torch.Tensor:
        texts, reference = [prompts.data.prompts[row] for row in prompts.rows], self.trainer.reference_model
        with torch.no_grad():
            start = None if reference is None else PlanLikelihood(reference, texts, prompts.reference)
        policy = PlanLikelihood(self.model, texts, prompts.policy)
        loss, figures = span_policy_loss(experience, policy, start, self.args)
        self.trainer.record(**figures)
        firsts = (experience[f"first_{name}"] for name in ("latents", "trace", "span_mask"))
        return loss + experience["rewards"].any() * self._hold_at_one_step(prompts, *firsts)


ESTIMATORS = {"pathwise": Pathwise, "ppo": GaussianPPO, "spans": SpanPolicy}
