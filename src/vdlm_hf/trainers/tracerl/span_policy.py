"""TraceRL on text: the actions are the renderer's tokens, and their log-probabilities train planner and renderer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...models.draws import RowDraws
from ...models.vdlm import VDLMForLatentDiffusion
from ...models.vdlm.batch import BatchGeneration, Request
from ...models.vdlm.denoiser import PromptMemory
from ...models.vdlm.likelihood import PlanLikelihood, WrittenPlans
from ...models.vdlm.sampling import Plan
from ...models.vdlm.settings import VDLMGenerationConfig
from ...models.vec2text.context import TOKENS_PER_SLOT, SpanTokens
from ...models.vec2text.embedding import HypothesisEmbedder
from .arguments import LatentTraceRLTrainingArguments
from .objectives import clipped_surrogate, masked_mean, sampled_kl
from .ppo import Experience


class TextRollout(NamedTuple):
    """A prompt's plans are consecutive. `trace` is [plans, steps, slots]: what was masked before each step."""

    plan: Plan
    spans: list[list[str]]
    ids: list[tuple[tuple[int, ...], ...]]
    trace: torch.Tensor


class TextSampler:
    """Writes texts as `generate` does, with the model's saved order."""

    def __init__(self, model: VDLMForLatentDiffusion) -> None:
        # Most spans recur from step to step, so their latents are kept.
        self.model, self.embedder = model, HypothesisEmbedder(model.encoder)

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[str], memory: PromptMemory, group_size: int, temperature: float, draws: RowDraws
    ) -> TextRollout:
        saved = self.model.generation_config
        settings = VDLMGenerationConfig(
            order=saved.order, num_steps=saved.num_steps, threshold=saved.threshold, temperature=temperature
        )
        requests = [Request(prompt, [], None, None) for prompt in prompts for _ in range(group_size)]
        generation = BatchGeneration(self.model, requests, settings, draws, self.embedder, memory)
        # A flow head's noise is no part of the tokens' probabilities.
        generation.samples_latents = False
        (steps,) = generation.denoise()
        self.embedder.forget_if_full()
        assert generation.drafter is not None
        plan, ids = steps[-1].after, generation.drafter.ids
        lengths = plan.span_mask.sum(1)
        by_plan = [tuple(tuple(ids[row, slot]) for slot in range(count)) for row, count in enumerate(lengths.tolist())]
        trace = torch.stack([step.before.masked for step in steps], 1)
        return TextRollout(plan, generation.spans(lengths), by_plan, trace)


def collect_texts(
    rollout: TextRollout, advantages: torch.Tensor, args: LatentTraceRLTrainingArguments, start_id: int
) -> Experience:
    """What updates need from a rollout: each distinct plan that has something to teach, with its share of the loss."""
    steps, group = rollout.trace.sum(1), args.num_generations or 1
    # The first of equal plans stands for them all. A reward may be random, so they count with their mean advantage.
    firsts: dict[object, int] = {}
    keys = enumerate(zip(rollout.ids, steps.tolist(), strict=True))
    places = steps.new_tensor([firsts.setdefault((row // group, ids, *order), row) for row, (ids, order) in keys])
    counts = places.bincount(minlength=len(places))
    advantages = torch.zeros_like(advantages).index_add(0, places, advantages) / counts.clamp(min=1)
    wanted = (counts > 0) if args.beta else (advantages != 0)
    # One plan stays in any case, so that the loss has a graph.
    kept = wanted.index_fill(0, places[:1], not wanted.any() or bool(wanted[0])).nonzero()[:, 0]
    spans = SpanTokens.from_ids([dict(enumerate(rollout.ids[row])) for row in kept.tolist()], start_id)
    return spans.to(kept.device)._asdict() | {
        "prompts": kept // group,
        "actions": rollout.plan.latents[kept],
        "span_mask": rollout.plan.span_mask[kept],
        "steps": (steps[kept] - 1) // args.shrink,
        "rewards": advantages[kept],
        "shares": counts[kept] / len(places),
    }


def span_policy_loss(
    experience: Experience,
    policy: PlanLikelihood,
    reference: PlanLikelihood | None,
    args: LatentTraceRLTrainingArguments,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and figures to log. The first call adds the old policy's log-probabilities to `experience`."""
    spans = SpanTokens(*(experience[name] for name in SpanTokens._fields))
    plans = WrittenPlans(experience["prompts"], spans, *(experience[n] for n in ("actions", "span_mask", "steps")))
    real, temperature = spans.remaining > 0, float(experience["temperature"])
    log_probabilities = policy(plans, temperature)
    log_ratios = log_probabilities - experience.setdefault("old_log_probabilities", log_probabilities.detach())
    objective, clipped = clipped_surrogate(log_ratios, experience["rewards"][:, None], args.epsilon)
    per_token = {"clip_fraction": clipped.float(), "ratio": log_ratios.exp()}
    if reference is not None:
        with torch.no_grad():
            reference_log_probabilities = reference(plans, temperature)
        per_token["kl"] = sampled_kl(log_probabilities, reference_log_probabilities)
        objective = objective - args.beta * per_token["kl"]
    # A fixed divisor, since a plan's own length would make its tokens count for less the longer it is.
    loss = -((objective * real).sum(1) * experience["shares"]).sum() / TOKENS_PER_SLOT
    return loss, {name: masked_mean(figure, real) for name, figure in per_token.items()}
