"""The reverse process: fill a plan's masked slots, a few at each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch.nn import functional as F

from ..batching import length_mask, lowest
from ..draws import RowDraws
from .denoiser import SlotPrediction

ORDERS = ("confidence", "left_to_right", "random")
# A slot past the plan's end is shown as a pad, which caps the length, once its stop logit is this high (99%).
SURE_STOP_LOGIT = 4.6


@dataclass(frozen=True)
class Plan:
    """A batch of partly filled plans. All but `latents` and `separators` are [rows, slots].

    Args:
        latents: [rows, slots, size], zero at pads and masked slots.
        masked: Slots not yet decided.
        span_mask: Slots that hold a span. Those in neither mask are pads.
        required: Slots that must end up with a span.
        errors: Minus the log of the confidence with which each slot was filled.
        separators: [rows, slots, 2], ids of the whitespace before each span, and after it if it is the last.
    """

    latents: torch.Tensor
    masked: torch.Tensor
    span_mask: torch.Tensor
    required: torch.Tensor
    errors: torch.Tensor
    separators: torch.Tensor

    @classmethod
    def blank(cls, rows: int, slots: int, size: int, device: torch.device) -> Self:
        masked = torch.ones(rows, slots, dtype=torch.bool, device=device)
        zeros = torch.zeros(rows, slots, size, device=device)
        separators = torch.zeros(rows, slots, 2, dtype=torch.long, device=device)
        return cls(zeros, masked, ~masked, ~masked, zeros[..., 0].clone(), separators)


class Step(NamedTuple):
    """The planner saw `before` and filled the `revealed` slots, which gave `after`."""

    before: Plan
    prediction: SlotPrediction
    revealed: torch.Tensor
    after: Plan


Predict = Callable[[torch.Tensor, torch.Tensor], SlotPrediction]
# From the prediction, the revealed slots and each plan's length, to [count, size]: what those slots will hold.
Commit = Callable[[SlotPrediction, torch.Tensor, torch.Tensor], torch.Tensor]
# From the plan, the prediction, some slots and each plan's length, to minus the log-probabilities of their drafts.
Draft = Callable[[Plan, SlotPrediction, torch.Tensor, torch.Tensor], torch.Tensor]


def likeliest_lengths(stop_logits: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Each row's likeliest number of spans, at least one, among those that its decided slots allow."""
    # Lengthening a plan by one slot changes its log-probability by minus that slot's stop logit.
    scores = -(stop_logits * plan.masked).cumsum(1)
    reaches_a_pad = (~plan.masked & ~plan.span_mask).cumsum(1) > 0
    leaves_out_a_span = plan.required.cumsum(1) < plan.required.sum(1, keepdim=True)
    return scores.masked_fill(reaches_a_pad | leaves_out_a_span, -torch.inf).argmax(1) + 1


def fill(
    predict: Predict,
    plan: Plan,
    *,
    order: str,
    num_steps: int | None,
    draws: RowDraws,
    commit: Commit,
    draft: Draft | None = None,
    threshold: float = 1.0,
) -> Iterator[Step]:
    """Fill every masked slot in at most `num_steps` steps, at least one a step. The last step holds the result.

    With `draft`, confidence is the renderer's probability of a span, and the confidence order also commits every
    span whose probability is above `threshold`.
    """
    slots = plan.masked.shape[1]
    # Drawn once, so that a row's stream does not move on while it waits for the others.
    shuffled = draws.uniform(slots).to(plan.errors.device)
    running = torch.ones_like(plan.masked[:, 0])
    settled = torch.zeros_like(plan.separators, dtype=torch.bool)
    for steps_left in range(num_steps or slots, 0, -1):
        prediction = predict(plan.latents, plan.masked)
        stop_logits, errors = prediction.stop_logits.detach(), prediction.errors.detach()
        lengths = likeliest_lengths(stop_logits, plan)
        in_plan = length_mask(lengths, slots)
        waiting = plan.masked & in_plan
        by_probability = draft is not None and order == "confidence"
        if draft and by_probability:
            errors = draft(plan, prediction, waiting, lengths)
        scores = {"confidence": errors, "left_to_right": torch.zeros_like(errors), "random": shuffled}[order]
        revealed = lowest(scores, waiting, (waiting.sum(1) / steps_left).ceil())
        if by_probability:
            revealed |= waiting & ((-errors).exp() > threshold)
        elif draft:
            errors = draft(plan, prediction, revealed, lengths)
        # Unless steps have run out, the planner sees every span before it settles a doubtful end.
        sure_pads = (stop_logits > SURE_STOP_LOGIT).flip(1).cumprod(1).flip(1).bool()
        ends = ~waiting.any(1, keepdim=True) | (steps_left == 1)
        after = Plan(
            latents=plan.latents.index_put((revealed,), commit(prediction, revealed, lengths)),
            masked=plan.masked & ~revealed & (in_plan | ~(sure_pads | ends)),
            span_mask=plan.span_mask | revealed,
            required=plan.required | revealed,
            errors=torch.where(revealed, errors, plan.errors),
            separators=plan.separators.where(
                settled | ~running[:, None, None], prediction.separator_logits.argmax(-1)
            ),
        )
        yield Step(plan, prediction, revealed, after)
        if draft:
            # Whitespace is final once the planner has seen the text up to it, so that this much can be streamed.
            settled[..., 0] = plan.span_mask.cumprod(1).bool()
        plan, running = after, after.masked.any(1)
        if not running.any():
            break


def length_log_probability(step: Step) -> torch.Tensor:
    """[rows]: the planner's log-probability that the slots which `step` decided are spans, or pads, as they became."""
    logits, decided = step.prediction.stop_logits, step.before.masked & ~step.after.masked
    return (F.logsigmoid(torch.where(step.revealed, -logits, logits)) * decided).sum(1)


def remask_least_certain(plan: Plan, revisable: torch.Tensor, fraction: float) -> Plan:
    """Mask `fraction` of each row's revisable spans again, rounded up."""
    among = plan.span_mask & revisable
    masked = lowest(-plan.errors, among, (among.sum(1) * fraction).ceil())
    return replace(plan, latents=plan.latents * ~masked[..., None], masked=masked, span_mask=plan.span_mask & ~masked)
