"""`best_of`: among a prompt's texts, keep the one that is likeliest both forwards and backwards.

The likeliest first step can lead where no second step is right, and the renderer then writes one anyway. Asked for the
last step first, it would not have written that.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..batching import CPU_BATCH_TOKENS, batches_by_length
from ..vec2text.context import SpanTokens
from ..vec2text.tokenization import encode_texts
from .batch import Request
from .likelihood import PlanLikelihood, WrittenPlans
from .outputs import VDLMGenerationOutput

if TYPE_CHECKING:
    from .modeling import VDLMForLatentDiffusion

# A text that scores this high is kept without a search.
SURE_SCORE = 0.9
# The samples only propose, so they should be more varied than the renderer's own beliefs.
CANDIDATE_SETTINGS = {"do_sample": True, "temperature": 1.5, "order": "left_to_right"}


def two_way_log_probabilities(
    model: "VDLMForLatentDiffusion", requests: Sequence[Request], output: VDLMGenerationOutput
) -> torch.Tensor:
    """For each text, its log-probability from left to right plus that from right to left. -inf if it was cut short."""
    plans, tokenizer, device = output.steps or [], model.renderer.tokenizer, model.device
    keys = [(request.prompt, *spans) for request, spans in zip(requests, plans, strict=True)]
    rows = list({keys[row]: row for row in output.scores.nonzero()[:, 0].tolist()}.values())
    totals: dict[tuple[str, ...], float] = {}
    slots = torch.arange(model.config.num_slots, device=device)
    for batch in batches_by_length([len("".join(keys[row])) for row in rows], 4 * CPU_BATCH_TOKENS):
        own = [rows[index] for index in batch]
        prompts = {requests[row].prompt: requests[row].ids for row in own}
        places = {prompt: place for place, prompt in enumerate(prompts)}
        memory = model.planner.read_prompts(*model.prompt_states(encoder_ids=list(prompts.values())))
        likelihood, span_mask = PlanLikelihood(model, list(prompts), memory), output.span_mask[own]
        ids = [dict(enumerate(encode_texts(tokenizer, plans[row]))) for row in own]
        written = (
            slots.new_tensor([places[requests[row].prompt] for row in own]),
            SpanTokens.from_ids(ids, likelihood.t5.start_id).to(device),
            output.latents[own],
            span_mask,
        )
        forwards, backwards = (
            likelihood(WrittenPlans(*written, torch.where(span_mask, steps, len(slots)))).sum(1)
            for steps in (slots, span_mask.sum(1, keepdim=True) - 1 - slots)
        )
        totals.update(zip((keys[row] for row in own), (forwards + backwards).tolist(), strict=True))
    return torch.tensor([totals.get(key, -torch.inf) for key in keys])


def keep_best(
    model: "VDLMForLatentDiffusion",
    requests: Sequence[Request],
    output: VDLMGenerationOutput,
    rows: list[int],
    others: VDLMGenerationOutput,
) -> None:
    """Replace those `rows` of `output` for which `others`, an equal number for each row, hold a better text."""
    count = len(others.scores) // len(rows)
    doubtful = VDLMGenerationOutput(
        steps=[output["steps"][row] for row in rows],
        **{name: output[name][rows] for name in ("latents", "span_mask", "scores")},
    )
    own = two_way_log_probabilities(model, [requests[row] for row in rows], doubtful)
    rivals = two_way_log_probabilities(model, [requests[row] for row in rows for _ in range(count)], others)
    for number, (row, totals) in enumerate(zip(rows, rivals.view(-1, count), strict=True)):
        best = number * count + int(totals.argmax())
        if rivals[best] > own[number] and others["steps"][best] != output["steps"][row]:
            for name, values in others.items():
                output[name][row] = values[best]
