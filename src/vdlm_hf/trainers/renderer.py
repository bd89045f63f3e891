"""Stage III: the hypothesizer, then the corrector, on noisy latents."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import CONFIG_NAME, set_seed

from ..data.cache import Encoding, LiveEncoding
from ..data.encoded import EncodedSpans
from ..data.examples import Example, distinct_spans, fit_to_slots, read_examples
from ..data.splicing import spliced
from ..data.splitting import SplitText
from ..data.streaming import head, is_stream
from ..models.batching import IGNORED
from ..models.draws import RowDraws
from ..models.generation import evaluation_mode
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vec2text import Vec2TextConfig, Vec2TextCorrector
from ..models.vec2text.embedding import HypothesisEmbedder
from ..models.vec2text.tokenization import SMALLEST_VOCABULARY, decode_texts, tokenizer_that_writes
from ..models.with_encoder import ModelWithEncoder
from ..options import given
from .guesses import planner_guesses
from .latent import LatentTrainer
from .latent_arguments import LatentArguments
from .noise import blurred
from .options import RendererOptions
from .sizing import renderer_shape
from .starting import (
    damped_occurrences,
    fit_latent_space,
    load_if_ours,
    new_encoder,
    refuse_another_encoder,
    refuse_conflicts,
    span_bounds,
)

SPANS_FOR_STATISTICS = 4096
# Muon's steps have one size, but T5's tables and norms start at unit scale, and its queries far below other matrices.
SCRATCH_RATE_FACTORS = {r"(shared|relative_attention_bias|layer_norm)\.weight": 8.0, r"\.q\.weight": 0.2}


@dataclass
class RendererTrainingArguments(RendererOptions, LatentArguments):
    def __post_init__(self) -> None:
        self.require_at_least(0, "noise_level", "paper_noise", "spliced_spans")
        self.require_at_least(1, "repeat_tokens")
        self.require_at_least(SMALLEST_VOCABULARY, "renderer_vocab_size")
        self.require_share("corrector_share", "self_correction_share", "guess_share")
        if self.shards_weights:
            raise ValueError(
                "The renderer decodes while it trains, so it cannot be sharded. Use plain data parallelism."
            )
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise ValueError("The renderer runs its schedule once for each network, so it must not follow a metric.")
        # Each phase leaves one of the two networks idle.
        self.ddp_find_unused_parameters = True
        super().__post_init__()


class RendererTrainer(LatentTrainer):
    """Trains a renderer on the spans of a data set's texts or completions.

    The corrector's hypotheses are made for each batch by the current networks, from the same noisy targets.

    Args:
        model: A renderer to continue from; or a planner, whose renderer is trained, and made if need be; or the name
            or folder of either. Otherwise a new renderer is made for `args.encoder`: from this T5 if it names one,
            from `args.renderer_backbone`, or from scratch.
        train_dataset, eval_dataset: Rows with `text`, `prompt` and `completion`, or `messages`.
            The training rows may be a stream.
        peft_config: Train an adapter on both T5 models. Its targets have defaults.
        kwargs: As for `transformers.Trainer`.
    """

    def __init__(
        self,
        model: Vec2TextCorrector | VDLMForLatentDiffusion | str | None = None,
        args: RendererTrainingArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        args = args or RendererTrainingArguments()
        set_seed(args.seed)
        start = load_if_ours(model, args)
        examples = _read(head(train_dataset, args.stream_sample_rows), start, args)
        if args.spliced_spans and is_stream(train_dataset):
            raise ValueError("Splices are made from the whole data set. Leave `spliced_spans` out, or do not stream.")
        self.given_examples = examples
        examples = examples + _lone_spans(spliced(distinct_spans(examples), args.spliced_spans, args.seed))
        renderer = _renderer_for(examples, start, args)
        self.planner = start if isinstance(start, VDLMForLatentDiffusion) else None
        if self.planner:
            self.planner.attach_renderer(renderer)
        rate = (
            5e-4
            if renderer.config.backbone
            else (0.6 if args.use_muon else 0.3) / renderer.hypothesizer.t5.config.d_model
        )
        args = args.completed(train_dataset, len(damped_occurrences(examples)), rate)
        super().__init__(renderer, args, train_dataset, examples, eval_dataset, peft_config, **kwargs)

        spans = self.sample
        sample = spans.occurrences[:: len(spans) // SPANS_FOR_STATISTICS + 1]
        latents = renderer.encoder.project(spans.embeddings.stack(sample))
        self.latent_mean, self.latent_scale = latents.mean(0), float(latents.var(0, correction=0).mean().sqrt())
        self.mean_tokens = sum(spans.lengths) / len(spans)
        # A planner's prediction for each occurrence of a span. Splices come last, and have none.
        self.guesses = latents[:0].cpu()
        self.wants_guesses = args.guess_share and args.paper_noise is None and not is_stream(train_dataset)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Not sooner: the planner may have trained since this trainer was built.
        if self.planner and self.wants_guesses:
            cache = self.args.cache_for(self.base_model.encoder)
            with self.accelerator.autocast():
                self.guesses = planner_guesses(self.planner, self.given_examples, cache, self._prepare_input)
        return super().train(*args, **kwargs)

    def read_rows(self, rows: Any) -> list[Example]:
        return _read(rows, self.planner, self.args)

    def read_streamed_rows(self, rows: Any) -> list[Example]:
        """One example for each span, so that batches have a fixed size."""
        spans, model = distinct_spans(self.read_rows(rows)), self.base_model
        if tokenizer_that_writes(model.tokenizer, spans) is not model.tokenizer:
            raise ValueError("The tokenizer cannot write a span, and cannot grow now. Raise `stream_sample_rows`.")
        model.learn_to_write(spans)
        return _lone_spans(spans)

    def encode(self, examples: list[Example], encoding: Encoding) -> EncodedSpans:
        spans, tokenizer = distinct_spans(examples), self.base_model.tokenizer
        return EncodedSpans(spans, damped_occurrences(examples), tokenizer, encoding)

    def encode_streamed_batch(self, examples: list[Example]) -> dict[str, Any]:
        model, spans, rows = self.base_model, [e.target.spans[0] for e in examples], list(range(len(examples)))
        return EncodedSpans(spans, rows, model.tokenizer, LiveEncoding(model.encoder)).collate(rows)

    def trained_parts(self) -> list[nn.Module]:
        return [self.base_model.hypothesizer, self.base_model.corrector]

    def rate_factors(self) -> dict[str, float]:
        return {} if self.base_model.config.backbone else SCRATCH_RATE_FACTORS

    def whole_model(self) -> Any:
        """The planner with its renderer, if there is one. Checkpoints hold the renderer alone."""
        if self.planner is None:
            return super().whole_model()
        whole = copy.copy(self.planner)
        whole._modules = whole._modules | {"renderer": super().whole_model() or self.model}
        return whole

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(checkpoint, model)
        self._restore_phase(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._restore_phase(self.state.best_model_checkpoint)

    def _restore_phase(self, checkpoint: str) -> None:
        if Path(checkpoint, CONFIG_NAME).is_file():
            self.base_model.config.corrector_is_trained = Vec2TextConfig.from_pretrained(
                checkpoint
            ).corrector_is_trained

    def hypothesizer_steps(self, steps: int) -> int:
        return steps - round(steps * self.args.corrector_share)

    def schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
        """The usual schedule, once for each network."""
        switch = self.hypothesizer_steps(steps)
        first = super().schedule(optimizer, max(switch, 1)).lr_lambdas[0]
        second = super().schedule(optimizer, max(steps - switch, 1)).lr_lambdas[0]
        return LambdaLR(optimizer, lambda step: first(step) if step < switch else second(step - switch))

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        renderer, labels = self.base_model, inputs["labels"]
        correcting = renderer.config.corrector_is_trained
        if model.training:
            steps_into_correction = self.state.global_step - self.hypothesizer_steps(self.state.max_steps)
            if steps_into_correction == 0 and not correcting:
                renderer.start_corrector_from_hypothesizer()
            if steps_into_correction == 0:
                # From here on the loss is the corrector's, and earlier scores do not compare.
                self.state.best_metric = None
            correcting = steps_into_correction >= 0
            renderer.config.corrector_is_trained |= correcting

        draws = RowDraws(self.args.seed, inputs["visits"])
        targets = self._noisy_targets(inputs, correcting, draws)
        truths = [[token for token in row if token != IGNORED] for row in labels.tolist()]
        hypotheses = self._hypotheses(targets, truths, inputs["embeddings"], draws) if correcting else {}
        loss = model(targets, labels, **hypotheses).loss
        self.record(**{"corrector_loss" if correcting else "hypothesizer_loss": loss})
        if not model.training:
            texts = renderer.invert(renderer.encoder.project(inputs["embeddings"]), check_scale=False).texts
            matches = [a == b for a, b in zip(texts, decode_texts(renderer.tokenizer, truths), strict=True)]
            self.record(exact_match=torch.tensor(matches).float().mean())
        # A fixed divisor gives every token the same weight, however a batch is split.
        return loss * sum(map(len, truths)) / (len(truths) * self.mean_tokens)

    def _noisy_targets(self, inputs: dict[str, Any], correcting: bool, draws: RowDraws) -> torch.Tensor:
        project, alpha, embeddings = self.base_model.encoder.project, self.args.paper_noise, inputs["embeddings"]
        if alpha is not None:
            return project(embeddings + correcting * alpha * draws.normal(embeddings.shape[1]).to(embeddings.device))
        starts = clean = project(embeddings)
        if self.model.training and len(self.guesses):
            occurrences = torch.tensor(inputs["visits"]) % len(self.sample)
            chosen = (draws.uniform() < self.args.guess_share) & (occurrences < len(self.guesses))
            starts = clean.index_put((chosen.to(clean.device),), self.guesses[occurrences[chosen]].to(clean))
        # A planner that knows its training rows by heart guesses them far better than it will new ones.
        errors = (starts - clean).square().mean(1, keepdim=True)
        return blurred(starts, self.latent_mean, self.latent_scale, self.args.noise_level, draws, errors)

    @torch.no_grad()
    def _hypotheses(
        self, targets: torch.Tensor, truths: list[list[int]], embeddings: torch.Tensor, draws: RowDraws
    ) -> dict[str, torch.Tensor]:
        """What the corrector would be shown at inference, right guesses included."""
        renderer = self.base_model
        embedder = HypothesisEmbedder(renderer.encoder)
        # A right hypothesis need not be encoded again.
        embedder.remember(decode_texts(renderer.tokenizer, truths), renderer.encoder.project(embeddings))
        with evaluation_mode(renderer), self.accelerator.autocast():
            hypotheses = renderer.hypothesize(targets, drafts=truths)
            latents = embedder(decode_texts(renderer.tokenizer, hypotheses))
            if again := (draws.uniform() < self.args.self_correction_share).nonzero()[:, 0].tolist():
                corrected = renderer.correct(targets[again], latents[again], [hypotheses[row] for row in again])
                latents[again] = embedder(decode_texts(renderer.tokenizer, corrected))
                for row, ids in zip(again, corrected, strict=True):
                    hypotheses[row] = ids
        return {"hypothesis_embeddings": latents, "hypothesis_ids": renderer.pad(hypotheses)}


def _lone_spans(spans: list[str]) -> list[Example]:
    return [Example(None, SplitText((span,), ("", ""))) for span in spans]


def _read(rows: Any, start: Any, args: RendererTrainingArguments) -> list[Example]:
    """Split as the planner splits, if there is one."""
    examples = read_examples(rows, *span_bounds(args, getattr(start, "config", None)))
    if isinstance(start, VDLMForLatentDiffusion):
        return list(fit_to_slots(examples, start.config.num_slots, args.seed))
    return examples


def _renderer_for(examples: list[Example], start: Any, args: RendererTrainingArguments) -> Vec2TextCorrector:
    """A renderer that can write the examples' spans."""
    spans, backbone, renderer = distinct_spans(examples), args.renderer_backbone, None
    if isinstance(start, ModelWithEncoder):
        encoder = start.to(args.device).encoder
        refuse_another_encoder(args, encoder)
        renderer = start if isinstance(start, Vec2TextCorrector) else start.renderer
    else:
        if start and backbone not in (None, start):
            raise ValueError(f"Two backbones were named, {start} and {backbone}. Name one.")
        encoder, backbone = new_encoder(args).to(args.device), start or backbone
        fit_latent_space(encoder, args.cache_for(encoder).spans(spans), damped_occurrences(examples), args.latent_size)
    if renderer is None and backbone:
        renderer = Vec2TextCorrector.from_backbone(encoder, backbone, **given(args, "repeat_tokens"))
    elif renderer is None:
        shape = renderer_shape(args, len(spans), args.device)
        return Vec2TextCorrector.from_scratch(encoder, spans, **given(args, "repeat_tokens"), **shape)
    t5 = renderer.config.hypothesizer_config
    shape = {"renderer_hidden_size": t5.d_model, "renderer_num_layers": t5.num_layers}
    shape |= {"repeat_tokens": renderer.config.hypothesizer_repeat_tokens}
    if t5.vocab_size > (args.renderer_vocab_size or t5.vocab_size):
        shape |= {"renderer_vocab_size": t5.vocab_size}
    refuse_conflicts(args, {"renderer_backbone": renderer.config.backbone, **shape})
    renderer.learn_to_write(spans)
    return renderer
