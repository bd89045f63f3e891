"""The paper's estimator: a clipped surrogate over a rollout's steps, with an optional value network."""

import copy
from typing import Any, NamedTuple

import torch

from ...models.vdlm.denoiser import Denoiser, PromptMemory
from .objectives import (
    clipped_surrogate,
    clipped_value_loss,
    gaussian_kl,
    gaussian_log_ratio,
    generalized_advantages,
    group_advantages,
    masked_mean,
    standardized,
)
from .replay import replay
from .rollout import Rollout, scored_steps

Experience = dict[str, torch.Tensor]


class Reader(NamedTuple):
    """A planner or a copy of one, with what it has read of a batch's prompts."""

    network: Denoiser
    prompts: PromptMemory


def new_value_network(planner: Any) -> Any:
    """A copy of the planner whose stop output, set to zero, is read as each slot's value."""
    network = copy.deepcopy(planner).requires_grad_(True)
    for parameter in network.stop_head.parameters():
        parameter.data.zero_()
    return network


def collect(rollout: Rollout, rewards: torch.Tensor, args: Any) -> Experience:
    """What updates need from a rollout. Actions are the raw samples."""
    masked, scored = scored_steps(rollout, args.shrink)
    return {
        "actions": rollout.plan.latents,
        "span_mask": rollout.plan.span_mask,
        "sigmas": rollout.sigmas,
        "trace": rollout.masked,
        "masked": masked,
        "scored": scored,
        "rewards": group_advantages(rewards, args.num_generations, args.scale_rewards),
    }


def _means(network: Denoiser, prompts: PromptMemory, experience: Experience) -> torch.Tensor:
    """[plans, slots, size]: each explored slot's mean, at the step that drew it."""
    latents = replay(network, prompts, experience["actions"], experience["masked"]).latents
    return (latents * experience["scored"][..., None]).sum(1)


def ppo_loss(
    experience: Experience, policy: Reader, reference: Reader, critic: Reader | None, basis: torch.Tensor, args: Any
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and figures to log.

    The first call adds the old policy's means and values to `experience`. They come from the merged steps, which
    are not the states that the actions were sampled in, so that every ratio starts at 1.
    """
    actions, masked, scored = experience["actions"], experience["masked"], experience["scored"]
    valid, explored = scored.any(2), scored.any(1)
    means = _means(*policy, experience)
    old_means = experience.setdefault("old_means", means.detach())
    advantages, loss, figures = experience["rewards"][:, None], means.new_zeros(()), {}
    if critic:
        values = masked_mean(replay(critic.network, critic.prompts, actions, masked).stop_logits, scored, 2)
        old_values = experience.setdefault("old_values", values.detach())
        by_step, returns = generalized_advantages(experience["rewards"], old_values, valid, args.gamma, args.lam)
        groups = len(policy.prompts.bias) if args.scale_rewards == "group" else 1
        # With no reward to learn from, advantages would be the critic's noise, standardised to full size.
        by_step = standardized(by_step, valid & (experience["rewards"] != 0)[:, None], groups)
        advantages = (by_step[..., None] * scored).sum(1)
        loss = masked_mean(clipped_value_loss(values, old_values, returns, args.cliprange_value), valid, 1).mean()
        figures["value_loss"] = loss

    def along_basis(latents: torch.Tensor) -> torch.Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            return latents @ basis

    sigmas, means = torch.where(explored, experience["sigmas"], 1), along_basis(means)
    log_ratios = gaussian_log_ratio(along_basis(actions), means, along_basis(old_means), sigmas)
    objective, clipped = clipped_surrogate(log_ratios, advantages, args.epsilon)
    per_slot = {"clip_fraction": clipped.float(), "ratio": log_ratios.exp()}
    if args.beta:
        with torch.no_grad():
            reference_means = _means(*reference, experience)
        per_slot["kl"] = gaussian_kl(means, along_basis(reference_means), sigmas)
        objective = objective - args.beta * per_slot["kl"]
    loss = loss - masked_mean(objective, explored, 1).mean()
    return loss, figures | {name: masked_mean(figure, explored) for name, figure in per_slot.items()}
