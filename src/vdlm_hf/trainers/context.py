"""What a renderer that reads its context is trained on: whole plans, in a random order of commitment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from ..data.encoded import plan_latents
from ..models.draws import RowDraws
from ..models.generation import evaluation_mode
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vdlm.likelihood import predicted_latents
from ..models.vec2text import Vec2TextCorrector
from ..models.vec2text.context import SpanTokens
from ..models.vec2text.modeling import PlansInContext

LEFT_TO_RIGHT_SHARE = 0.6
Batch = dict[str, Any]


def draw_steps(span_mask: torch.Tensor, draws: RowDraws, left_to_right_share: float) -> torch.Tensor:
    """[rows, slots]: the step at which each span is committed. Pads come last.

    Some rows go from left to right. In the others each span draws its step, so some are committed together.
    """
    slots = span_mask.shape[1]
    uniforms = draws.uniform(slots + 1).to(span_mask.device)
    drawn = (uniforms[:, 1:] * span_mask.sum(1, keepdim=True)).long()
    steps = drawn.where(uniforms[:, :1] >= left_to_right_share, torch.arange(slots, device=span_mask.device))
    return steps.masked_fill(~span_mask, slots)


def guessed_latents(
    model: VDLMForLatentDiffusion, batch: Batch, latents: torch.Tensor, steps: torch.Tensor
) -> torch.Tensor:
    prompts = model.planner.read_prompts(*model.prompt_states(**batch["prompts"]))
    return predicted_latents(model.planner, prompts, latents, batch["span_mask"], steps)


def covariance(predicted: torch.Tensor, latents: torch.Tensor, span_mask: torch.Tensor) -> float:
    """How far predictions follow what sets a row's span apart from other rows' spans in that slot."""
    weights = span_mask[..., None].float()
    centres = (latents * weights).sum(0) / weights.sum(0).clamp(min=1)
    degrees_of_freedom = (weights.sum(0) - 1).clamp(min=0).sum()
    return float((predicted * (latents - centres) * weights).sum() / degrees_of_freedom.clamp(min=1))


def span_figures(logits: torch.Tensor, spans: SpanTokens) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed cross-entropy, and at each span's first token whether the span has a wrong one. NaN elsewhere."""
    real = spans.remaining > 0
    labels, positions = spans.labels[real], spans.positions[real]
    starts, firsts = torch.arange(len(labels), device=labels.device) - positions, positions == 0
    mistakes = torch.zeros_like(starts).index_add(0, starts, (logits.argmax(1) != labels).long())
    return F.cross_entropy(logits, labels, reduction="sum"), torch.where(firsts, mistakes > 0, torch.nan)


@dataclass
class PlanInputs:
    """Makes collated plans into what the renderer will meet in generation.

    Args:
        guess_share: The share of training rows whose latents are the planner's predictions and not the true ones.
        blur: Adds noise to latents, given draws and the squared errors that they have already.
    """

    renderer: Vec2TextCorrector
    planner: VDLMForLatentDiffusion | None
    guess_share: float
    blur: Callable[[torch.Tensor, RowDraws, torch.Tensor], torch.Tensor]

    @torch.no_grad()
    def predict(self, batch: Batch, latents: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        if self.planner is None:
            return latents
        with evaluation_mode(self.planner.planner):
            return guessed_latents(self.planner, batch, latents, steps)

    def __call__(
        self, batch: Batch, draws: RowDraws, left_to_right_share: float = LEFT_TO_RIGHT_SHARE
    ) -> PlansInContext:
        steps = draw_steps(batch["span_mask"], draws, left_to_right_share)
        clean, trust = plan_latents(batch, self.renderer.encoder), self.renderer.context().trust
        latents = self.predict(batch, clean, steps)
        if self.renderer.training:
            guessed, misleading = draws.uniform(2, 1, 1).to(clean.device).unbind(1)
            guessed = (guessed < self.guess_share) & ~batch["substituted"][:, None, None]
            misleading = misleading >= trust
            latents = latents.where(guessed, clean)
            latents = self.blur(latents, draws, (latents - clean).square().mean(2, keepdim=True))
            # As far as the planner only knows its training rows by heart, a row gets its neighbour's prediction.
            latents = torch.where(guessed, trust * torch.where(misleading, latents.roll(1, 0), latents), latents)
        else:
            latents = trust * latents
        prompt_ids, prompt_mask = batch["prompt_tokens"]
        return PlansInContext(prompt_ids, prompt_mask, SpanTokens(**batch["spans"]), latents, steps)

    def calibrate_trust(self, known: Iterable[Batch], held_out: Iterable[Batch]) -> None:
        """Set how far the renderer relies on predictions, by how much worse they are for rows the planner never saw.

        A renderer that only ever met right predictions would follow wrong ones against the prompt.
        """
        on_known, on_held_out = self._covariance(known), self._covariance(held_out)
        ratio = min(1.0, max(0.0, on_held_out / on_known)) if on_known > 0 else 1.0
        self.renderer.context().trust.fill_(ratio**2)

    def _covariance(self, batches: Iterable[Batch]) -> float:
        parts = []
        for batch in batches:
            latents, span_mask = plan_latents(batch["plans"], self.renderer.encoder), batch["plans"]["span_mask"]
            steps = draw_steps(span_mask, RowDraws(0, batch["visits"]), LEFT_TO_RIGHT_SHARE)
            parts.append((self.predict(batch["plans"], latents, steps), latents, span_mask))
        return covariance(*map(torch.cat, zip(*parts, strict=True)))
