"""The renderer that a run starts from: the one it was given, or a new one for the data."""

from typing import Any

from ..data.examples import Example, distinct_spans
from ..data.fitting import fit_to_window
from ..models.encoder import SpanEncoder
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vec2text import Vec2TextCorrector
from ..models.with_encoder import ModelWithEncoder
from ..options import given
from .blindness import require_visible_text
from .renderer_arguments import LATENTS_ALONE_OPTIONS, RendererTrainingArguments
from .sizing import renderer_shape
from .starting import (
    damped_occurrences,
    fit_latent_space,
    make_room_for,
    new_encoder,
    refuse_another_encoder,
    refuse_conflicts,
)

# With fewer rows than this, a renderer that reads its context sees each often enough to learn it by heart.
FEW_ROWS, DROPOUT = 5000, 0.1


def renderer_for(
    examples: list[Example], start: Any, args: RendererTrainingArguments
) -> tuple[Vec2TextCorrector, list[Example]]:
    """A renderer that can write the examples, and the examples fitted to its encoder.

    `start` is a model of ours, a T5's name or `None`.
    """
    backbone, renderer = args.renderer_backbone, None
    if isinstance(start, ModelWithEncoder):
        encoder = start.to(args.device).encoder
        refuse_another_encoder(args, encoder)
        renderer = start if isinstance(start, Vec2TextCorrector) else start.renderer
    else:
        if start and backbone not in (None, start):
            raise ValueError(f"Two backbones were named, {start} and {backbone}. Name one.")
        encoder, backbone = new_encoder(args).to(args.device), start or backbone
    examples = fit_to_encoder(examples, encoder, args)
    spans = distinct_spans(examples)
    if not isinstance(start, ModelWithEncoder):
        fit_latent_space(encoder, args.cache_for(encoder).spans(spans), damped_occurrences(examples), args.latent_size)
    in_context = _reads_context(renderer, isinstance(start, VDLMForLatentDiffusion), args)
    if isinstance(start, Vec2TextCorrector):
        make_room_for(spans, encoder, args.cache_for(encoder))
    if isinstance(start, VDLMForLatentDiffusion) and not in_context:
        require_visible_text(examples, encoder)
    if renderer is None and not backbone:
        prompts = list(dict.fromkeys(example.prompt or "" for example in examples)) if in_context else None
        shape = renderer_shape(args, len(spans), args.device, in_context)
        renderer = Vec2TextCorrector.from_scratch(
            encoder, spans, prompts=prompts, **given(args, "repeat_tokens"), **shape
        )
    else:
        renderer = renderer or Vec2TextCorrector.from_backbone(encoder, backbone or "", **given(args, "repeat_tokens"))
        refuse_another_shape(renderer, args)
        if in_context:
            renderer.add_context()
        renderer.learn_to_write(spans)
    if args.renderer_dropout is not None:
        renderer.set_dropout(args.renderer_dropout)
    elif in_context:
        renderer.set_dropout(DROPOUT if len(examples) < FEW_ROWS else 0.0)
    return renderer, examples


def fit_to_encoder(examples: list[Example], encoder: SpanEncoder, args: RendererTrainingArguments) -> list[Example]:
    """Spans are split further to fit the encoder's window. A whole row that does not fit is an error."""
    if not args.whole_rows:
        return fit_to_window(examples, encoder)
    remedy = "That is all the encoder reads at once. Cut the texts as they were cut when they were embedded."
    encoder.windows.ids_within(distinct_spans(examples), encoder.windows.capacity, remedy)
    return examples


def _reads_context(renderer: Vec2TextCorrector | None, has_planner: bool, args: RendererTrainingArguments) -> bool:
    if renderer is not None and renderer.reads_context:
        if args.renderer_context is False or args.asks_for_latents_alone:
            raise ValueError(
                "The renderer to continue from reads its context, so `renderer_context` false, "
                f"{LATENTS_ALONE_OPTIONS} do not apply. For a new renderer, run vdlm train with --planner_steps 0 "
                "--renderer_context false."
            )
        return True
    if args.renderer_context is None:
        return renderer is None and has_planner and not args.asks_for_latents_alone
    return args.renderer_context


def refuse_another_shape(renderer: Vec2TextCorrector, args: RendererTrainingArguments) -> None:
    t5 = renderer.config.hypothesizer_config
    shape = {"renderer_hidden_size": t5.d_model, "renderer_num_layers": t5.num_layers}
    shape |= {"repeat_tokens": renderer.config.hypothesizer_repeat_tokens}
    if t5.vocab_size > (args.renderer_vocab_size or t5.vocab_size):
        shape |= {"renderer_vocab_size": t5.vocab_size}
    refuse_conflicts(args, {"renderer_backbone": renderer.config.backbone, **shape})
