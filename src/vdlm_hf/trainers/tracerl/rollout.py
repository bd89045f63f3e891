"""Plans sampled with Gaussian noise, by the sampler that `generate` uses."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional as F

from ...models.draws import RowDraws
from ...models.vdlm.denoiser import PromptMemory, SlotPrediction
from ...models.vdlm.sampling import Plan, Step, fill
from .answers import AnswerKey
from .replay import replay


@dataclass(frozen=True)
class Exploration:
    """The transitions' covariance: σ_t² times the projection onto `basis`, which is [size, directions].

    σ_t falls linearly from `first_sigma` at the first step to `last_sigma` at the last possible one.
    """

    first_sigma: float
    last_sigma: float
    basis: torch.Tensor
    last_slot_only: bool
    antithetic: bool

    @classmethod
    def from_options(cls, args: Any, key: AnswerKey | None, encoder: Any) -> Self:
        if args.exploration_directions and key is None:
            raise ValueError("`exploration_directions` are those between answers, so it needs the built-in reward.")
        size, directions = encoder.config.output_size, args.exploration_directions
        basis = key.directions(directions) if key and directions else torch.eye(size, device=encoder.device)
        scale = 1.0 if encoder.projection else float(encoder.probe.square().mean().sqrt())
        return cls(scale * args.sigma, scale * args.final_sigma, basis, args.explore == "last", args.antithetic)

    def widened(self, factor: float) -> Self:
        return replace(self, first_sigma=factor * self.first_sigma, last_sigma=factor * self.last_sigma)

    def noise(self, draws: RowDraws, group_size: int, slots: int) -> torch.Tensor:
        """[plans, slots, size] unit noise. Antithetic plans come in pairs of opposite sign."""
        noise = draws.normal(group_size, slots, self.basis.shape[1]).to(self.basis.device)
        if self.antithetic:
            noise[:, 1::2] = -noise[:, : group_size - 1 : 2]
        with torch.autocast(noise.device.type, enabled=False):
            return noise.flatten(0, 1) @ self.basis.T


class Rollout(NamedTuple):
    """`sigmas` is [plans, slots], 0 where no noise was added. A prompt's plans are consecutive."""

    steps: list[Step]
    sigmas: torch.Tensor

    @property
    def plan(self) -> Plan:
        return self.steps[-1].after

    @property
    def masked(self) -> torch.Tensor:
        """[plans, steps, slots], before each step."""
        return torch.stack([step.before.masked for step in self.steps], 1)

    @property
    def revealed(self) -> torch.Tensor:
        return torch.stack([step.revealed for step in self.steps], 1)

    @property
    def predictions(self) -> SlotPrediction:
        return SlotPrediction(
            *(torch.stack(part, 1) for part in zip(*(s.prediction for s in self.steps), strict=True))
        )


def roll_out(
    model: Any, prompts: PromptMemory, group_size: int, exploration: Exploration | None, draws: RowDraws
) -> Rollout:
    """`group_size` plans for each prompt. Gradients flow through them unless the caller turns those off."""
    settings, slots = model.generation_config, model.config.num_slots
    plan = Plan.blank(len(prompts.bias) * group_size, slots, model.encoder.config.output_size, prompts.bias.device)
    noise = exploration.noise(draws, group_size, slots) if exploration else plan.latents
    sigmas, numbers = torch.zeros_like(plan.errors), count()

    def commit(prediction: SlotPrediction, revealed: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if exploration is None:
            return prediction.latents[revealed]
        progress = next(numbers) / max((settings.num_steps or slots) - 1, 1)
        sigma = exploration.first_sigma + progress * (exploration.last_sigma - exploration.first_sigma)
        explored = revealed & F.one_hot(lengths - 1, slots).bool() if exploration.last_slot_only else revealed
        sigmas.masked_fill_(explored, sigma)
        return (prediction.latents + sigma * explored[..., None] * noise)[revealed]

    def predict(latents: torch.Tensor, masked: torch.Tensor) -> SlotPrediction:
        return SlotPrediction(*(part[:, 0] for part in replay(model.planner, prompts, latents, masked[:, None])))

    order_draws = draws.repeated(group_size)
    steps = fill(predict, plan, order=settings.order, num_steps=settings.num_steps, draws=order_draws, commit=commit)
    return Rollout(list(steps), sigmas)


def scored_steps(rollout: Rollout, shrink: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The steps at which noise was added, each run of `shrink` of them merged into one.

    Returns what was masked before each, and the slots that it is scored on. Both are [plans, steps, slots].
    """
    scored = rollout.revealed & (rollout.sigmas > 0)[:, None]
    counts = scored.any(2)
    order = (~counts).argsort(dim=1, stable=True)[:, : max(int(counts.sum(1).max()), 1), None]
    masked, scored = (tensor.take_along_dim(order, 1) for tensor in (rollout.masked, scored))
    scored = F.pad(scored, (0, 0, 0, -scored.shape[1] % shrink))
    return masked[:, ::shrink], scored.unflatten(1, (-1, shrink)).any(2)


def last_slot(span_mask: torch.Tensor) -> torch.Tensor:
    return span_mask & ~F.pad(span_mask[:, 1:], (0, 1))
