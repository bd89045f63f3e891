"""What stored vectors give away, and what noise or quantisation would change."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..claiming import digest
from ..data.vectors import column_vectors, read_vectors
from ..data.whole_rows import embedding_column, texts_of
from ..models.encoder import SpanEncoder
from ..models.hardware import available_device
from ..models.inversion import EncoderSearch, SearchConfig
from ..models.inversion.checks import Vectors, as_rows, embedder_name
from ..models.inversion.outputs import InversionOutput
from ..models.inversion.quantization import as_stored
from ..models.inversion.targets import SignTargets, Targets, stored_targets, targets_of_texts
from ..models.loading import load_model, renderer_of, without_wrapper
from ..options import refuse_unused
from ..report import write_inversion_report
from .answering import Record
from .grading import standard_error
from .inversion_options import InversionOptions
from .journal import Journal, weights_digest
from .options import EvaluationOptions
from .overlap import TrainingRecord
from .own_data import read_texts, text_rows
from .problems import Problem
from .recovery import LOW_SCORE_NOTE, neighbour_count, recovery, surviving_neighbours

REPORT = "report.html"
# Beyond the rows that are scored, the first so many serve as neighbours and as int8's calibration.
MOST_ROWS = 5000


@dataclass
class Attack:
    """A way to invert. `identity` is all that decides its results."""

    encoder: SpanEncoder
    embed: Callable[[Sequence[str]], torch.Tensor]
    invert: Callable[..., InversionOutput]
    identity: dict[str, Any]


def wants_stored_vectors(
    task: str, data: str | Path | None, options: EvaluationOptions, own: InversionOptions, has_predictions: bool
) -> bool:
    """Whether this module scores the task. Without its options or an `embedding` column, `evaluate` itself does."""
    if task != "inversion" or has_predictions:
        reason = "it is for the task `inversion`, with a model or an encoder"
        refuse_unused(own, [field.name for field in fields(own)], reason)
        return False
    if own != InversionOptions() or data is None:
        return own != InversionOptions()
    return bool(embedding_column(text_rows(data, options.split or "test", options).column_names))


def evaluate_stored_vectors(
    model: Any, data: str | Path, options: EvaluationOptions, own: InversionOptions, overrides: dict[str, Any]
) -> tuple[dict[str, Any], list[Record]]:
    """The results, and a prediction for each scored row under each setting."""
    if (model is None) == (own.encoder is None):
        raise ValueError("Give either a model, or --encoder to invert by search alone.")
    unused = ["split_spans", "diagnose", "update_card", "answer_template"]
    refuse_unused(options, unused, "whole rows are scored against their vectors")
    texts, given, places = _rows(data, options, own)
    if given is None:
        refuse_unused(own, ["ranges"], "there are no stored vectors")
    attack, ranges = _attack(model, options, own, overrides), read_vectors(own.ranges) if own.ranges else None
    encoder, count = attack.encoder, min(options.limit or len(texts), len(texts))
    clean = attack.embed(texts).cpu()
    stored: dict[str, tuple[Vectors, Vectors | None]]
    stored = {"float32": (clean, None)} if given is None else {"as stored": (given, ranges)}
    stored |= {defence.name: as_stored(clean, *defence, options.seed) for defence in own.defences()}
    distortions = {}
    for name, (vectors, known) in stored.items():
        restore = partial(targets_of_texts, embeddings=clean) if vectors is given else stored_targets
        distortions[name] = _distortion(restore(vectors, encoder=encoder, ranges=known), clean)

    protocol: dict[str, Any] = {
        "task": "inversion",
        "split": options.split,
        "limit": options.limit,
        "seed": options.seed,
    }
    protocol |= attack.identity | {"rows_digest": digest(texts), "sweep": list(stored)}
    protocol["vectors_digest"] = None if given is None else [_digest(given), ranges is not None and _digest(ranges)]
    problems = [Problem(str(row), text) for row, text in enumerate(texts[:count])]
    journal, sweep, predictions = Journal(options.output_dir), [], []
    with journal.claimed(protocol):
        for name, (vectors, known) in stored.items():
            answer = partial(_inverted, attack, vectors[:count], known)
            records = journal.answers(f"{name} vectors", problems, answer, count)
            sweep.append({"setting": name} | _scores(records) | distortions[name])
            numbered = zip(places, records, strict=False)
            predictions += [{"setting": name, "row": place + 1} | record for place, record in numbered]
        results = {
            "task": "inversion",
            "metric": "recovered",
            "score": sweep[0]["recovered"],
            "stderr": sweep[0]["stderr"],
            "rows": count,
            "sweep": sweep,
            "neighbours": {"count": neighbour_count(len(texts)), "among_rows": len(texts)},
            "note": LOW_SCORE_NOTE,
            "encoder": str(own.encoder or embedder_name(encoder)),
            "data": str(data),
            "protocol": protocol,
        }
        if model is not None:
            is_named = isinstance(model, str | Path)
            record = TrainingRecord.of_model(model) if is_named else TrainingRecord(is_complete=False)
            results |= record.overlap(("", text) for text in texts[:count])
        journal.finish(results, predictions)
        if journal.folder:
            write_inversion_report(journal.folder / REPORT, results=results, predictions=predictions)
    return results, predictions


def _rows(data: str | Path, options: EvaluationOptions, own: InversionOptions) -> tuple[list[str], Any, list[int]]:
    """The texts to use, their stored vectors if there are any, and their places in the data."""
    rows = text_rows(data, options.split or "test", options)
    texts, column = texts_of(rows), embedding_column(rows.column_names)
    given: np.ndarray | torch.Tensor | None = None
    if own.embeddings:
        given = read_vectors(own.embeddings, own.tensor)
    elif column:
        given = column_vectors(rows, column)
    if given is not None and len(given := as_rows(given, given.shape[-1])) != len(texts):
        raise ValueError(f"There are {len(given)} vectors for the {len(texts)} rows of {data}. Give one each.")
    seen = set(read_texts(options.unseen_in, "train", options, None)) if options.unseen_in else set()
    places = [place for place, text in enumerate(texts) if text.strip() and text not in seen]
    if not (places := places[: max(options.limit or len(places), MOST_ROWS)]):
        raise ValueError(f"No text of {data} is left to invert. Give texts that are neither blank nor in --unseen_in.")
    return [texts[place] for place in places], None if given is None else given[places], places


def _attack(model: Any, options: EvaluationOptions, own: InversionOptions, overrides: dict[str, Any]) -> Attack:
    if own.encoder is not None:
        settings = SearchConfig().overridden(**overrides)
        where = {"pooling": own.pooling, "revision": options.revision, "device": options.device}
        search = EncoderSearch(own.encoder, own.prefix, **where)
        identity = {"method": "search", "prefix": own.prefix, "encoder": search.encoder.config.backbone_fingerprint}
        invert = partial(search.invert, generation_config=settings)
        return Attack(search.encoder, search.embed, invert, identity | {"settings": asdict(settings)})
    if isinstance(model, str | Path):
        model = load_model(str(model), options.revision).to(available_device(options.device))
    else:
        refuse_unused(options, ["revision", "device"], "the model is loaded already")
    if (renderer := renderer_of(without_wrapper(model))) is None:
        raise ValueError("Inversion needs a renderer, and this model has none. Name a model that does, or --encoder.")
    # The vectors are compared with their texts, which shows more than their scale does.
    overrides = overrides | {"check_scale": False}
    identity = {"method": "inversion", "weights_digest": weights_digest(renderer)}
    identity |= {"settings": asdict(renderer.generation_config.overridden(**overrides))}
    embed, invert = partial(renderer.encoder.forward, project=False), partial(renderer.invert, **overrides)
    return Attack(renderer.encoder, embed, invert, identity)


def _distortion(targets: Targets, clean: torch.Tensor) -> dict[str, float | None]:
    # An index of sign bits ranks by Hamming distance.
    indexed = 2.0 * targets.bits - 1 if isinstance(targets, SignTargets) else targets.vectors
    return {
        "neighbours_kept": surviving_neighbours(clean, indexed),
        "cosine_to_clean": float(torch.cosine_similarity(targets.vectors, clean).mean()),
    }


def _inverted(attack: Attack, vectors: Vectors, ranges: Vectors | None, problems: Sequence[Problem]) -> list[Record]:
    output, references = attack.invert(vectors, ranges=ranges), [problem.reference for problem in problems]
    recovered, f1 = recovery(attack.encoder, references, output.texts)
    # Vectors that were made with a prefix, such as E5's, give away their texts even if nobody names it.
    wanted, found = (attack.encoder.windows.ids(side) for side in (references, output.texts))
    for row, (reference, text) in enumerate(zip(wanted, found, strict=True)):
        recovered[row] |= output.exact[row] and text[-len(reference) :] == reference
    columns = {"reference": references, "text": output.texts, "recovered": recovered, "token_f1": f1}
    columns |= {name: output[name] for name in ("exact", "truncated", "encoder_calls")}
    columns |= {"cosine": output.cosines.tolist()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _scores(records: list[Record]) -> dict[str, float | None]:
    recovered = [record["recovered"] for record in records]
    means = {name: fmean(r[name] for r in records) for name in ("token_f1", "exact", "truncated", "encoder_calls")}
    return {"recovered": fmean(recovered), "stderr": standard_error(recovered), **means}


def _digest(vectors: Any) -> str:
    return hashlib.sha256(as_rows(vectors, vectors.shape[-1]).float().numpy().tobytes()).hexdigest()[:16]
