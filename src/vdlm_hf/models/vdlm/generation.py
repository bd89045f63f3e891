"""`generate`: from prompts to plans to text."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.utils import ModelOutput

from ..batching import batches_by_length, pad_states
from ..draws import RowDraws
from ..generation import SettingsGenerationMixin, evaluation_mode
from ..vec2text.embedding import HypothesisEmbedder
from ..vec2text.generation import Hypothesis
from .denoiser import SlotPrediction
from .joining import join_spans
from .sampling import Plan, Step, fill, remask_least_certain
from .settings import VDLMGenerationConfig

FixedSpans = Mapping[int, str] | Sequence[str | None]
# Long prompts make batches smaller, so that memory stays flat. A CPU gains nothing from large ones.
CPU_TOKENS_PER_ROW, ACCELERATOR_TOKENS_PER_ROW = 64, 256


class Commitment(NamedTuple):
    """One slot being filled. `hypotheses` are the renderer's attempts, if this latent was rendered."""

    revision: int
    step: int
    slot: int
    confidence: float
    text: str | None
    hypotheses: list[Hypothesis]


@dataclass
class VDLMGenerationOutput(ModelOutput):
    """With `num_return_sequences`, each sample counts as a prompt.

    Args:
        texts: One text per prompt. `None`, like `steps`, if `render` is off.
        steps: One list of span strings per prompt.
        latents: [prompts, slots, size], zero past each plan's end.
        span_mask: [prompts, slots], true where a slot holds a span.
        confidences: [prompts, slots], exp(-expected error) of each span. 1 for a fixed span, 0 for a pad.
        trace: One list of commitments per prompt, if asked for.
    """

    texts: list[str] | None = None
    steps: list[list[str]] | None = None
    latents: Any = None
    span_mask: Any = None
    confidences: Any = None
    trace: list[list[Commitment]] | None = None


class SlotRenderer:
    """Renders slots of one batch, and keeps every attempt at each in order."""

    def __init__(self, renderer: Any, settings: VDLMGenerationConfig, embedder: HypothesisEmbedder) -> None:
        self.invert = partial(renderer.invert, **settings.rendering, output_trace=True, embedder=embedder)
        self.renderings: dict[tuple[int, int], list[tuple[str, list[Hypothesis]]]] = {}

    def __call__(self, latents: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """The latents of the texts that are rendered from the `slots`' [count, size] `latents`."""
        output = self.invert(latents)
        for (row, slot), text, hypotheses in zip(slots.nonzero().tolist(), output.texts, output.trace, strict=True):
            self.renderings.setdefault((row, slot), []).append((text, hypotheses))
        return output.embeddings


class VDLMGenerationMixin(SettingsGenerationMixin):
    config: Any
    device: torch.device
    encoder: Any
    planner: Any
    renderer: Any

    @torch.no_grad()
    def generate(
        self,
        prompts: str | Sequence[str] | torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        input_ids: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        fixed_spans: Sequence[FixedSpans | None] | FixedSpans | None = None,
        generation_config: VDLMGenerationConfig | None = None,
        **overrides: Any,
    ) -> VDLMGenerationOutput:
        """Plan and render one text per prompt. Other keywords override the `VDLMGenerationConfig`.

        Args:
            prompts: A string, a list of strings, or ids from the encoder's tokenizer (also as `input_ids`).
            token_type_ids: Not used. Accepted so that a tokenizer's output can be passed whole.
            fixed_spans: For each prompt, spans that its plan must keep: a dict from slot to text, or a list with
                `None` at each slot to fill, which also fixes the length. For a single string, one dict or list.
        """
        if not isinstance(generation_config, VDLMGenerationConfig | None):
            raise ValueError("`generation_config` must be a VDLMGenerationConfig. Or pass its settings as keywords.")
        settings = (generation_config or self.generation_config).overridden(**overrides)
        if isinstance(prompts, Mapping):
            prompts, attention_mask = prompts.get("input_ids"), prompts.get("attention_mask")
        if (prompts is None) == (input_ids is None):
            raise ValueError("Pass either prompts or input_ids. For no prompt, pass an empty string.")
        if settings.render and self.renderer is None:
            raise ValueError("This planner has no renderer. Train or attach one, or pass render=False for latents.")
        if settings.num_return_sequences > 1 and not settings.is_random:
            raise ValueError("At `temperature` 0 a prompt has one text. Raise it, or set `num_return_sequences` to 1.")
        if settings.temperature and self.planner.flow is None:
            raise ValueError("A `temperature` above 0 needs a flow head. Train or fine-tune with --flow_head true.")
        rows = self.prompt_ids(input_ids if prompts is None else prompts, attention_mask)
        fixed: Any = [fixed_spans] if isinstance(prompts, str) else fixed_spans or [None] * len(rows)
        if isinstance(fixed, Mapping) or len(fixed) != len(rows):
            raise ValueError(f"`fixed_spans` must be a list with one entry for each of the {len(rows)} prompts.")
        rows, fixed = ([x for x in column for _ in range(settings.num_return_sequences)] for column in (rows, fixed))
        keys, seed = _sample_keys(rows), settings.seed
        if seed is None:
            seed = int(torch.randint(2**62, ())) if settings.is_random else 0

        shape = (len(rows), self.config.num_slots)
        tensors: dict[str, Any] = {
            "latents": torch.zeros(*shape, self.encoder.config.output_size, device=self.device),
            "span_mask": torch.zeros(shape, dtype=torch.bool, device=self.device),
            "confidences": torch.zeros(shape, device=self.device),
        }
        names = ["texts", "steps"] * settings.render + ["trace"] * settings.output_trace
        lists: dict[str, list[Any]] = {name: [None] * len(rows) for name in names}
        embedder = HypothesisEmbedder(self.encoder)
        max_rows = settings.batch_size
        max_tokens = max_rows * (CPU_TOKENS_PER_ROW if self.device.type == "cpu" else ACCELERATOR_TOKENS_PER_ROW)
        with evaluation_mode(self):
            for batch in batches_by_length([len(row) for row in rows], max_tokens, max_rows):
                draws = RowDraws(seed, [keys[i] for i in batch])
                output = self._generate_batch(
                    [rows[i] for i in batch], [fixed[i] for i in batch], settings, draws, embedder
                )
                for name, tensor in tensors.items():
                    tensor[batch] = output[name]
                for name, values in lists.items():
                    for index, value in zip(batch, output[name], strict=True):
                        values[index] = value
        return VDLMGenerationOutput(**lists, **tensors)

    def prompt_ids(self, prompts: Any, attention_mask: torch.Tensor | None = None) -> list[list[int]]:
        """The prompts' own tokens, without padding or special tokens. An error if one is over the limit."""
        windows, limit = self.encoder.windows, self.config.max_prompt_tokens
        remedy = "Shorten the prompt, or raise `max_prompt_tokens`."
        if not isinstance(prompts, torch.Tensor):
            prompts = [prompts] if isinstance(prompts, str) else list(prompts)
            if wrong := [prompt for prompt in prompts if not isinstance(prompt, str)]:
                raise ValueError(f"Prompts must be strings or one tensor of ids, not {type(wrong[0]).__name__}.")
            return windows.ids_within(prompts, limit, remedy)
        ids = torch.atleast_2d(prompts)
        mask = torch.ones_like(ids) if attention_mask is None else torch.atleast_2d(attention_mask)
        if attention_mask is None and windows.tokenizer.pad_token_id not in (None, *windows.closing):
            mask = ids != windows.tokenizer.pad_token_id
        if ids.is_floating_point() or mask.shape != ids.shape or ((ids < 0) | (ids >= len(windows.tokenizer))).any():
            raise ValueError("`input_ids` must come from this model's tokenizer, with a mask of the same shape.")
        rows = [windows.unframe(row[keep].tolist()) for row, keep in zip(ids.cpu(), mask.bool().cpu(), strict=True)]
        if any(len(row) > limit for row in rows):
            raise ValueError(f"A prompt is longer than the limit of {limit} tokens. {remedy}")
        return rows

    def _starting_plan(self, fixed: list[FixedSpans | None]) -> tuple[Plan, dict[tuple[int, int], str]]:
        """A masked plan that holds the caller's spans, and those spans by row and slot."""
        slots = self.config.num_slots
        plan = Plan.blank(len(fixed), slots, self.encoder.config.output_size, self.device)
        texts: dict[tuple[int, int], str] = {}
        for row, spans in enumerate(fixed):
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
            places = tuple(torch.tensor(list(texts), device=self.device).T)
            plan.latents[places] = self.encoder(list(texts.values()))
            plan.masked[places], plan.span_mask[places], plan.required[places] = False, True, True
        return plan, texts

    def _generate_batch(
        self,
        rows: list[list[int]],
        fixed: list[FixedSpans | None],
        settings: VDLMGenerationConfig,
        draws: RowDraws,
        embedder: HypothesisEmbedder,
    ) -> VDLMGenerationOutput:
        plan, texts = self._starting_plan(fixed)
        revisable = ~plan.span_mask
        distinct = list(dict.fromkeys(map(tuple, rows)))
        states = dict(zip(distinct, self.encoder.token_states(distinct), strict=True))
        predict = partial(self.planner, self.planner.read_prompts(*pad_states([states[tuple(row)] for row in rows])))
        render = SlotRenderer(self.renderer, settings, embedder) if settings.render else None

        def commit(noise: Any, prediction: SlotPrediction, revealed: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            latents = prediction.latents[revealed]
            if settings.temperature:
                latents = self.planner.flow.sample(prediction.states[revealed], latents, noise[revealed])
            return render(latents, revealed) if render and settings.anchor else latents

        passes: list[list[Step]] = []
        for revision in range(settings.num_revisions + 1):
            plan = remask_least_certain(plan, revisable, settings.revision_fraction) if revision else plan
            noise = None
            if settings.temperature:
                noise = settings.temperature * draws.normal(*plan.latents.shape[1:]).to(self.device)
            schedule: dict[str, Any] = {"order": settings.order, "num_steps": settings.num_steps}
            passes.append(fill(predict, plan, **schedule, draws=draws, commit=partial(commit, noise)))
            plan = passes[-1][-1].after

        output = VDLMGenerationOutput(
            latents=plan.latents, span_mask=plan.span_mask, confidences=(-plan.errors).exp() * plan.span_mask
        )
        if render:
            if not settings.anchor:
                render(plan.latents[plan.span_mask & revisable], plan.span_mask & revisable)
            texts |= {place: attempts[-1][0] for place, attempts in render.renderings.items()}
            lengths = plan.span_mask.sum(1).tolist()
            output.steps = [[texts[row, slot] for slot in range(length)] for row, length in enumerate(lengths)]
            output.texts = joined(output.steps, plan, self.config.separators)
        if settings.output_trace:
            output.trace = _trace(passes, render.renderings if render else {})
        return output


def _sample_keys(rows: list[list[int]]) -> list[int]:
    """What a row's random draws depend on: its prompt, and how often that prompt came before."""
    keys, seen = [], Counter[bytes]()
    for row in rows:
        digest = hashlib.sha256(str(row).encode()).digest()[:8]
        keys.append((int.from_bytes(digest) + seen[digest]) % 2**64)
        seen[digest] += 1
    return keys


def joined(steps: list[list[str]], plan: Plan, separators: list[str]) -> list[str]:
    """Each plan's spans, with the whitespace that the planner chose for them."""
    texts = []
    for spans, choices in zip(steps, plan.separators.tolist(), strict=True):
        ids = [*(before for before, _ in choices[: len(spans)]), choices[len(spans) - 1][1]]
        texts.append(join_spans(spans, [separators[i] for i in ids]))
    return texts


def _trace(
    passes: list[list[Step]], renderings: dict[tuple[int, int], list[tuple[str, list[Hypothesis]]]]
) -> list[list[Commitment]]:
    trace: list[list[Commitment]] = [[] for _ in passes[0][0].revealed]
    # Walking backwards pairs each slot's last commitment with its last rendering, the only one without anchoring.
    for revision, steps in reversed(list(enumerate(passes))):
        for number, step in reversed(list(enumerate(steps))):
            confidences = (-step.after.errors).exp().tolist()
            for row, slot in reversed(step.revealed.nonzero().tolist()):
                text, hypotheses = renderings[row, slot].pop() if renderings.get((row, slot)) else (None, [])
                trace[row].insert(0, Commitment(revision, number, slot, confidences[row][slot], text, hypotheses))
    return trace
