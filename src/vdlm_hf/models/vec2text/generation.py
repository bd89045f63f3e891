"""`invert`: from embeddings to the closest texts that the renderer can find."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.utils import ModelOutput

from ..batching import pad_ids
from ..generation import GenerationSettings, SettingsGenerationMixin, evaluation_mode
from ..hardware import has_fast_bf16
from ..inversion.checks import checked_vectors, scale_mismatch
from .decoding import greedy_decode
from .embedding import EmbeddingFunction, HypothesisEmbedder
from .lean_t5 import LeanT5
from .search import Search

PRECISIONS = ("auto", "float32", "bfloat16")
# A narrower T5 spends too little of its time in large products to gain from bf16.
MIN_BF16_WIDTH = 512


@dataclass(eq=False, repr=False, kw_only=True)
class InversionConfig(GenerationSettings):
    """
    Args:
        num_steps: The most corrections. 0 runs the hypothesizer alone.
        sequence_beam_width: Hypotheses kept after each correction. 0 and 1 both mean greedy search.
        batch_size: Rows inverted together, which bounds memory.
        precision: Of the T5 models' large products. "auto" is bfloat16 where that is faster, else float32.
        check_scale: Refuse embeddings whose norms show that they come from another pooling recipe.
        output_trace: Return each step's closest hypothesis with its cosine.
    """

    num_steps: int = 10
    sequence_beam_width: int = 1
    batch_size: int = 256
    precision: str = "auto"
    check_scale: bool = True
    output_trace: bool = False

    def validate(self, *args: Any, **kwargs: Any) -> None:
        self.require_integer("num_steps", minimum=0)
        self.require_integer("sequence_beam_width", minimum=0)
        self.require_integer("batch_size", minimum=1)
        if self.precision not in PRECISIONS:
            raise ValueError(f"Unknown precision {self.precision!r}. Choose from: {', '.join(PRECISIONS)}.")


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
        trace: For each row, the closest hypothesis of each step that it took, if asked for.
    """

    texts: list[str]
    cosines: Any = None
    embeddings: Any = None
    trace: list[list[Hypothesis]] | None = None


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
        embeddings: torch.Tensor | np.ndarray | Sequence[Any],
        generation_config: InversionConfig | None = None,
        *,
        embedder: EmbeddingFunction | HypothesisEmbedder | None = None,
        **overrides: Any,
    ) -> InversionOutput:
        """Texts for one embedding or many. Keywords override the `InversionConfig`.

        Args:
            embedder: A function to use in place of `embed`, from a list of texts to their vectors. It never gets a
                text twice. A planner passes one `HypothesisEmbedder` to all its calls instead; its latents are
                predictions, so their scale is not checked.
        """
        settings = (generation_config or self.generation_config).overridden(**overrides)
        targets = checked_vectors(embeddings, self.encoder)
        if not isinstance(embedder, HypothesisEmbedder):
            if settings.check_scale and (mismatch := scale_mismatch(targets, self.encoder)):
                raise ValueError(f"{mismatch} To invert them as they are, turn `check_scale` off.")
            embedder = HypothesisEmbedder(self.encoder, embedder, batch_size=settings.batch_size)
        search = Search(
            self,
            embedder,
            num_steps=settings.num_steps if self.config.corrector_is_trained else 0,
            beam_width=max(1, settings.sequence_beam_width),
            first_width=max(1, settings.sequence_beam_width),
            batch_size=settings.batch_size,
            first_tokens=self.config.max_text_tokens,
            later_tokens=self.config.max_text_tokens,
            dtype=self._product_dtype(settings.precision),
            stop_when_exact=True,
        )
        texts, cosines, closest = [""] * len(targets), [0.0] * len(targets), torch.empty_like(targets)
        traces: list[list[Hypothesis]] = [[] for _ in texts]
        with evaluation_mode(self):
            for rows, path in search.run(targets):
                leaders = path.leaders()
                for row in rows:
                    texts[row], cosines[row], closest[row] = max(leaders, key=attrgetter("cosine"))
                    if settings.output_trace:
                        traces[row] = [Hypothesis(leader.text, leader.cosine) for leader in leaders]
        return InversionOutput(texts, targets.new_tensor(cosines), closest, traces if settings.output_trace else None)

    generate = invert

    def _product_dtype(self, precision: str) -> torch.dtype:
        fast = has_fast_bf16(self.device)
        if precision == "bfloat16" and not fast:
            raise ValueError(f'This {self.device.type} device has no bfloat16 products. Use the precision "auto".')
        wide = self.config.corrector_config.d_model >= MIN_BF16_WIDTH
        return torch.bfloat16 if precision == "bfloat16" or (precision == "auto" and fast and wide) else torch.float32

    @torch.no_grad()
    def hypothesize(self, targets: torch.Tensor, drafts: list[list[int]] | None = None) -> list[list[int]]:
        """The hypothesizer's token ids, for training. Good `drafts` make that faster, and never change it."""
        t5 = LeanT5(self.hypothesizer.t5, self.config.max_text_tokens)
        inputs, mask = self.hypothesizer(targets)
        return greedy_decode(t5, inputs, mask, drafts)

    @torch.no_grad()
    def correct(self, targets: torch.Tensor, latents: torch.Tensor, hypotheses: list[list[int]]) -> list[list[int]]:
        """One correction of `hypotheses`, whose embeddings are `latents`, for training."""
        t5 = LeanT5(self.corrector.t5, self.config.max_text_tokens)
        inputs, mask = self.corrector(targets, latents, self.pad(hypotheses))
        return greedy_decode(t5, inputs, mask, hypotheses)

    def pad(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        return pad_ids(rows, self.config.corrector_config.pad_token_id, self.device)[0]
