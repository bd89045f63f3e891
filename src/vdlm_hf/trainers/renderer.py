"""Stage III: the hypothesizer, in its context or on noisy latents alone, and then the corrector."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from transformers import CONFIG_NAME, set_seed

from ..data.cache import Encoding, LiveEncoding
from ..data.encoded import EncodedPlansInContext, EncodedSpans
from ..data.examples import Example, distinct_spans, read_examples
from ..data.fitting import fit_to_slots
from ..data.renaming import Renamer
from ..data.splicing import spliced
from ..data.splitting import SplitText
from ..data.streaming import head, is_stream
from ..data.whole_rows import StoredExample, has_embeddings, read_whole_rows
from ..models.batching import IGNORED, padded_size
from ..models.draws import RowDraws
from ..models.generation import evaluation_mode
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vec2text import Vec2TextConfig, Vec2TextCorrector
from ..models.vec2text.embedding import HypothesisEmbedder
from ..models.vec2text.tokenization import decode_texts, tokenizer_that_writes
from .context import LEFT_TO_RIGHT_SHARE, PlanInputs, span_figures
from .guesses import planner_guesses
from .latent import LatentTrainer
from .muon import parameter_groups
from .noise import LatentBlur
from .renderer_arguments import RendererTrainingArguments
from .renderer_init import fit_to_encoder, renderer_for
from .starting import damped_occurrences, load_if_ours, span_bounds
from .stored_embeddings import StorageSimulator, StoredEncoding, for_stored_embeddings

ROWS_FOR_TRUST = 1024
# Every few steps each row also gives a span to write from its latent alone, so that `invert` keeps working.
STEPS_PER_INVERSION = 6
SUBSTITUTED_SHARE = 0.1
# Muon's steps have one size, but T5's tables and norms start at unit scale, and its queries far below other matrices.
SCRATCH_RATE_FACTORS = {r"(shared|relative_attention_bias|layer_norm|slot_bias)\.weight": 8.0, r"\.q\.weight": 0.2}
# A pretrained T5's token table is some twenty times as large as its other weights. What is added to its tokens is
# scaled to match, and at the full rate would drown them.
PRETRAINED_RATE_FACTORS = {r"(shared|slot_bias)\.weight": 20.0, r"context\..*(out_proj|from_start|from_end)": 0.05}


class RendererTrainer(LatentTrainer):
    """Trains a renderer on the spans of a data set's texts or completions.

    A planner's new renderer reads its context, unless `args.renderer_context` is false. The corrector's hypotheses
    are made for each batch by the current networks, from the same noisy targets.

    Args:
        model: A renderer to continue from; or a planner, whose renderer is trained, and made if need be; or the name
            or folder of either. Otherwise a new renderer is made for `args.encoder`: from this T5 if it names one,
            from `args.renderer_backbone`, or from scratch.
        train_dataset, eval_dataset: Rows with `text`, `prompt` and `completion`, or `messages`.
            The training rows may be a stream. Rows with an `embedding` are learnt whole, from that vector.
        peft_config: Train an adapter on both T5 models. Its targets have defaults.
        kwargs: As for `transformers.Trainer`.
    """

    has_stored_embeddings = False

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
        args = for_stored_embeddings(args, train_dataset, has_planner=isinstance(start, VDLMForLatentDiffusion))
        examples = _read(head(train_dataset, args.stream_sample_rows), start, args)
        if args.spliced_spans and is_stream(train_dataset):
            raise ValueError("Splices are made from the whole data set. Leave `spliced_spans` out, or do not stream.")
        self.given_examples = examples
        examples = examples + _lone_spans(spliced(distinct_spans(examples), args.spliced_spans, args.seed))
        renderer, examples = renderer_for(examples, start, args)
        self.planner = start if isinstance(start, VDLMForLatentDiffusion) else None
        if self.planner:
            self.planner.attach_renderer(renderer)
        count = len(examples if renderer.reads_context else damped_occurrences(examples))
        characters = sum(len(example.prompt or "") + len(str(example.target)) for example in examples)
        args = args.completed_for(renderer, train_dataset, count, characters / len(examples))
        self.guessing_planner = self.planner if args.guess_share else None
        super().__init__(renderer, args, train_dataset, examples, eval_dataset, peft_config, **kwargs)

        data = self.sample
        self.storage = StorageSimulator(renderer.encoder, data.embeddings, self.args)
        self.blur = LatentBlur(data, renderer.encoder, self.args.noise_level)
        self.mean_tokens = sum(data.lengths) / len(data)
        if renderer.reads_context:
            self.mean_plan_tokens = sum(data.span_tokens) / len(data)
            self.mean_tokens = sum(data.span_tokens) / len(data.occurrences)
            data.renamer, data.substituted_share = Renamer(examples, self.args.renamed_share), SUBSTITUTED_SHARE
            self.plan_inputs = PlanInputs(
                renderer, self.guessing_planner, self.args.guess_share if self.planner else 0, self.blur
            )
        # A planner's prediction for each occurrence of a span. Splices come last, and have none.
        self.guesses = torch.zeros(0, renderer.encoder.config.output_size)
        self.wants_guesses = args.guess_share and args.paper_noise is None and not is_stream(train_dataset)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # Not sooner: the planner may have trained since this trainer was built.
        with self.accelerator.autocast():
            if self.base_model.reads_context:
                held_out = self.held_out or self.eval_dataset
                held_out = max(held_out.values(), key=len, default=None) if isinstance(held_out, dict) else held_out
                # A covariance takes two rows.
                if self.plan_inputs.guess_share and held_out is not None and len(held_out) > 1:
                    known, new = (self.batches_of(data, ROWS_FOR_TRUST) for data in (self.sample, held_out))
                    self.plan_inputs.calibrate_trust(map(self._prepare_input, known), map(self._prepare_input, new))
            elif self.planner and self.wants_guesses:
                cache = self.args.cache_for(self.base_model.encoder)
                self.guesses = planner_guesses(self.planner, self.given_examples, cache, self._prepare_input)
        return super().train(*args, **kwargs)

    def read_rows(self, rows: Any) -> list[Example]:
        examples = _read(rows, self.planner, self.args)
        return examples if self.planner else fit_to_encoder(examples, self.base_model.encoder, self.args)

    def read_streamed_rows(self, rows: Any) -> list[Example]:
        """For a renderer of latents alone, one example for each span, so that batches have a fixed size."""
        examples, model = self.read_rows(rows), self.base_model
        spans = distinct_spans(examples)
        if tokenizer_that_writes(model.tokenizer, spans) is not model.tokenizer:
            raise ValueError("The tokenizer cannot write a span, and cannot grow now. Raise `stream_sample_rows`.")
        model.learn_to_write(spans)
        return examples if model.reads_context else _lone_spans(spans)

    def encode(self, examples: list[Example], encoding: Encoding) -> EncodedSpans | EncodedPlansInContext:
        if self.base_model.reads_context:
            return EncodedPlansInContext(examples, self.base_model, self.guessing_planner, encoding)
        spans, tokenizer = distinct_spans(examples), self.base_model.tokenizer
        if any(isinstance(example, StoredExample) for example in examples):
            self.has_stored_embeddings = True
            stored = StoredEncoding(examples, self.base_model.encoder, encoding)
            return EncodedSpans([e.target.spans[0] for e in examples], range(len(examples)), tokenizer, stored)
        return EncodedSpans(spans, damped_occurrences(examples), tokenizer, encoding)

    def encode_streamed_batch(self, examples: list[Example]) -> dict[str, Any]:
        model, spans, rows = self.base_model, [e.target.spans[0] for e in examples], list(range(len(examples)))
        if model.reads_context:
            data = EncodedPlansInContext(examples, model, self.guessing_planner, LiveEncoding(model.encoder))
            data.renamer, data.substituted_share = self.sample.renamer, SUBSTITUTED_SHARE
            # As if each row were in another epoch, so that not all give their first span alone.
            return data.collate([row * (1 + len(rows)) for row in rows])
        return EncodedSpans(spans, rows, model.tokenizer, LiveEncoding(model.encoder)).collate(rows)

    def trained_parts(self) -> list[nn.Module]:
        return [self.base_model.hypothesizer, self.base_model.corrector]

    def _stop_at_plateau(self, data: Any) -> None:
        # Held-out rows mostly share the training rows' names, and would not show whether new ones are copied.
        renamed = copy.copy(data)
        renamed.renamer = self.sample.renamer
        super()._stop_at_plateau(renamed)

    def can_stop_early(self) -> bool:
        # The corrector's phase begins at a fixed step.
        return self.base_model.reads_context and not self.args.corrector_share

    def rate_factors(self) -> dict[str, float]:
        return {} if self.base_model.config.backbone else SCRATCH_RATE_FACTORS

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args = self.args
        if (
            self.optimizer is None
            and args.has_default_optimizer
            and not (args.use_muon or self.optimizer_cls_and_kwargs)
        ):
            groups = parameter_groups(model or self.model, args.weight_decay, PRETRAINED_RATE_FACTORS)
            groups = [group | {"lr": args.learning_rate * group["rate_factor"]} for group in groups]
            # The first group's rate is the one that is logged.
            groups.sort(key=lambda group: group["rate_factor"] != 1)
            betas = (args.adam_beta1, args.adam_beta2)
            self.optimizer = torch.optim.AdamW(groups, betas=betas, eps=args.adam_epsilon, fused=True)
        return super().create_optimizer(model)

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

        if renderer.reads_context and not (correcting and model.training):
            return self._context_loss(model, inputs)
        draws = RowDraws(self.args.seed, inputs["visits"])
        targets = self._noisy_targets(inputs, correcting, draws)
        truths = [[token for token in row if token != IGNORED] for row in labels.tolist()]
        hypotheses = self._hypotheses(targets, truths, inputs["embeddings"], draws) if correcting else {}
        loss = model(targets, labels, **hypotheses).loss
        self.record(**{"corrector_loss" if correcting else "hypothesizer_loss": loss})
        if not model.training:
            latents = renderer.encoder.project(self.storage(inputs["embeddings"], draws))
            texts = renderer.invert(latents, embedder=HypothesisEmbedder(renderer.encoder)).texts
            matches = [a == b for a, b in zip(texts, decode_texts(renderer.tokenizer, truths), strict=True)]
            self.record(exact_match=torch.tensor(matches))
        # A fixed divisor gives every token the same weight, however a batch is split.
        return loss * sum(map(len, truths)) / (len(truths) * self.mean_tokens)

    def development_figures(self, batch: dict[str, Any]) -> torch.Tensor:
        """The loss is over all orders. The error is from left to right, where it can reach 0."""
        figures = []
        for share in (LEFT_TO_RIGHT_SHARE, 1.0):
            plans = self.plan_inputs(batch["plans"], RowDraws(self.args.seed, batch["visits"]), share)
            figures.append(span_figures(self.base_model(plans=plans).plan_logits, plans.spans))
        (loss, _), (_, wrong) = figures
        return torch.stack([loss, wrong.nansum(), wrong.isfinite().sum()])

    def predictions(self, model: nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Teacher-forced [examples, tokens, vocabulary] logits, and labels with -100 at padding.

        In context an example is a row, its spans end to end. Otherwise it is a span, and the hypothesizer writes it.
        """
        if not self.base_model.reads_context:
            return model(self.base_model.encoder.project(batch["embeddings"]), batch["labels"]).logits, batch["labels"]
        with self.accelerator.autocast():
            plans = self.plan_inputs(batch["plans"], RowDraws(self.args.seed, batch["visits"]), 1.0)
        labels, logits = plans.spans.labels, model(plans=plans).plan_logits
        return logits.new_zeros(*labels.shape, logits.shape[1]).index_put((labels != IGNORED,), logits), labels

    def _context_loss(self, model: nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
        draws, lone = RowDraws(self.args.seed, inputs["visits"]), {}
        with self.accelerator.autocast():
            plans = self.plan_inputs(inputs["plans"], draws, LEFT_TO_RIGHT_SHARE if model.training else 1.0)
        if model.training and self.state.global_step % STEPS_PER_INVERSION == 0:
            labels = inputs["labels"]
            labels = F.pad(labels, (0, padded_size(labels.shape[1], 16) - labels.shape[1]), value=IGNORED)
            lone = {"embeddings": self._noisy_targets(inputs, False, draws), "labels": labels}
        output = model(plans=plans, **lone)
        total, wrong = span_figures(output.plan_logits, plans.spans)
        self.record(context_loss=total / len(output.plan_logits), exact_match=1 - wrong)
        if lone:
            self.record(hypothesizer_loss=output.loss)
            total = total + output.loss * (lone["labels"] != IGNORED).sum()
        # A fixed divisor gives every token the same weight, however a batch is split.
        return total / (len(inputs["visits"]) * self.mean_plan_tokens)

    def _noisy_targets(self, inputs: dict[str, Any], correcting: bool, draws: RowDraws) -> torch.Tensor:
        project, alpha = self.base_model.encoder.project, self.args.paper_noise
        embeddings = self.storage(inputs["embeddings"], draws)
        if alpha is not None:
            return project(embeddings + correcting * alpha * draws.normal(embeddings.shape[1]).to(embeddings.device))
        starts = clean = project(embeddings)
        if self.model.training and len(self.guesses):
            occurrences = torch.tensor(inputs["visits"]) % len(self.sample)
            chosen = (draws.uniform() < self.args.guess_share) & (occurrences < len(self.guesses))
            starts = clean.index_put((chosen.to(clean.device),), self.guesses[occurrences[chosen]].to(clean))
        # A planner that knows its training rows by heart guesses them far better than it will new ones.
        errors = (starts - clean).square().mean(1, keepdim=True)
        return self.blur(starts, draws, errors)

    @torch.no_grad()
    def _hypotheses(
        self, targets: torch.Tensor, truths: list[list[int]], embeddings: torch.Tensor, draws: RowDraws
    ) -> dict[str, torch.Tensor]:
        """What the corrector would be shown at inference, right guesses included."""
        renderer = self.base_model
        embedder = HypothesisEmbedder(renderer.encoder)
        # A right hypothesis need not be encoded again, unless its row's vector may have lost something in storage.
        if not self.has_stored_embeddings:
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
    if args.whole_rows:
        return read_whole_rows(rows)
    if has_embeddings(rows):
        raise ValueError("An `embedding` stands for a whole row, and these rows are split. Set `whole_rows`.")
    examples = read_examples(rows, *span_bounds(args, getattr(start, "config", None)))
    if isinstance(start, VDLMForLatentDiffusion):
        return list(fit_to_slots(examples, start.config.num_slots, args.seed, start.encoder))
    return examples
