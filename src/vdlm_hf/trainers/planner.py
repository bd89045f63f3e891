"""Stage I on plain text, and supervised fine-tuning on prompts and completions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import set_seed

from ..data.cache import Encoding
from ..data.encoded import EncodedPlans, plan_latents
from ..data.examples import Example, distinct_spans, read_examples
from ..data.fitting import fit_to_slots, fit_to_window, slots_to_hold
from ..data.streaming import head
from ..models.batching import IGNORED
from ..models.draws import RowDraws
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vdlm.losses import draw_masks
from ..models.vec2text import Vec2TextCorrector
from ..models.with_encoder import ModelWithEncoder
from ..options import given
from .blindness import count_indistinguishable, require_visible_lengths
from .latent import LatentTrainer
from .latent_arguments import LatentArguments
from .options import PlannerOptions
from .sizing import MAX_DEFAULT_SLOTS, PLANNER_SHAPE_OPTIONS, planner_shape, slots_for
from .starting import (
    damped_occurrences,
    fit_latent_space,
    load_if_ours,
    make_room_for,
    new_encoder,
    refuse_another_encoder,
    refuse_conflicts,
    span_bounds,
)

PROMPTS_FOR_STATISTICS = 512


@dataclass
class PlannerTrainingArguments(PlannerOptions, LatentArguments):
    def __post_init__(self) -> None:
        self.require_at_least(1, "masks_per_example", "hidden_size", "num_slots", "max_prompt_tokens")
        self.require_at_least(1, "intermediate_size", "num_attention_heads", "num_key_value_heads")
        self.require_share("suffix_mask_share", "prompt_dropout")
        super().__post_init__()


def read_plans(rows: Any, model: VDLMForLatentDiffusion, seed: int) -> list[Example]:
    config = model.config
    examples = read_examples(rows, config.min_span_chars, config.max_span_chars)
    return list(fit_to_slots(examples, config.num_slots, seed, model.encoder))


def masked_plans(batch: dict[str, Any], model: Any, options: Any) -> dict[str, torch.Tensor]:
    """A collated batch as `masks_per_example` masked plans for each prompt."""
    latents, span_mask, copies = plan_latents(batch, model.encoder), batch["span_mask"], options.masks_per_example
    plans = {"latents": latents, "span_mask": span_mask, "separators": batch["separators"]}
    plans = {name: tensor.repeat_interleave(copies, 0) for name, tensor in plans.items()}
    draws, (slots, size) = RowDraws(options.seed, batch["visits"]), latents.shape[1:]
    uniforms = draws.uniform(copies, slots + 2).flatten(0, 1)
    if model.config.flow_head:
        plans["flow_noise"] = draws.normal(copies, slots, size + 1).flatten(0, 1).to(latents.device)
    return plans | {"masked": draw_masks(uniforms.to(span_mask.device), plans["span_mask"], options.suffix_mask_share)}


class PlannerTrainer(LatentTrainer):
    """Trains a planner to restore masked spans.

    Args:
        model: A planner to continue from, or its name or folder. Otherwise a new planner is sized for the data: on a
            renderer's encoder if this is a renderer, on this text model if it names one, or on `args.encoder`.
        train_dataset, eval_dataset: Rows with `text`, `prompt` and `completion`, or `messages`.
            The training rows may be a stream.
        peft_config: Train an adapter on the planner. Its targets have defaults.
        kwargs: As for `transformers.Trainer`.
    """

    # Small gains in latents that are never exact, such as those of free text, hardly show in the rendered text.
    solved_error, least_gain = 0.01, 0.08

    def __init__(
        self,
        model: VDLMForLatentDiffusion | Vec2TextCorrector | str | None = None,
        args: PlannerTrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        args = args or PlannerTrainingArguments()
        set_seed(args.seed)
        start = load_if_ours(model, args)
        examples = read_examples(
            head(train_dataset, args.stream_sample_rows), *span_bounds(args, getattr(start, "config", None))
        )
        planner, examples = _planner_for(examples, start, args)
        rate = (0.8 if args.use_muon else 0.3) / planner.config.hidden_size
        args = args.completed(train_dataset, len(examples), rate)
        super().__init__(planner, args, train_dataset, examples, eval_dataset, peft_config, **kwargs)
        self.indistinguishable = count_indistinguishable(distinct_spans(examples), planner.encoder)
        if familiarity := planner.planner.familiarity:
            familiarity.fit(self.sample.prompts.ids)
        if not (reader := planner.planner.prompt_reader).is_fitted:
            ids = self.sample.prompts.ids
            reader.fit(torch.cat(planner.encoder.token_states(ids[:: len(ids) // PROMPTS_FOR_STATISTICS + 1])))

    def read_rows(self, rows: Any) -> list[Example]:
        return read_plans(rows, self.base_model, self.args.seed)

    def encode(self, examples: list[Example], encoding: Encoding) -> EncodedPlans:
        return EncodedPlans(examples, self.base_model, encoding)

    def trained_parts(self) -> list[nn.Module]:
        return [self.base_model.planner]

    def development_figures(self, batch: dict[str, Any]) -> torch.Tensor:
        plans = masked_plans(batch, self.base_model, self.args)
        output = self.base_model(**batch["prompts"], **plans, stop_loss_weight=self.args.stop_loss_weight)
        # Relative to the latents' size, so that 1 is about what knowing nothing gives.
        known = (plans["latents"].square().mean(-1) * plans["masked"]).sum()
        slots = plans["masked"].numel()
        return torch.stack([output.loss * slots, (output.losses["latent"] + output.losses["stop"]) * slots, known])

    def predictions(self, model: nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """[rows, slots, size] latents as predicted from the prompt alone, and the true ones with -100 at pads."""
        latents, span_mask = plan_latents(batch, self.base_model.encoder), batch["span_mask"]
        output = model(**batch["prompts"], latents=latents, masked=torch.ones_like(span_mask))
        return output.latents, latents.masked_fill(~span_mask[..., None], IGNORED)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        plans = masked_plans(inputs, self.base_model, self.args)
        output = model(**inputs["prompts"], **plans, stop_loss_weight=self.args.stop_loss_weight)
        self.record(**{f"{name}_loss": part for name, part in output.losses.items()})
        return output.loss


def _planner_for(
    examples: list[Example], start: Any, args: PlannerTrainingArguments
) -> tuple[VDLMForLatentDiffusion, list[Example]]:
    """A planner that can hold the examples, and the examples fitted to its slots."""
    continuing = isinstance(start, VDLMForLatentDiffusion)
    if isinstance(start, ModelWithEncoder):
        encoder = start.to(args.device).encoder
        refuse_another_encoder(args, encoder)
    else:
        encoder = new_encoder(args, start).to(args.device)
    examples = fit_to_window(examples, encoder)
    slots = args.num_slots or slots_to_hold(examples, encoder, slots_for(examples), MAX_DEFAULT_SLOTS)
    if continuing:
        refuse_conflicts(args, {name: getattr(start.config, name) for name in PLANNER_SHAPE_OPTIONS})
        slots = max(slots, start.config.num_slots)
        refuse_conflicts(args, {"num_slots": slots})
    examples = list(fit_to_slots(examples, slots, args.seed, encoder))
    spans = distinct_spans(examples)
    require_visible_lengths(examples, encoder)
    make_room_for(spans, encoder, args.cache_for(encoder))

    model = start
    if not continuing:
        shape = planner_shape(args, len(spans), args.device)
        if encoder.config.fingerprint is None and not isinstance(start, Vec2TextCorrector):
            size = shape["hidden_size"] // 2 if args.latent_size is None else args.latent_size
            fit_latent_space(encoder, args.cache_for(encoder).spans(spans), damped_occurrences(examples), size)
        model = VDLMForLatentDiffusion.from_encoder(
            encoder, num_slots=slots, prompt_alignment=True, prompt_familiarity=True, **shape
        )
        if isinstance(start, Vec2TextCorrector):
            model.attach_renderer(start)
    model.config.update(given(args, "min_span_chars", "max_span_chars", "max_prompt_tokens", "prompt_dropout"))
    model.planner.prompt_reader.dropout.p = model.config.prompt_dropout
    if args.flow_head:
        model.add_flow_head()
    model.make_room(slots, (separator for example in examples for separator in example.target.separators))
    return model, examples
