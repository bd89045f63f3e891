"""Encoded examples, and the batches made from them."""

import random
from collections import UserList
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from datasets import Dataset

from ..models.batching import IGNORED, length_mask, pad_ids, pad_states
from ..models.encoder import SpanEncoder
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vec2text import Vec2TextCorrector
from ..models.vec2text.context import SpanTokens
from ..models.vec2text.tokenization import encode_texts
from .cache import CachedRows, Encoding
from .examples import Example, distinct_spans
from .ordering import Visits
from .renaming import Renamer

CPU = torch.device("cpu")


class SpanEncoding(Protocol):
    def spans(self, spans: Sequence[str]) -> CachedRows: ...


class TokenRows(UserList[list[int]]):
    """Not a `list`, which a trainer would search for tensors, id by id."""


class EncodedPrompts:
    """Each distinct prompt's token states, from the cache if they fit its budget."""

    def __init__(self, prompts: Sequence[str], model: Any, cache: Encoding) -> None:
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        self.places = [places[prompt] for prompt in prompts]
        self.ids = model.prompt_ids(list(places))
        self.states = cache.prompts(self.ids)
        self.lengths = [len(self.ids[place]) for place in self.places]
        if model.config.prompt_alignment:
            # All at once, so that a resumed run computes them in the same batches.
            model.encoder.token_latents([sorted({token for ids in self.ids for token in ids})])

    def collate(self, rows: Sequence[int]) -> dict[str, Any]:
        """Arguments for the model's `forward`."""
        places = [self.places[row] for row in rows]
        ids = {"encoder_ids": TokenRows(self.ids[place] for place in places)}
        if self.states is None:
            return ids
        states, mask = pad_states([self.states[place] for place in places])
        return ids | {"prompt_states": states, "attention_mask": mask}


class EncodedPlans(Visits):
    """Prompts with the span embeddings and separators of their targets."""

    def __init__(self, examples: Sequence[Example], model: Any, cache: Encoding) -> None:
        spans = {span: index for index, span in enumerate(distinct_spans(examples))}
        separators = {separator: index for index, separator in enumerate(model.config.separators)}
        self.span_ids = np.full((len(examples), model.config.num_slots), IGNORED)
        self.separator_ids = np.full((*self.span_ids.shape, 2), IGNORED)
        for row, example in enumerate(examples):
            count = len(example.target.spans)
            # Only an evaluation row can have a separator that the model lacks.
            *before, ending = (separators.get(separator, IGNORED) for separator in example.target.separators)
            self.span_ids[row, :count] = [spans[span] for span in example.target.spans]
            self.separator_ids[row, :count, 0], self.separator_ids[row, count - 1, 1] = before, ending
        self.prompts = EncodedPrompts([example.prompt or "" for example in examples], model, cache)
        self.embeddings = cache.spans(list(spans))
        super().__init__(self.prompts.lengths)

    def collate(self, visits: list[int]) -> dict[str, Any]:
        rows = [visit % len(self) for visit in visits]
        span_ids = self.span_ids[rows]
        return {
            "visits": visits,
            "embeddings": self.embeddings.stack(span_ids[span_ids != IGNORED].tolist()),
            "span_mask": torch.from_numpy(span_ids != IGNORED),
            "separators": torch.from_numpy(self.separator_ids[rows]),
            "prompts": self.prompts.collate(rows),
        }


def plan_latents(batch: dict[str, Any], encoder: SpanEncoder) -> torch.Tensor:
    """A collated batch's [rows, slots, size] latents, zero at pads."""
    span_mask, projected = batch["span_mask"], encoder.project(batch["embeddings"])
    return projected.new_zeros(*span_mask.shape, projected.shape[1]).masked_scatter(span_mask[..., None], projected)


class EncodedSpans(Visits):
    """Spans with their embeddings and the renderer's token ids. `occurrences` index `spans`, one for each example."""

    def __init__(self, spans: Sequence[str], occurrences: Sequence[int], tokenizer: Any, cache: SpanEncoding) -> None:
        self.occurrences, self.ids = occurrences, encode_texts(tokenizer, spans)
        self.embeddings = cache.spans(spans)
        super().__init__([len(self.ids[index]) for index in occurrences])

    def collate(self, visits: list[int]) -> dict[str, Any]:
        indices = [self.occurrences[visit % len(self)] for visit in visits]
        labels, _ = pad_ids([self.ids[index] for index in indices], IGNORED, CPU)
        return {"visits": visits, "embeddings": self.embeddings.stack(indices), "labels": labels}


class EncodedPlansInContext(Visits):
    """Whole rows in the renderer's tokens, with their spans' embeddings and what a planner needs of their prompts.

    Each row also gives one of its spans alone, as `EncodedSpans` does. Training rows vary in two ways. Renaming
    changes tokens and not embeddings, so that spellings are taken from the prompt. Substitution puts another row's
    span in one slot, with its embedding, so that a clear latent wins against the context.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        renderer: Vec2TextCorrector,
        planner: VDLMForLatentDiffusion | None,
        cache: Encoding,
    ) -> None:
        self.examples, self.tokenizer = examples, renderer.tokenizer
        self.start_id = renderer.config.hypothesizer_config.decoder_start_token_id
        spans = {span: index for index, span in enumerate(distinct_spans(examples))}
        self.span_indices = [[spans[span] for span in example.target.spans] for example in examples]
        self.occurrences = [index for indices in self.span_indices for index in indices]
        self.spans = EncodedSpans(list(spans), range(len(spans)), self.tokenizer, cache)
        self.embeddings, prompts = self.spans.embeddings, [example.prompt or "" for example in examples]
        self.prompts = EncodedPrompts(prompts, planner, cache) if planner else None
        self.prompt_ids = encode_texts(self.tokenizer, prompts)
        self.num_slots = planner.config.num_slots if planner else max(map(len, self.span_indices))
        self.span_tokens = [sum(self.spans.lengths[index] for index in indices) for indices in self.span_indices]
        self.renamer: Renamer | None = None
        self.substituted_share = 0.0
        super().__init__([len(ids) + count for ids, count in zip(self.prompt_ids, self.span_tokens, strict=True)])

    def _visit(self, visit: int) -> tuple[list[int], list[list[int]]]:
        """Which spans the row has at this visit, and the ids of its prompt and of each span."""
        example = self.examples[row := visit % len(self)]
        indices, rng = list(self.span_indices[row]), random.Random(f"{visit} {example.prompt}")
        if rng.random() < self.substituted_share:
            slot, other = rng.randrange(len(indices)), rng.choice(self.span_indices)
            indices[slot] = other[-1 if slot == len(indices) - 1 else min(slot, len(other) - 1)]
        elif self.renamer and (texts := self.renamer(example, rng)):
            return indices, encode_texts(self.tokenizer, texts)
        return indices, [self.prompt_ids[row], *(self.spans.ids[index] for index in indices)]

    def collate(self, visits: list[int]) -> dict[str, Any]:
        rows, (indices, ids) = [visit % len(self) for visit in visits], zip(*map(self._visit, visits), strict=True)
        lone = [own[visit // len(self) % len(own)] for visit, own in zip(visits, indices, strict=True)]
        return self.spans.collate(lone) | {
            "visits": visits,
            "plans": {
                "embeddings": self.embeddings.stack([index for own in indices for index in own]),
                "span_mask": length_mask(torch.tensor(list(map(len, indices))), self.num_slots),
                "substituted": torch.tensor(
                    [own != self.span_indices[r] for r, own in zip(rows, indices, strict=True)]
                ),
                "prompts": self.prompts.collate(rows) if self.prompts else {},
                "prompt_tokens": pad_ids([prompt for prompt, *_ in ids], 0, CPU),
                "spans": SpanTokens.from_ids([dict(enumerate(spans)) for _, *spans in ids], self.start_id)._asdict(),
            },
        }


class AnsweredPrompts(Visits):
    """Encoded prompts, with the other columns that reward functions receive."""

    def __init__(self, dataset: Dataset, prompts: list[str], encoded: EncodedPrompts) -> None:
        self.prompts, self.encoded = prompts, encoded
        self.columns = {name: values for name, values in dataset.to_dict().items() if name != "prompt"}
        raw = dataset["prompt"][:] if "prompt" in dataset.column_names else prompts
        self.conversational = isinstance(raw[0], list)
        self.columns["prompts"] = raw
        self.keep(list(range(len(prompts))))

    def keep(self, rows: list[int]) -> None:
        """Visit these rows only."""
        self.rows, self.lengths = rows, [self.encoded.lengths[row] for row in rows]

    def columns_of(self, rows: Sequence[int]) -> dict[str, list[Any]]:
        return {name: [values[row] for row in rows] for name, values in self.columns.items()}

    def collate(self, visits: list[int]) -> dict[str, Any]:
        rows = [self.rows[visit % len(self)] for visit in visits]
        return {"visits": visits, "rows": rows, "prompts": self.encoded.collate(rows)}
