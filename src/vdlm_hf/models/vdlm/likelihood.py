"""How likely given spans are, in a given order of commitment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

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


def two_way_log_probabilities(
    model: "VDLMForLatentDiffusion",
    prompts: Sequence[str],
    plans: Sequence[Sequence[str]],
    latents: torch.Tensor,
    span_mask: torch.Tensor,
) -> torch.Tensor:
    """[plans, 2, slots]: each span's log-probability when the plan is written forwards, and when backwards.

    A step that follows from the one before can still fail to lead to the one after. Only the way back shows that.
    """
    renderer, device = model.renderer, latents.device
    context, t5 = renderer.context(), renderer.context_t5(for_inference=True)
    memory = model.planner.read_prompts(*model.prompt_states(encoder_ids=model.prompt_ids(prompts)))
    read = context.read_prompts(t5, *pad_ids(encode_texts(renderer.tokenizer, prompts), 0, device))
    ids = [dict(enumerate(encode_texts(renderer.tokenizer, spans))) for spans in plans]
    spans = SpanTokens.from_ids(ids, t5.start_id).to(device)
    real, lengths, slots = spans.remaining > 0, span_mask.sum(1), torch.arange(span_mask.shape[1], device=device)
    totals = []
    for steps in (slots, lengths[:, None] - 1 - slots):
        steps = torch.where(span_mask, steps, len(slots))
        guesses = context.trust * predicted_latents(model.planner, memory, latents, span_mask, steps)
        state = read.selected(torch.arange(len(plans), device=device))
        hidden = context.read_spans(t5, state, context.embed_slots(guesses, lengths), spans, steps)[real]
        parts = zip(t5.logits(hidden[None]), spans.labels[real].split(t5.logit_rows), strict=True)
        losses = torch.cat([F.cross_entropy(logits.float(), labels, reduction="none") for logits, labels in parts])
        places = (real.nonzero()[:, 0], spans.slots[real])
        totals.append(losses.new_zeros(span_mask.shape).index_put(places, -losses, accumulate=True))
    return torch.stack(totals, 1)
