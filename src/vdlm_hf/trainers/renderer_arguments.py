"""The arguments of `RendererTrainer`, and the defaults of each kind of renderer."""

import copy
from dataclasses import dataclass
from typing import Any

from ..models.vec2text import Vec2TextCorrector
from ..models.vec2text.tokenization import SMALLEST_VOCABULARY
from ..options import given, option, refuse_unused
from .latent_arguments import LatentArguments
from .options import RendererOptions
from .sizing import REFERENCE_BATCH_SIZE, context_steps
from .stored_embeddings import StorageOptions

LATENT_ONLY_DEFAULTS = {"corrector_share": 0.2, "guess_share": 0.5}
CONTEXT_DEFAULTS = {"corrector_share": 0.0, "guess_share": 0.95, "renamed_share": 0.5}
LATENTS_ALONE_OPTIONS = "`paper_noise`, `spliced_spans`, `whole_rows`, `embedding_noise` and `quantization`"
# Whole rows in a batch.
CONTEXT_BATCH_SIZE, PRETRAINED_CONTEXT_BATCH_SIZE = 32, 16


@dataclass
class RendererTrainingArguments(StorageOptions, RendererOptions, LatentArguments):
    per_device_train_batch_size: int | None = option(  # type: ignore[assignment]
        None, "Default: 64 spans; with `renderer_context` 32 rows, or 16 for a pretrained T5."
    )
    whole_rows: bool = option(False, "Learn each row's text whole, as an inverter must, instead of its spans.")

    def __post_init__(self) -> None:
        self.require_known_storage()
        if self.whole_rows:
            refuse_unused(self, ["min_span_chars", "max_span_chars"], "rows are not split")
        self.require_at_least(0, "noise_level", "paper_noise", "spliced_spans")
        self.require_at_least(1, "repeat_tokens")
        self.require_at_least(SMALLEST_VOCABULARY, "renderer_vocab_size")
        self.require_share(
            "corrector_share", "self_correction_share", "guess_share", "renamed_share", "renderer_dropout"
        )
        if self.renderer_context and self.asks_for_latents_alone:
            raise ValueError(f"{LATENTS_ALONE_OPTIONS} are for --renderer_context false. Leave them out.")
        if self.shards_weights:
            raise ValueError(
                "The renderer decodes while it trains, so it cannot be sharded. Use plain data parallelism."
            )
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise ValueError("The renderer runs its schedule once for each network, so it must not follow a metric.")
        # Each phase leaves one of the two networks idle.
        self.ddp_find_unused_parameters = True
        self.has_default_batch_size = self.per_device_train_batch_size is None
        if self.has_default_batch_size:
            self.per_device_train_batch_size = REFERENCE_BATCH_SIZE
        super().__post_init__()

    @property
    def asks_for_latents_alone(self) -> bool:
        return self.paper_noise is not None or bool(self.spliced_spans or self.whole_rows or self.alters_embeddings)

    def completed_for(self, renderer: Vec2TextCorrector, rows: Any, examples: int, mean_characters: float) -> Any:
        """A copy with every default set. `examples` are rows if the renderer reads its context, and else spans."""
        args, is_pretrained = copy.copy(self), bool(renderer.config.backbone)
        defaults = CONTEXT_DEFAULTS if renderer.reads_context else LATENT_ONLY_DEFAULTS
        for name, value in (defaults | given(args, *defaults)).items():
            setattr(args, name, value)
        rate = 5e-4 if is_pretrained else (0.6 if args.use_muon else 0.3) / renderer.hypothesizer.t5.config.d_model
        if not renderer.reads_context:
            if args.renamed_share:
                raise ValueError("`renamed_share` needs a renderer that reads its context. Leave it out.")
            return args.completed(rows, examples, rate)
        if args.has_default_batch_size:
            args.per_device_train_batch_size = PRETRAINED_CONTEXT_BATCH_SIZE if is_pretrained else CONTEXT_BATCH_SIZE
        if is_pretrained and args.has_default_optimizer:
            # At this width and batch size, orthogonalising takes longer than the rest of a step.
            args.use_muon, rate = False, 1e-3
        steps = context_steps(examples, mean_characters, args.global_batch_size, args.device, is_pretrained)
        return args.completed(rows, examples, rate, steps=steps)
