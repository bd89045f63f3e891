"""`evaluate`: score a model, or texts that were written elsewhere, on a task."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from importlib.metadata import distributions
from pathlib import Path
from statistics import fmean
from typing import Any

from ..claiming import digest
from ..models.generation import evaluation_mode
from ..models.hardware import available_device
from ..models.loading import load_model, without_wrapper
from ..options import refuse_unused
from .answering import Record, answerer_for
from .card import add_to_card, require_generated_card
from .diagnosis import Diagnosis
from .given_texts import given_texts
from .grading import Grades, standard_error
from .inversion import evaluate_stored_vectors, wants_stored_vectors
from .inversion_options import InversionOptions
from .journal import Journal, weights_digest
from .options import EvaluationOptions
from .overlap import TrainingRecord
from .posing import PosedTask, pose, require_runnable
from .problems import Problem, distinct_questions
from .recovery import LOW_SCORE_NOTE

PACKAGES = ("vdlm_hf", "lm_eval", "math_verify", "sacrebleu", "transformers", "torch")
MODEL_OPTIONS = ("diagnose", "update_card", "answer_template", "revision", "device")


@dataclass
class Evaluation:
    """`results` is what the command prints. `predictions` has an entry for each row."""

    results: dict[str, Any]
    predictions: list[Record]

    @property
    def score(self) -> float:
        return self.results["score"]


def evaluate(
    model: Any = None,
    task: str = "file",
    data: str | Path | None = None,
    *,
    predictions: str | Path | Sequence[str] | None = None,
    **options: Any,
) -> Evaluation:
    """
    Args:
        model: One of the three models, or the folder or Hub id of one or of a PEFT adapter.
        data: A file or the data set's folder. Default: the benchmark's copy on the Hub.
        predictions: Instead of a model: texts in the data's order, or a file with `text` and perhaps `prompt`.
        options: The fields of `EvaluationOptions` and `InversionOptions`. Any other is a generation setting.
    """
    own = EvaluationOptions(**{f.name: options.pop(f.name) for f in fields(EvaluationOptions) if f.name in options})
    inversion = InversionOptions(
        **{f.name: options.pop(f.name) for f in fields(InversionOptions) if f.name in options}
    )
    if wants_stored_vectors(task, data, own, inversion, has_predictions=predictions is not None):
        require_runnable(task, data, own)
        return Evaluation(*evaluate_stored_vectors(model, str(data), own, inversion, options))
    if (model is None) == (predictions is None):
        raise ValueError("Give either a model or --predictions.")
    require_runnable(task, data, own)
    if predictions is None:
        return _evaluate_model(model, task, data, own, options)
    if needs_model := [*options, *(name for name in MODEL_OPTIONS if getattr(own, name) != getattr(type(own), name))]:
        raise ValueError(f"`{needs_model[0]}` is no option for scoring --predictions. Leave it out, or give a model.")
    posed, journal = pose(task, data, own, None), Journal(own.output_dir)
    texts = given_texts(predictions, posed, own.prompt_column)
    protocol = _protocol(task, posed, own) | {"method": "predictions", "num_fewshot": own.num_fewshot}
    with journal.claimed(protocol | {"predictions_digest": digest(texts)}):
        evaluation = _graded(posed, [{"text": text} for text in texts], protocol, data)
        journal.finish(evaluation.results, evaluation.predictions)
    return evaluation


def _evaluate_model(
    source: Any, task: str, data: str | Path | None, options: EvaluationOptions, overrides: dict[str, Any]
) -> Evaluation:
    if is_named := isinstance(source, str | Path):
        source = str(Path(source).expanduser() if str(source).startswith("~") else source)
        if Path(source).is_dir():
            refuse_unused(options, ["revision"], "the model is a local folder")
    else:
        refuse_unused(options, ["revision", "device"], "the model is loaded already")
    if options.update_card:
        require_generated_card(source)
    model = load_model(str(source), options.revision).to(available_device(options.device)) if is_named else source
    model = without_wrapper(model)
    posed, journal = pose(task, data, options, model), Journal(options.output_dir)
    answerer = answerer_for(
        model,
        overrides,
        options.seed,
        inverting=task == "inversion",
        choosing=bool(posed.problems[0].choices),
        stops=posed.stops,
        answer_template=options.answer_template,
    )
    if answerer.method != "cosine":
        refuse_unused(options, ["answer_template"], "only a planner that chooses among options words them")
    answerer.check(posed.problems)
    overlap = _overlap(source if is_named else model, task, posed, options)
    diagnosis = Diagnosis(answerer, posed.all_rows) if options.diagnose else None
    protocol = _protocol(task, posed, options) | {
        "method": answerer.method,
        "answer_template": options.answer_template,
        "settings": answerer.settings,
        "weights_digest": weights_digest(model),
    }
    with journal.claimed(protocol), evaluation_mode(model):
        records = journal.answers("model", posed.problems, answerer, answerer.rows_at_once)
        evaluation = _graded(posed, records, protocol, data)
        evaluation.results |= overlap | {"model": str(source) if is_named else model.name_or_path}
        if diagnosis:
            evaluation.results["diagnosis"] = diagnosis.run(posed.problems, records, posed.grade, journal)
        journal.finish(evaluation.results, evaluation.predictions)
    if options.update_card:
        add_to_card(model, source, evaluation.results)
    return evaluation


def _overlap(source: Any, task: str, posed: PosedTask, options: EvaluationOptions) -> dict[str, Any]:
    record = TrainingRecord.of_model(source if isinstance(source, str) else source.name_or_path)
    # A model in memory may have trained since it was loaded, and the record holds whole texts, not their spans.
    if not isinstance(source, str) or options.split_spans:
        record = replace(record, is_complete=False)
    return record.overlap(("" if task == "inversion" else p.prompt, p.reference) for p in posed.scored)


def _protocol(task: str, posed: PosedTask, options: EvaluationOptions) -> dict[str, Any]:
    """All that decides the answers. Data counts by its content, so that moving it changes nothing."""
    return {
        "task": task,
        "hub_id": posed.hub_id,
        "split": options.split,
        "limit": options.limit,
        "rows_digest": digest([(problem.reference, problem.choices) for problem in posed.problems]),
        "prompts_digest": digest([problem.prompt for problem in posed.problems]),
        "num_fewshot": posed.num_fewshot,
        "seed": options.seed,
    }


def _graded(posed: PosedTask, records: list[Record], protocol: dict[str, Any], data: str | Path | None) -> Evaluation:
    problems = posed.problems
    grades = posed.grade(problems, [record["text"] for record in records])
    if "cosine" in records[0]:
        grades.metrics |= {name: fmean(record[name] for record in records) for name in ("cosine", "recovered")}
    results = {
        "task": protocol["task"],
        "metric": grades.metric,
        "score": grades.score,
        "stderr": grades.stderr,
        "chance": grades.chance,
        "rows": len(problems),
        "questions": len(distinct_questions(problems)),
        "seed": protocol["seed"],
        "metrics": grades.metrics,
        "groups": grades.groups or _group_scores(problems, grades),
        "data": posed.hub_id or str(data or "generated"),
        "protocol": protocol,
        "versions": {name: found.version for name in PACKAGES for found in distributions(name=name)},
    }
    if protocol["task"] == "inversion":
        results["note"] = LOW_SCORE_NOTE
    predictions = [
        {"prompt": problem.prompt, "reference": problem.reference} | record
        for problem, record in zip(problems, records, strict=True)
    ]
    for prediction, is_correct in zip(predictions, grades.correct or (), strict=False):
        prediction["correct"] = is_correct
    return Evaluation(results, predictions)


def _group_scores(problems: Sequence[Problem], grades: Grades) -> dict[str, Any]:
    groups = defaultdict(list)
    for problem, is_correct in zip(problems, grades.correct or (), strict=False):
        if problem.group:
            groups[problem.group].append(is_correct)
    return {name: {"score": fmean(c), "stderr": standard_error(c), "rows": len(c)} for name, c in groups.items()}
