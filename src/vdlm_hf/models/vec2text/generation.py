"""The correction loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.utils import ModelOutput

from ..batching import pad_ids
from ..generation import GenerationSettings, SettingsGenerationMixin, evaluation_mode
from .decoding import greedy_decode
from .tokenization import decode_texts

# Nothing is closer than this, short of rounding error.
EXACT_COSINE = 1 - 1e-6


@dataclass(eq=False, repr=False, kw_only=True)
class InversionConfig(GenerationSettings):
    """
    Args:
        num_steps: The most corrections. 0 runs the hypothesizer alone.
        batch_size: Rows inverted together, which bounds memory.
        output_trace: Return every hypothesis with its cosine.
    """

    num_steps: int = 10
    batch_size: int = 256
    output_trace: bool = False

    def validate(self, *args: Any, **kwargs: Any) -> None:
        self.require_integer("num_steps", minimum=0)
        self.require_integer("batch_size", minimum=1)


class Hypothesis(NamedTuple):
    text: str
    cosine: float


@dataclass
class InversionOutput(ModelOutput):
    """
    Args:
        texts: For each row, the hypothesis closest to its target.
        cosines: [rows], their cosines to the targets.
        embeddings: [rows, size], their own embeddings.
        trace: For each row, its hypotheses in order, if asked for.
    """

    texts: list[str]
    cosines: Any = None
    embeddings: Any = None
    trace: list[list[Hypothesis]] | None = None


class HypothesisEmbedder:
    """Embeds generated texts, each once. It forgets them when it holds `capacity`, so that memory stays flat."""

    def __init__(self, encoder: Any, capacity: int = 16384) -> None:
        self.encoder, self.capacity = encoder, capacity
        self.known: dict[str, torch.Tensor] = {}

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        if len(self.known) > self.capacity:
            self.known.clear()
        if new := [text for text in dict.fromkeys(texts) if text not in self.known]:
            # A runaway hypothesis may overflow the window. It is judged by its start, and returned whole.
            ids = [row[: self.encoder.windows.capacity] for row in self.encoder.windows.ids(new)]
            self.known.update(zip(new, self.encoder.project(self.encoder.pooled(ids)), strict=True))
        return torch.stack([self.known[text] for text in texts])


class Vec2TextGenerationMixin(SettingsGenerationMixin):
    config: Any
    device: torch.device
    encoder: Any
    hypothesizer: Any
    corrector: Any
    tokenizer: Any

    def embed(self, texts: str | Sequence[str]) -> torch.Tensor:
        """[texts, size]: what `invert` inverts."""
        return self.encoder([texts] if isinstance(texts, str) else texts)

    @torch.no_grad()
    def invert(
        self,
        embeddings: torch.Tensor | np.ndarray,
        generation_config: InversionConfig | None = None,
        *,
        embedder: HypothesisEmbedder | None = None,
        **overrides: Any,
    ) -> InversionOutput:
        """Texts for one embedding or many. Keywords override the `InversionConfig`.

        Several calls may share an `embedder`, which then embeds no text twice.
        """
        settings = (generation_config or self.generation_config).overridden(**overrides)
        targets = self._checked_targets(embeddings)
        embedder = embedder or HypothesisEmbedder(self.encoder)
        num_steps = settings.num_steps if self.config.corrector_is_trained else 0
        closest = torch.empty_like(targets)
        traces: list[list[Hypothesis]] = []
        with evaluation_mode(self):
            for start in range(0, len(targets), settings.batch_size):
                rows = slice(start, start + settings.batch_size)
                closest[rows], batch_traces = self._refine(targets[rows], num_steps, embedder)
                traces += batch_traces
        best = [max(trace, key=lambda hypothesis: hypothesis.cosine) for trace in traces]
        return InversionOutput(
            texts=[hypothesis.text for hypothesis in best],
            cosines=targets.new_tensor([hypothesis.cosine for hypothesis in best]),
            embeddings=closest,
            trace=traces if settings.output_trace else None,
        )

    generate = invert

    def hypothesize(self, targets: torch.Tensor, drafts: list[list[int]] | None = None) -> list[list[int]]:
        """The hypothesizer's token ids. Good `drafts` make that faster, and never change it."""
        padded = None if drafts is None else self.pad(drafts)
        return greedy_decode(self.hypothesizer.t5, *self.hypothesizer(targets), self.config.max_text_tokens, padded)

    def correct(self, targets: torch.Tensor, latents: torch.Tensor, hypotheses: list[list[int]]) -> list[list[int]]:
        """One correction of `hypotheses`, whose embeddings are `latents`."""
        ids = self.pad(hypotheses)
        inputs = self.corrector(targets, latents, ids)
        return greedy_decode(self.corrector.t5, *inputs, self.config.max_text_tokens, drafts=ids)

    def pad(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        return pad_ids(rows, self.config.corrector_config.pad_token_id, self.device)[0]

    def _checked_targets(self, embeddings: torch.Tensor | np.ndarray) -> torch.Tensor:
        targets = torch.atleast_2d(torch.as_tensor(embeddings)).float().to(self.device)
        config = self.encoder.config
        if targets.shape == (1, 0):
            return targets.view(0, config.output_size)
        if targets.ndim != 2 or targets.shape[1] != config.output_size:
            raise ValueError(
                f"Expected embeddings of size {config.output_size}, as `embed` makes with "
                f"{config.source or 'the stored encoder'}, but got shape {tuple(targets.shape)}."
            )
        if len(broken := (~targets.isfinite().all(1)).nonzero()):
            raise ValueError(f"Embedding {int(broken[0])} holds NaN or infinity. Compute it again, or leave it out.")
        return targets

    def _refine(
        self, targets: torch.Tensor, num_steps: int, embedder: HypothesisEmbedder
    ) -> tuple[torch.Tensor, list[list[Hypothesis]]]:
        """The embedding of each row's closest hypothesis, and all its hypotheses."""
        closest = torch.zeros_like(targets)
        traces: list[list[Hypothesis]] = [[] for _ in targets]
        seen: list[set[tuple[int, ...]]] = [set() for _ in targets]
        rows, hypotheses = list(range(len(targets))), self.hypothesize(targets)
        for step in range(num_steps + 1):
            texts = decode_texts(self.tokenizer, hypotheses)
            latents = embedder(texts)
            cosines = torch.cosine_similarity(latents, targets[rows]).tolist()
            improved, running = [], []
            for i, (row, ids) in enumerate(zip(rows, map(tuple, hypotheses), strict=True)):
                if all(cosines[i] > earlier.cosine for earlier in traces[row]):
                    improved.append(i)
                # A correction depends on the target and the hypothesis alone, so a repeat starts a cycle.
                if ids not in seen[row] and cosines[i] < EXACT_COSINE:
                    running.append(i)
                seen[row].add(ids)
                traces[row].append(Hypothesis(texts[i], cosines[i]))
            closest[[rows[i] for i in improved]] = latents[improved]
            if step == num_steps or not running:
                break
            rows = [rows[i] for i in running]
            hypotheses = self.correct(targets[rows], latents[running], [hypotheses[i] for i in running])
        return closest, traces
