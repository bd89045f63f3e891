"""The supervised loss on worked solutions that RL mixes in."""

from collections.abc import Callable
from typing import Any

import torch

from ...data.encoded import EncodedPlans, EncodedPlansInContext
from ...data.renaming import Renamer
from ...models.draws import RowDraws
from ...models.generation import evaluation_mode
from ...models.vdlm import VDLMForLatentDiffusion
from ..context import Batch, PlanInputs, span_figures
from ..noise import LatentBlur
from ..options import RendererOptions
from ..planner import masked_plans, read_plans
from ..renderer import SUBSTITUTED_SHARE
from ..renderer_arguments import CONTEXT_DEFAULTS
from .arguments import LatentTraceRLTrainingArguments


class WorkedSolutions:
    """Keeps training the planner and, if `with_renderer`, the renderer on that planner's present predictions."""

    def __init__(
        self, model: VDLMForLatentDiffusion, rows: Any, args: LatentTraceRLTrainingArguments, with_renderer: bool
    ) -> None:
        examples, cache = read_plans(rows, model, args.seed), args.cache_for(model.encoder)
        self.model, self.args, self.plans = model, args, EncodedPlans(examples, model, cache)
        self.texts = texts = EncodedPlansInContext(examples, model.renderer, model, cache) if with_renderer else None
        if texts is not None:
            texts.renamer = Renamer(examples, CONTEXT_DEFAULTS["renamed_share"])
            texts.substituted_share = SUBSTITUTED_SHARE
            blur = LatentBlur(texts, model.encoder, RendererOptions.noise_level)
            self.plan_inputs = PlanInputs(model.renderer, model, CONTEXT_DEFAULTS["guess_share"], blur)

    def losses(self, visits: list[int], prepare: Callable[[Batch], Batch]) -> dict[str, torch.Tensor]:
        model, batch = self.model, prepare(self.plans.collate(visits))
        plans = masked_plans(batch, model, self.args)
        losses = {"sft_loss": model(**batch["prompts"], **plans, stop_loss_weight=self.args.stop_loss_weight).loss}
        if self.texts is not None:
            written = self.plan_inputs(prepare(self.texts.collate(visits))["plans"], RowDraws(self.args.seed, visits))
            # Dropout stays off, as in the rest of RL.
            with evaluation_mode(model.renderer.hypothesizer):
                total, _ = span_figures(model.renderer(plans=written).plan_logits, written.spans)
            losses["sft_renderer_loss"] = total * len(self.texts) / (len(visits) * sum(self.texts.span_tokens))
        return losses
