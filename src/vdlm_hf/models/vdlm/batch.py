"""Plan and render one batch of prompts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..draws import RowDraws
from ..vec2text.embedding import HypothesisEmbedder
from .denoiser import PromptMemory, SlotPrediction
from .outputs import VDLMGenerationOutput, joined, trace_of, within_tokens
from .rendering import ContextRenderer, LatentRenderer, Place, SlotRenderer
from .sampling import Plan, Step, fill, length_log_probability, remask_least_certain
from .settings import VDLMGenerationConfig
from .streaming import SpanStream

if TYPE_CHECKING:
    from .modeling import VDLMForLatentDiffusion

FixedSpans = Mapping[int, str] | Sequence[str | None]


class Request(NamedTuple):
    """A prompt with the encoder's ids for it, and what the caller has settled: spans, or [spans, size] latents."""

    prompt: str
    ids: list[int]
    fixed: FixedSpans | None
    latents: torch.Tensor | None


class BatchGeneration:
    def __init__(
        self,
        model: "VDLMForLatentDiffusion",
        requests: Sequence[Request],
        settings: VDLMGenerationConfig,
        draws: RowDraws,
        embedder: HypothesisEmbedder,
        prompts: PromptMemory | None = None,
    ) -> None:
        """`prompts` are what the planner has read already, each for an equal number of consecutive requests."""
        self.model, self.requests, self.settings, self.draws = model, requests, settings, draws
        self.start, self.fixed = self._starting_plan()
        self.given_latents = None
        if given := [request.latents for request in requests if request.latents is not None]:
            self.given_latents = torch.zeros_like(self.start.latents)
            self.given_latents[self.start.required] = torch.cat(given).to(self.given_latents)
        self.prompts = prompts or model.planner.read_prompts(
            *model.prompt_states(encoder_ids=[request.ids for request in requests])
        )
        self.renderer: SlotRenderer | None = None
        self.drafter: ContextRenderer | None = None
        if settings.render and model.renders_in_context:
            texts = [request.prompt for request in requests]
            self.renderer = self.drafter = ContextRenderer(
                model.renderer, texts, self.fixed, self.start, settings, draws, embedder
            )
        elif settings.render:
            options = settings.rendering | {"output_trace": True, "embedder": embedder}
            self.renderer = LatentRenderer(partial(model.renderer.invert, **options))
        self.samples_latents = model.planner.flow is not None and self.given_latents is None
        self.flow_noise: torch.Tensor | None = None

    def _starting_plan(self) -> tuple[Plan, dict[Place, str]]:
        """A masked plan that holds the caller's spans, and those spans."""
        model, slots = self.model, self.model.config.num_slots
        plan = Plan.blank(len(self.requests), slots, model.encoder.config.output_size, model.device)
        texts: dict[Place, str] = {}
        for row, request in enumerate(self.requests):
            spans = request.fixed if request.latents is None else [None] * len(request.latents)
            if isinstance(spans, str):
                raise ValueError("A prompt's `fixed_spans` must be a dict or a list of spans, not a string.")
            by_slot = spans if isinstance(spans, Mapping) else dict(enumerate(spans or ()))
            if not all(isinstance(text, str | None) for text in by_slot.values()):
                raise ValueError("Each fixed span must be a string. For one string prompt, pass one dict or list.")
            if outside := [slot for slot in by_slot if slot not in range(slots)]:
                raise ValueError(f"`fixed_spans` uses slot {outside[0]!r}, but the slots are 0 to {slots - 1}.")
            if spans and not isinstance(spans, Mapping):
                plan.masked[row, len(spans) :] = False
                plan.required[row, : len(spans)] = True
            texts |= {(row, slot): text for slot, text in by_slot.items() if text is not None}
        if texts:
            places = tuple(torch.tensor(list(texts), device=model.device).T)
            plan.latents[places] = model.encoder(list(texts.values()))
            plan.masked[places], plan.span_mask[places], plan.required[places] = False, True, True
        return plan, texts

    def _predict(self, latents: torch.Tensor, masked: torch.Tensor) -> SlotPrediction:
        prediction = self.model.planner(self.prompts, latents, masked)
        return prediction if self.given_latents is None else prediction._replace(latents=self.given_latents)

    def _latents(self, prediction: SlotPrediction, slots: torch.Tensor) -> torch.Tensor:
        means, flow = prediction.latents[slots], self.model.planner.flow
        if flow is None or self.flow_noise is None:
            return means
        return flow.sample(prediction.states[slots], means, self.flow_noise[slots])

    def _draft(
        self, plan: Plan, prediction: SlotPrediction, slots: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        assert self.drafter is not None
        trust = self.drafter.context.trust if self.given_latents is None else 1.0
        return self.drafter.draft(plan, trust * self._latents(prediction, slots), slots, lengths)

    def _commit(self, prediction: SlotPrediction, revealed: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        latents = self._latents(prediction, revealed)
        renders_now = self.drafter or self.settings.anchor
        return self.renderer.commit(latents, revealed) if self.renderer and renders_now else latents

    def spans(self, lengths: torch.Tensor) -> list[list[str]]:
        assert self.renderer is not None
        texts = self.fixed | {place: attempts[-1].text for place, attempts in self.renderer.renderings.items()}
        return [[texts[row, slot] for slot in range(length)] for row, length in enumerate(lengths.tolist())]

    def _shortened(self, steps: list[list[str]]) -> list[list[str]]:
        limit = self.settings.max_new_tokens
        return [within_tokens(spans, limit, self.model.renderer.tokenizer) for spans in steps] if limit else steps

    def denoise(self, stream: SpanStream | None = None) -> list[list[Step]]:
        """The steps of the first pass and of each revision."""
        settings, plan, passes = self.settings, self.start, []
        draft = self._draft if self.drafter else None
        schedule = partial(fill, order=settings.order, num_steps=settings.num_steps, threshold=settings.threshold)
        for revision in range(settings.num_revisions + 1):
            if revision:
                plan = remask_least_certain(plan, ~self.start.span_mask, settings.revision_fraction)
            if settings.sampling_temperature and self.samples_latents:
                noise = self.draws.normal(*plan.latents.shape[1:]).to(self.model.device)
                self.flow_noise = settings.sampling_temperature * noise
            steps = []
            for step in schedule(self._predict, plan, draws=self.draws, commit=self._commit, draft=draft):
                steps.append(step)
                # With another renderer, or a revision to come, nothing is final before the end.
                if stream and draft and revision == settings.num_revisions:
                    spans = self._shortened(self.spans(step.before.span_mask.cumprod(1).sum(1)))
                    stream.update(joined(spans, step.after.separators, self.model.config.separators, whole=False)[0])
            passes.append(steps)
            plan = steps[-1].after
        return passes

    def run(self, stream: SpanStream | None = None) -> VDLMGenerationOutput:
        passes = self.denoise(stream)
        plan = passes[-1][-1].after
        log_scores = sum(map(length_log_probability, passes[0]), -(plan.errors * plan.span_mask).sum(1))
        output = VDLMGenerationOutput(
            latents=plan.latents,
            span_mask=plan.span_mask,
            confidences=(-plan.errors).exp() * plan.span_mask,
            scores=log_scores.cpu().double().exp(),
        )
        if familiarity := self.model.planner.familiarity:
            output.scores *= familiarity([request.ids for request in self.requests])
        if self.renderer:
            if not (self.drafter or self.settings.anchor):
                written = plan.span_mask & ~self.start.span_mask
                self.renderer.commit(plan.latents[written], written)
            if not self.drafter:
                # Such a renderer gives no probability, so its text is trusted as far as it matches the latent.
                for (row, _), attempts in self.renderer.renderings.items():
                    output.scores[row] *= min(1.0, max(0.0, *(cosine for _, cosine in attempts[-1].hypotheses)))
            whole = self.spans(plan.span_mask.sum(1))
            output.steps = self._shortened(whole)
            output.texts = joined(output.steps, plan.separators, self.model.config.separators)
            # A text that was cut short is not the one that earned the score.
            output.scores *= torch.tensor([kept == spans for kept, spans in zip(output.steps, whole, strict=True)])
            if stream:
                stream.end(output.texts[0])
        if self.settings.output_trace:
            output.trace = trace_of(passes, self.renderer.renderings if self.renderer else {})
        return output
