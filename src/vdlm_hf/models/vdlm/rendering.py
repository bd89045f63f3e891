"""Between planner and renderer: the spans of one batch, as they are committed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch

from ..batching import pad_ids
from ..draws import RowDraws
from ..inversion.outputs import Hypothesis, InversionOutput
from ..vec2text import Vec2TextCorrector
from ..vec2text.context_decoding import Draft, sample_tokens, write_spans
from ..vec2text.embedding import HypothesisEmbedder
from ..vec2text.tokenization import decode_texts, encode_texts
from .sampling import Plan
from .settings import VDLMGenerationConfig

# A row and a slot.
Place = tuple[int, int]
# Stands for minus the log of a probability of 0, where an infinity would rank level with slots that are not waiting.
HOPELESS = 1e4


class Rendering(NamedTuple):
    text: str
    hypotheses: list[Hypothesis]


class SlotRenderer(Protocol):
    """`renderings` holds every text that was committed at each place, in order."""

    renderings: dict[Place, list[Rendering]]

    def commit(self, latents: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Settle the texts of the `slots`, whose [count, size] `latents` are given, and return the texts' own."""


class LatentRenderer:
    """Renders each span from its latent alone, as the paper does."""

    def __init__(self, invert: Callable[[torch.Tensor], InversionOutput]) -> None:
        self.invert = invert
        self.renderings: dict[Place, list[Rendering]] = {}

    def commit(self, latents: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        output = self.invert(latents)
        for (row, slot), text, trace in zip(slots.nonzero().tolist(), output.texts, output.trace or (), strict=True):
            self.renderings.setdefault((row, slot), []).append(Rendering(text, trace))
        return output.embeddings


class ContextRenderer:
    """Drafts spans from their latents, the prompt and the committed spans, and commits some of the drafts."""

    def __init__(
        self,
        renderer: Vec2TextCorrector,
        prompts: Sequence[str],
        fixed: Mapping[Place, str],
        plan: Plan,
        settings: VDLMGenerationConfig,
        draws: RowDraws,
        embedder: HypothesisEmbedder,
    ) -> None:
        self.tokenizer, self.settings, self.draws, self.embedder = renderer.tokenizer, settings, draws, embedder
        self.context, self.t5 = renderer.context(), renderer.context_t5(for_inference=True)
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        ids, mask = pad_ids(encode_texts(self.tokenizer, list(places)), 0, renderer.device)
        self.prompt_places = ids.new_tensor([places[prompt] for prompt in prompts])
        self.prompts = self.context.read_prompts(self.t5, ids, mask)
        self.renderings: dict[Place, list[Rendering]] = {}
        self.drafts: dict[Place, Draft] = {}
        self.ids = dict(zip(fixed, encode_texts(self.tokenizer, list(fixed.values())), strict=True))
        # The latent that each span was written from, and its step. Fixed spans are read from left to right.
        self.latents, self.steps = plan.latents.clone(), plan.span_mask.cumsum(1)

    def draft(self, plan: Plan, latents: torch.Tensor, wanted: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        """Write the `wanted` slots from [count, size] `latents`. Returns minus each slot's log-probability."""
        self.latents = self.latents.index_put((wanted,), latents)
        surprises, active = torch.zeros_like(plan.errors), wanted.any(1).nonzero()[:, 0]
        if not (rows := active.tolist()):
            return surprises
        committed = [
            {slot: self.ids[row, slot] for slot, is_span in enumerate(spans) if is_span}
            for row, spans in zip(rows, plan.span_mask[active].tolist(), strict=True)
        ]
        sample = None
        if self.settings.sampling_temperature:
            uniforms = self.draws.uniform(wanted.shape[1], self.t5.max_tokens, among=rows)
            sample = partial(self._sample, uniforms.to(active.device))
        drafts = write_spans(
            self.t5,
            self.context,
            self.prompts.selected(self.prompt_places[active]),
            self.context.embed_slots(self.latents[active], lengths[active]),
            committed,
            self.steps[active],
            wanted[active],
            max(1, self.settings.sequence_beam_width) if sample is None else 1,
            sample,
        )
        self.drafts = {(rows[index], slot): draft for (index, slot), draft in drafts.items()}
        surprises[wanted] = surprises.new_tensor([min(-draft.log_probability, HOPELESS) for draft in drafts.values()])
        return surprises

    def _sample(
        self, uniforms: torch.Tensor, logits: torch.Tensor, rows: torch.Tensor, slots: torch.Tensor, position: int
    ) -> torch.Tensor:
        settings, own = self.settings, uniforms[rows, slots, position]
        return sample_tokens(logits, own, settings.sampling_temperature, settings.top_p, settings.top_k)

    def commit(self, latents: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        if not (places := [(row, slot) for row, slot in slots.nonzero().tolist()]):
            return latents
        self.ids |= {place: self.drafts[place].ids for place in places}
        self.steps = torch.where(slots, self.steps.amax(1, keepdim=True) + 1, self.steps)
        texts = decode_texts(self.tokenizer, [self.ids[place] for place in places])
        embeddings = self.embedder(texts) if self.settings.anchor or self.settings.output_trace else latents
        cosines = torch.cosine_similarity(embeddings, latents).tolist()
        for place, text, cosine in zip(places, texts, cosines, strict=True):
            self.renderings.setdefault(place, []).append(Rendering(text, [Hypothesis(text, cosine)]))
        return embeddings if self.settings.anchor else latents
