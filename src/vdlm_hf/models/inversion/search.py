"""`EncoderSearch`: from stored vectors to texts, with nothing but the encoder that made them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.utils.logging import tqdm

from ...options import option
from ..encoder import SpanEncoder
from ..generation import GenerationSettings
from ..hardware import available_device
from .atoms import Atoms
from .checks import Vectors, are_latents
from .oracle import Oracle
from .outputs import InversionOutput
from .row_search import RowSearch
from .surrogate import StringKernel
from .targets import Targets, stored_targets
from .tokens import TokenScores
from .vocabulary import Ids

MAX_ENCODER_CALLS, MAX_TEXT_TOKENS, MAX_BATCH_SIZE = 1_000_000, 128, 1_000_000
# A forward and a backward pass.
CALLS_PER_GRADIENT = 2
# A row whose rounds find nothing new to try has exhausted a tiny vocabulary or length.
MOST_IDLE_ROUNDS = 8


@dataclass(eq=False, repr=False, kw_only=True)
class SearchConfig(GenerationSettings):
    max_encoder_calls: int = option(3000, "The most texts that the search encodes for one row.")
    max_new_tokens: int = option(64, "The most tokens of the encoder in a text.")
    batch_size: int = option(64, "Rows searched together.")

    def validate(self, *args: Any, **kwargs: Any) -> None:
        self.require_integer("max_encoder_calls", minimum=1, maximum=MAX_ENCODER_CALLS)
        self.require_integer("max_new_tokens", minimum=1, maximum=MAX_TEXT_TOKENS)
        self.require_integer("batch_size", minimum=1, maximum=MAX_BATCH_SIZE)


class Found(NamedTuple):
    text: str
    vector: torch.Tensor
    truncated: bool
    calls: int


class EncoderSearch:
    """Inverts a local encoder's vectors by trying texts on it.

    Args:
        encoder: A `SpanEncoder`, or the folder or Hub id of a transformers or sentence-transformers model.
        prefix: What was put before each text when it was embedded, such as E5's "query: ". Results leave it out.
        pooling, revision, device: For a named encoder. Default: its own pooling, and the accelerator if there is one.
    """

    def __init__(
        self,
        encoder: SpanEncoder | str | Path,
        prefix: str = "",
        *,
        pooling: str | None = None,
        revision: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(encoder, SpanEncoder):
            device = available_device(device)
            encoder = SpanEncoder.from_backbone(encoder, pooling=pooling, revision=revision).to(device)
        elif pooling or revision or device:
            raise ValueError("`pooling`, `revision` and `device` are for an encoder that is named. Leave them out.")
        if encoder.config.api:
            raise ValueError(f"The search needs a local encoder, and {encoder.config.api} runs behind an API.")
        self.encoder, self.prefix = encoder, prefix
        self._searchers: dict[bool, Searcher] = {}

    def embed(self, texts: str | Sequence[str]) -> torch.Tensor:
        """[texts, size], as the encoder's own library gives them."""
        texts = [texts] if isinstance(texts, str) else texts
        return self.encoder([self.prefix + text for text in texts], project=False)

    def invert(
        self,
        embeddings: Vectors,
        generation_config: SearchConfig | None = None,
        *,
        ranges: Vectors | None = None,
        **overrides: Any,
    ) -> InversionOutput:
        """Texts for one embedding or many. Keywords override the `SearchConfig`.

        Args:
            embeddings: Floats, or int8, uint8 or packed sign bits as sentence-transformers makes them.
            ranges: For int8 and uint8, its `ranges` or `calibration_embeddings`. By default they are estimated.
        """
        if not isinstance(generation_config, SearchConfig | None):
            raise ValueError("`generation_config` must be a SearchConfig. Pass one, or its fields as keywords.")
        settings = (generation_config or SearchConfig()).overridden(**overrides)
        latents = are_latents(embeddings, self.encoder)
        targets = stored_targets(embeddings, self.encoder, ranges, latents)
        if len(blank := (targets.vectors == 0).all(1).nonzero()):
            raise ValueError(f"The embedding in row {int(blank[0])} is all zeros. Compute it again, or remove it.")
        found = self.searcher(latents).run(targets, dict.fromkeys(range(len(targets)), ()), settings)
        return as_output([found[row] for row in range(len(targets))], targets, self.encoder.device)

    def searcher(self, latents: bool) -> "Searcher":
        if latents not in self._searchers:
            self._searchers[latents] = Searcher(Oracle(self.encoder, self.prefix, latents))
        return self._searchers[latents]


def as_output(found: list[Found], targets: Targets, device: torch.device) -> InversionOutput:
    vectors = torch.stack([row.vector for row in found]) if found else targets.vectors
    exact = targets.matches(range(len(found)), vectors).tolist()
    return InversionOutput(
        [row.text for row in found],
        torch.cosine_similarity(vectors, targets.vectors).to(device),
        vectors.to(device),
        exact=exact,
        truncated=[row.truncated and not is_exact for row, is_exact in zip(found, exact, strict=True)],
        encoder_calls=[row.calls for row in found],
    )


class Searcher:
    """Runs the searches of many rows in step, so that the encoder sees large batches. All else is on the CPU."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle

    @cached_property
    def _shared(self) -> tuple[StringKernel, TokenScores]:
        return StringKernel(self.oracle.vocabulary), TokenScores(self.oracle, Atoms(self.oracle))

    # The search takes gradients, even for a caller in inference mode.
    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, targets: Targets, starts: dict[int, Sequence[str]], settings: SearchConfig) -> dict[int, Found]:
        """Search the rows that `starts` names, from the texts that it gives them."""
        limit, waiting, exact = min(settings.max_new_tokens, self.oracle.capacity), iter(starts), 0
        # One call is kept for the final text.
        budget, idle = max(1, settings.max_encoder_calls - 1), dict.fromkeys(starts, 0)
        running: dict[int, RowSearch] = {}
        found: dict[int, Found] = {}
        if starts:
            kernel, scores = self._shared
        with tqdm(total=len(starts), desc="Searching", unit="row", delay=1, miniters=0, smoothing=0) as progress:
            while (new := list(islice(waiting, settings.batch_size - len(running)))) or running:
                proposals = self._proposals(running, scores, budget) if running else {}
                for row in new:
                    running[row] = RowSearch(kernel, scores, limit)
                    proposals[row] = list(dict.fromkeys(ids[:limit] for ids in self.oracle.encode(starts[row])))
                self._encode(running, {row: texts[: budget - running[row].calls] for row, texts in proposals.items()})
                if best := {row: search.best(targets, row) for row, search in running.items() if search.texts}:
                    targets.learn(list(best), torch.stack([running[row].vectors[i] for row, (i, _) in best.items()]))
                for row, search in list(running.items()):
                    idle[row] = 0 if proposals[row] else idle[row] + 1
                    index, is_exact = best.get(row, (0, False))
                    if is_exact or search.calls >= budget or idle[row] > MOST_IDLE_ROUNDS:
                        exact += is_exact
                        progress.set_postfix(exact=exact, refresh=False)
                        progress.update()
                        found[row] = self._found(running.pop(row), index, next(iter(starts[row]), ""))
                    else:
                        search.aim(targets.vectors[row])
                progress.update(0)
        return found

    def _proposals(self, running: dict[int, RowSearch], scores: TokenScores, budget: int) -> dict[int, list[Ids]]:
        likeness = scores.likeness(torch.stack([search.residuals() for search in running.values()]))
        steered = {row: s for row, s in running.items() if s.parent and s.calls + CALLS_PER_GRADIENT < budget}
        gradients = {}
        if steered:
            parents, ascents = zip(*((search.parent, search.ascent()) for search in steered.values()), strict=True)
            found = self.oracle.gradients(parents, torch.stack(ascents), scores.atoms.whiten)
            gradients = dict(zip(steered, found, strict=True))
        for search in steered.values():
            search.calls += CALLS_PER_GRADIENT
        pairs = zip(running.items(), likeness, strict=True)
        return {row: search.propose(own, gradients.get(row)) for (row, search), own in pairs}

    def _encode(self, running: dict[int, RowSearch], proposals: dict[int, list[Ids]]) -> None:
        vectors = self.oracle([text for texts in proposals.values() for text in texts])
        for (row, texts), own in zip(proposals.items(), vectors.split([*map(len, proposals.values())]), strict=True):
            if texts:
                running[row].record(texts, own)

    def _found(self, search: RowSearch, best: int, model: str) -> Found:
        """The best text as a string. It is encoded again if the tokenizer would read that string otherwise."""
        ids, vector, calls = search.texts[best], search.vectors[best].clone(), search.calls
        if (text := self.oracle.decode(ids, model)) is None:
            text = self.oracle.plain(ids).strip()
            vector, calls = self.oracle([self.oracle.encode([text])[0][: self.oracle.capacity]])[0], calls + 1
        return Found(text, vector, len(ids) >= search.limit, calls)
