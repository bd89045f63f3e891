"""vec2text's functions, with its results: the last hypothesis, its token limits, and fp32 throughout."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..models.encoder.openai_api import openai_embeddings
from ..models.generation import evaluation_mode
from ..models.hardware import default_device
from ..models.inversion.checks import checked_vectors, scale_mismatch
from ..models.vec2text import Vec2TextCorrector
from ..models.vec2text.conversion import convert_vec2text
from ..models.vec2text.embedding import HypothesisEmbedder
from ..models.vec2text.search import Candidate, Search
from .models import CorrectorEncoderModel, InversionModel

PRETRAINED_PAIRS = {
    "gtr-base": ("jxm/gtr__nq__32", "jxm/gtr__nq__32__correct"),
    "text-embedding-ada-002": (
        "jxm/vec2text__openai_ada002__msmarco__msl128__hypothesizer",
        "jxm/vec2text__openai_ada002__msmarco__msl128__corrector",
    ),
}
GEN_KWARGS = {"early_stopping": False, "num_beams": 1, "do_sample": False, "no_repeat_ngram_size": 0}
# vec2text overwrites these in every call, so changing them never had an effect.
OVERWRITTEN_GEN_KWARGS = ("min_length", "max_length")
MAX_STRING_TOKENS = 128
# vec2text lets a text run to 128 tokens, and counts the decoder's start token among them.
VEC2TEXT_MAX_TOKENS = 127


def load_corrector(
    inversion_model: str | Path | InversionModel,
    corrector_model: str | Path | CorrectorEncoderModel,
    *,
    backbone: str | Path | None = None,
    embedder: str | Path | None = None,
) -> Vec2TextCorrector:
    """A pair as one fp32 model, on the GPU if there is one. The keywords are those of `convert_vec2text`.

    As in vec2text, a pair for an OpenAI embedder sends its hypotheses to that API.
    """
    corrector = convert_vec2text(inversion_model, corrector_model, backbone=backbone, embedder=embedder)
    corrector.gen_kwargs = dict(GEN_KWARGS)
    if api := corrector.encoder.config.api:
        corrector.encoder.call_api = partial(openai_embeddings, api)
    return corrector.to(default_device())


def load_pretrained_corrector(embedder: str) -> Vec2TextCorrector:
    """The pair that vec2text's authors published for "gtr-base" or "text-embedding-ada-002"."""
    if embedder not in PRETRAINED_PAIRS:
        raise ValueError(f"No pair is published for {embedder!r}. Choose from: {', '.join(PRETRAINED_PAIRS)}.")
    return load_corrector(*PRETRAINED_PAIRS[embedder])


def invert_embeddings(
    embeddings: Any, corrector: Vec2TextCorrector, num_steps: int | None = None, sequence_beam_width: int = 0
) -> list[str]:
    """Each row's text after the last step. `None` steps run the hypothesizer alone, and 0 steps run one correction."""
    if num_steps is None and sequence_beam_width:
        raise ValueError("A beam searches over corrections. Set `num_steps`, or leave `sequence_beam_width` at 0.")
    rows = _search(embeddings, corrector, num_steps, sequence_beam_width, every_step=False)
    return [last.text for (last,) in rows]


def invert_embeddings_and_return_hypotheses(
    embeddings: Any, corrector: Vec2TextCorrector, num_steps: int | None = None, sequence_beam_width: int = 0
) -> tuple[list[list[str]], list[torch.Tensor]]:
    """Every row's text, and their [rows, size] embeddings, at each step from 0. `None` and 0 steps both mean 1."""
    rows = _search(embeddings, corrector, num_steps or 0, sequence_beam_width, every_step=True)
    steps = list(zip(*rows, strict=True))
    return [[c.text for c in step] for step in steps], [torch.stack([c.embedding for c in step]) for step in steps]


def invert_strings(
    strings: Sequence[str], corrector: Vec2TextCorrector, num_steps: int | None = None, sequence_beam_width: int = 0
) -> list[str]:
    """Embed the first 128 tokens of each string, and invert that."""
    strings, encoder = [strings] if isinstance(strings, str) else list(strings), corrector.encoder
    limit = min(MAX_STRING_TOKENS, encoder.config.window)
    if cut := sum(len(encoder.windows.frame(ids)) > limit for ids in encoder.windows.ids(strings)):
        warnings.warn(f"As in vec2text, only the first {limit} tokens of {cut} long strings count.", stacklevel=2)
    embeddings: Any = HypothesisEmbedder(encoder, max_tokens=limit)(strings) if strings else []
    return invert_embeddings(embeddings, corrector, num_steps, sequence_beam_width)


def _refuse_changed_gen_kwargs(corrector: Vec2TextCorrector) -> None:
    for name, value in getattr(corrector, "gen_kwargs", {}).items():
        if name not in OVERWRITTEN_GEN_KWARGS and (name, value) not in GEN_KWARGS.items():
            raise ValueError(f"gen_kwargs[{name!r}] = {value!r} is not supported. Use `sequence_beam_width`.")


@torch.no_grad()
def _search(
    embeddings: Any, corrector: Vec2TextCorrector, num_steps: int | None, beam_width: int, every_step: bool
) -> list[list[Candidate]]:
    """For each row, the closest survivor of every step, or of the last."""
    settings = corrector.generation_config.overridden(num_steps=num_steps or 0, sequence_beam_width=beam_width or 0)
    _refuse_changed_gen_kwargs(corrector)
    config, targets = corrector.config, checked_vectors(embeddings, corrector.encoder)
    if settings.check_scale and (mismatch := scale_mismatch(targets, corrector.encoder)):
        # vec2text inverts such vectors, and studies of noise as a defence rely on that.
        warnings.warn(mismatch, stacklevel=4)
    steps = 0 if num_steps is None else max(1, settings.num_steps)
    if steps and not config.corrector_is_trained:
        raise ValueError("This model's corrector has not been trained. Train it, or pass num_steps=None.")
    limit = VEC2TEXT_MAX_TOKENS if config.max_seq_length else config.max_text_tokens
    search = Search(
        corrector,
        HypothesisEmbedder(corrector.encoder, max_tokens=config.max_seq_length),
        num_steps=steps,
        beam_width=max(1, settings.sequence_beam_width),
        first_width=1,
        batch_size=settings.batch_size,
        first_tokens=config.max_seq_length - 1 if steps and config.max_seq_length else limit,
        later_tokens=limit,
        dtype=torch.float32,
        stop_when_exact=False,
        score_last=every_step,
        # vec2text's order among texts that tie is this operation's, which is not stable.
        ranking=lambda cosines: torch.tensor(cosines).topk(len(cosines)).indices.tolist(),
    )
    results: list[list[Candidate]] = [[] for _ in range(len(targets))]
    with evaluation_mode(corrector):
        for rows, path in search.run(targets):
            for row in rows:
                results[row] = [path.leader(step) for step in (range(steps + 1) if every_step else [steps])]
    return results
