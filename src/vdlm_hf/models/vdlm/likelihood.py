"""How likely given spans are, in a given order of commitment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn import functional as F

from ..batching import pad_ids, padded_size
from ..vec2text.context import SpanTokens
from ..vec2text.tokenization import encode_texts
from .denoiser import Denoiser, PromptMemory

if TYPE_CHECKING:
    from .modeling import VDLMForLatentDiffusion


def predicted_latents(
    planner: Denoiser, prompts: PromptMemory, latents: torch.Tensor, span_mask: torch.Tensor, steps: torch.Tensor
) -> torch.Tensor:
    """`latents` as the planner predicts them, each from the prompt and the spans of earlier steps."""
    rows, slots = span_mask.nonzero().T
    # Spans of one step share a pass.
    views, places = torch.stack([rows, steps[rows, slots]], 1).unique(dim=0, return_inverse=True)
    rows, step = torch.cat([views, views[:1].expand(padded_size(len(views), 32) - len(views), 2)]).T
    predicted = planner(prompts.selected(rows), latents[rows], steps[rows] >= step[:, None]).latents
    return latents.masked_scatter(span_mask[..., None], predicted[places, slots])


class WrittenPlans(NamedTuple):
    """Plans with their text.

    Args:
        prompts: [plans], the index of each one's prompt.
        latents: [plans, slots, size], what the planner was shown of each span once it was committed.
        steps: [plans, slots], when each slot was decided. A span sees the spans and the pads of earlier steps.
    """

    prompts: torch.Tensor
    spans: SpanTokens
    latents: torch.Tensor
    span_mask: torch.Tensor
    steps: torch.Tensor


class PlanLikelihood:
    """Reads some prompts once, for any plans of theirs. Gradients reach the planner and the renderer."""

    def __init__(self, model: "VDLMForLatentDiffusion", prompts: Sequence[str], memory: PromptMemory) -> None:
        self.planner, self.memory, renderer = model.planner, memory, model.renderer
        self.context, self.t5 = renderer.context(), renderer.context_t5(for_inference=not torch.is_grad_enabled())
        ids, mask = pad_ids(encode_texts(renderer.tokenizer, prompts), 0, renderer.device)
        self.read = self.context.read_prompts(self.t5, ids, mask)

    def __call__(self, plans: WrittenPlans, temperature: float = 1.0) -> torch.Tensor:
        """[plans, tokens] log-probabilities, 0 at padding."""
        context, t5, spans, real = self.context, self.t5, plans.spans, plans.spans.remaining > 0
        memory = self.memory.selected(plans.prompts)
        guesses = predicted_latents(self.planner, memory, plans.latents, plans.span_mask, plans.steps)
        slots = context.embed_slots(context.trust * guesses, plans.span_mask.sum(1))
        hidden = context.read_spans(t5, self.read.selected(plans.prompts), slots, spans, plans.steps)[real]
        parts = zip(t5.logits(hidden[None]), spans.labels[real].split(t5.logit_rows), strict=True)
        losses = [F.cross_entropy(logits.float() / temperature, labels, reduction="none") for logits, labels in parts]
        return losses[0].new_zeros(real.shape).masked_scatter(real, -torch.cat(losses))
