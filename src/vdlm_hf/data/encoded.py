"""Encoded examples, and the batches made from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from ..models.batching import IGNORED, pad_ids, pad_states
from ..models.vec2text.tokenization import encode_texts
from .cache import Encoding
from .examples import Example, distinct_spans
from .ordering import Visits

CPU = torch.device("cpu")


class EncodedPrompts:
    """Each distinct prompt's token states, from the cache if they fit its budget."""

    def __init__(self, prompts: Sequence[str], model: Any, cache: Encoding) -> None:
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        self.places = [places[prompt] for prompt in prompts]
        self.ids = model.prompt_ids(list(places))
        self.states = cache.prompts(self.ids)
        self.lengths = [len(self.ids[place]) for place in self.places]

    def collate(self, rows: Sequence[int]) -> dict[str, Any]:
        """Arguments for the model's `forward`."""
        places = [self.places[row] for row in rows]
        if self.states is None:
            ids, mask = pad_ids([self.ids[place] for place in places], 0, CPU)
            return {"input_ids": ids, "attention_mask": mask}
        states, mask = pad_states([self.states[place] for place in places])
        return {"prompt_states": states, "attention_mask": mask}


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


class EncodedSpans(Visits):
    """Spans with their embeddings and the renderer's token ids. `occurrences` index `spans`, one for each example."""

    def __init__(self, spans: Sequence[str], occurrences: Sequence[int], tokenizer: Any, cache: Encoding) -> None:
        self.occurrences, self.ids = occurrences, encode_texts(tokenizer, spans)
        self.embeddings = cache.spans(spans)
        super().__init__([len(self.ids[index]) for index in occurrences])

    def collate(self, visits: list[int]) -> dict[str, Any]:
        indices = [self.occurrences[visit % len(self)] for visit in visits]
        labels, _ = pad_ids([self.ids[index] for index in indices], IGNORED, CPU)
        return {"visits": visits, "embeddings": self.embeddings.stack(indices), "labels": labels}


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
