"""`invert`: from embeddings to the closest texts that the renderer can find."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...options import option
from ..batching import pad_ids
from ..generation import GenerationSettings, SettingsGenerationMixin, evaluation_mode
from ..hardware import has_fast_bf16
from ..inversion.checks import Vectors, are_latents, checked_vectors, scale_mismatch
from ..inversion.outputs import Hypothesis, InversionOutput
from ..inversion.search import MAX_BATCH_SIZE, MAX_ENCODER_CALLS, EncoderSearch, Found, as_output
from ..inversion.targets import Targets, stored_targets
from .decoding import greedy_decode
from .embedding import EmbeddingFunction, HypothesisEmbedder
from .last_stage import improved_by_search, search_budget
from .lean_t5 import LeanT5
from .search import Search

PRECISIONS = ("auto", "float32", "bfloat16")
# A narrower T5 spends too little of its time in large products to gain from bf16.
MIN_BF16_WIDTH = 512
# A step's work grows with the square of the beam's width.
MAX_BEAM_WIDTH = 256
SEARCH_STARTS = 16


@dataclass(eq=False, repr=False, kw_only=True)
class InversionConfig(GenerationSettings):
    num_steps: int = option(10, "The most corrections. 0 runs the hypothesizer alone.")
    sequence_beam_width: int = option(1, "Hypotheses kept after each correction. 0 and 1 both mean greedy search.")
    max_encoder_calls: int | None = option(None, "The search's budget for each row. After a model, 0 turns it off.")
    batch_size: int = option(256, "Rows inverted together, which bounds memory.")
    precision: str = option("auto", "Of the T5 models' large products: float32, bfloat16, or auto for the faster.")
    check_scale: bool = option(True, "Refuse embeddings whose norms show another pooling recipe.")
    output_trace: bool = option(False, "Return each step's closest hypothesis with its cosine.")

    def validate(self, *args: Any, **kwargs: Any) -> None:
        self.require_integer("num_steps", minimum=0)
        self.require_integer("sequence_beam_width", minimum=0, maximum=MAX_BEAM_WIDTH)
        self.require_integer("batch_size", minimum=1, maximum=MAX_BATCH_SIZE)
        if self.max_encoder_calls is not None:
            self.require_integer("max_encoder_calls", minimum=0, maximum=MAX_ENCODER_CALLS)
        if self.precision not in PRECISIONS:
            raise ValueError(f"Unknown precision {self.precision!r}. Choose from: {', '.join(PRECISIONS)}.")


class Corrected(NamedTuple):
    """The closest hypothesis with its latent, each step's closest, and the closest texts of all, best first."""

    found: Found
    trace: list[Hypothesis]
    texts: list[str]


class Vec2TextGenerationMixin(SettingsGenerationMixin):
    config: Any
    device: torch.device
    encoder: Any
    hypothesizer: Any
    corrector: Any
    tokenizer: Any
    _encoder_search: EncoderSearch | None = None

    def embed(self, texts: str | Sequence[str]) -> torch.Tensor:
        """[texts, size] latents: the encoder's embeddings, after its fitted projection if it has one."""
        return self.encoder([texts] if isinstance(texts, str) else texts)

    @torch.no_grad()
    def invert(
        self,
        embeddings: Vectors,
        generation_config: InversionConfig | None = None,
        *,
        embedder: EmbeddingFunction | HypothesisEmbedder | None = None,
        ranges: Vectors | None = None,
        **overrides: Any,
    ) -> InversionOutput:
        """Texts for one embedding or many. Keywords override the `InversionConfig`.

        Args:
            embeddings: As the encoder's own library gives or quantises them, or as `embed` gives them.
            embedder: A function to use in place of the encoder, from a list of texts to floats of the same kind as
                `embeddings`. It never gets a text twice. A planner passes one `HypothesisEmbedder` to all its calls
                instead. Its latents are predictions, which no text matches, so they are neither checked nor searched.
            ranges: For int8 and uint8, as in `EncoderSearch.invert`.
        """
        if not isinstance(generation_config, InversionConfig | None):
            raise ValueError("`generation_config` must be an InversionConfig. Pass one, or its fields as keywords.")
        settings, encoder = (generation_config or self.generation_config).overridden(**overrides), self.encoder
        if isinstance(embedder, HypothesisEmbedder):
            budget, targets = 0, Targets(checked_vectors(embeddings, encoder).cpu())
            rows = self._corrected(targets.vectors.to(self.device), embedder, settings)
            found = [row.found for row in rows]
        else:
            budget = search_budget(settings.max_encoder_calls, encoder, has_embedder=embedder is not None)
            latents = are_latents(embeddings, encoder)
            targets = stored_targets(embeddings, encoder, ranges, latents)
            is_checked = settings.check_scale and not targets.is_quantized
            if is_checked and (mismatch := scale_mismatch(targets.vectors, encoder, latents)):
                raise ValueError(f"{mismatch} To invert them as they are, turn `check_scale` off.")
            rows, found = self._corrected_in_space(targets, latents, embedder, settings)
        if budget:
            if self._encoder_search is None or self._encoder_search.encoder is not encoder:
                self._encoder_search = EncoderSearch(encoder)
            searcher, starts = self._encoder_search.searcher(latents), [row.texts for row in rows]
            found = improved_by_search(searcher, targets, found, starts, budget, settings.batch_size)
        output = as_output(found, targets, self.device)
        if settings.output_trace:
            lasts = map(Hypothesis, output.texts, output.cosines.tolist())
            output["trace"] = [
                row.trace + [last] * (last.text != row.found.text) for row, last in zip(rows, lasts, strict=True)
            ]
        return output

    generate = invert

    def _corrected_in_space(
        self, targets: Targets, latents: bool, function: EmbeddingFunction | None, settings: InversionConfig
    ) -> tuple[list[Corrected], list[Found]]:
        """The networks read latents. Each row's closest hypothesis is also given with a vector like its target's."""
        encoder, vectors = self.encoder, targets.vectors.to(self.device)
        embedder = HypothesisEmbedder(encoder, function, batch_size=settings.batch_size, gives_latents=latents)
        rows = self._corrected(vectors if latents else encoder.project(vectors), embedder, settings)
        found = [row.found for row in rows]
        if found and encoder.projection is not None and not latents:
            embeddings = embedder.embeddings([row.text for row in found]).cpu()
            found = [row._replace(vector=vector) for row, vector in zip(found, embeddings, strict=True)]
        if found:
            targets.learn(range(len(found)), torch.stack([row.vector for row in found]))
        return rows, found

    def _corrected(
        self, latents: torch.Tensor, embedder: HypothesisEmbedder, settings: InversionConfig
    ) -> list[Corrected]:
        limit, width = self.config.max_text_tokens, max(1, settings.sequence_beam_width)
        search = Search(
            self,
            embedder,
            num_steps=settings.num_steps if self.config.corrector_is_trained else 0,
            beam_width=width,
            first_width=width,
            batch_size=settings.batch_size,
            first_tokens=limit,
            later_tokens=limit,
            dtype=self._product_dtype(settings.precision),
            stop_when_exact=True,
        )
        results: dict[int, Corrected] = {}
        with evaluation_mode(self):
            for rows, path in search.run(latents):
                ids = max(path.closest, key=lambda ids: path.candidates[ids].cosine)
                best, is_cut = path.candidates[ids], ids[-1] != self.config.corrector_config.eos_token_id
                others = sorted(path.candidates.values(), key=lambda other: -other.cosine)[:SEARCH_STARTS]
                corrected = Corrected(
                    Found(best.text, best.embedding.cpu(), is_cut, calls=0),
                    [Hypothesis(leader.text, leader.cosine) for leader in path.leaders()],
                    [best.text, *(other.text for other in others)],
                )
                results |= dict.fromkeys(rows, corrected)
        return [results[row] for row in range(len(latents))]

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
