"""Model cards, generated from a model and what its run measured."""

import json
import logging
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..data.tasks import GENERATED_TASKS
from ..writing import write_atomically
from .card_scores import describes, holds_our_scores, tied_to, with_scores_of
from .metadata import listed, split_card, with_fields, without_local_base
from .privacy import hub_id, public_settings
from .scores import read_metrics, weights_digest
from .stamp import changed, is_edited, stamped, unstamped

logger = logging.getLogger(__name__)

CARD_NAME = "README.md"
TAGS = {
    "vdlm": ["vdlm", "latent-diffusion"],
    "vec2text_corrector": ["vec2text", "embedding-inversion"],
    "ssm_mdlm": ["mdlm", "masked-diffusion"],
}
TASKS = {"vdlm": "text-generation", "vec2text_corrector": "embedding-inversion", "ssm_mdlm": "text-generation"}
MEANINGS = {
    "answer_accuracy": "Share of rows whose text gives the row's `answer`, or else ends in a reference's last span",
    "exact_match": "Share of rows whose whole text is exactly a reference",
    "bleu": "Lower-cased corpus sacreBLEU, 0 to 100, with references grouped by prompt",
    "verified": "Share of rows whose text the task's verifier accepts",
    "loss": "The training objective, on the evaluation rows",
}
# Runs report these beside their scores. They describe the data or the hardware, not the model.
NOT_A_SCORE = re.compile(r"(^|_)(rows|spans|prompts|runtime|seconds|per_second|epoch|step|time|flos)$")
# The metadata that describes one model. The rest, such as the licence, outlives a card.
MODEL_FIELDS = (
    "library_name",
    "pipeline_tag",
    "inference",
    "base_model",
    "base_model_relation",
    "model-index",
    "tags",
)


@dataclass
class Run:
    """What is known of how a model was made. Only its public parts reach a card.

    Args:
        dataset_name: A Hub id or a path. `None` means the built-in word problems; "", that it was not recorded.
        dataset_title: What to call a data set that is not on the Hub.
        example_prompt: The prompt of a planner's usage snippet.
    """

    dataset_name: str | None = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    dataset_title: str | None = None
    example_prompt: str | None = None


def write_card(
    model: Any, folder: str | Path, *, dataset_name: str | None, metrics: dict[str, float], settings: dict[str, Any]
) -> None:
    """Write the card of the model saved in `folder`, unless one there was edited. The arguments are those of `Run`."""
    save_card(render_card(model, Path(folder).resolve().name, Run(dataset_name, metrics, settings)), folder)


def read_card(folder: str | Path) -> str:
    """The card in a folder, or "" if there is none."""
    path = Path(folder, CARD_NAME)
    return path.read_text(encoding="utf-8-sig") if path.is_file() else ""


def save_card(card: str, folder: str | Path) -> None:
    """The card's scores are taken to be those of the weights that the folder holds now."""
    path = Path(folder, CARD_NAME)
    if is_edited(old := read_card(folder)):
        logger.warning("Keeping %s, which was edited. Delete it to get a generated card.", path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # A half-written card would pass for an edited one, and be kept for good.
    write_atomically(path, tied_to(inheriting(card, old), weights_digest(folder)))


def current_card(folder: str | Path, load: Callable[[], Any]) -> str:
    """The folder's card if it describes the weights there, or else one that does. `load` gives the folder's model."""
    card = read_card(folder)
    is_current = holds_our_scores(card) and describes(card, folder)
    if is_edited(card):
        if holds_our_scores(card) and not is_current:
            logger.warning(
                "The scores in %s are those of other weights, so they are left out.", Path(folder, CARD_NAME)
            )
            card = with_scores_of(card)
        return without_local_base(card)
    if not is_current:
        card = inheriting(render_card(load(), Path(folder).resolve().name, Run(metrics=read_metrics(folder))), card)
    return tied_to(card, weights_digest(folder))


def inheriting(card: str, old: str) -> str:
    """A generated card with the licence and the other metadata that the card it replaces had, and it lacks."""
    own, metadata = split_card(card)[0], split_card(without_local_base(old))[0]
    outdated = (*MODEL_FIELDS, "datasets") if holds_our_scores(old) else MODEL_FIELDS
    kind_tags = [tag for tags in TAGS.values() for tag in tags]
    fields = {str(name): value for name, value in metadata.items() if name not in (*own, *outdated)}
    return with_metadata(card, tags=[tag for tag in listed(metadata.get("tags")) if tag not in kind_tags], **fields)


def addressed_to(card: str, repo_id: str) -> str:
    """A generated card whose title and snippet name a Hub repository. An edited card is returned as it is."""
    if (text := unstamped(card)) is None:
        return card
    name = repo_id.rpartition("/")[2]
    text = re.sub(r"^- name: .*$", f"- name: {json.dumps(name)}", text, count=1, flags=re.MULTILINE)
    text = re.sub(r"^# .*$", lambda _: f"# {_as_text(name)}", text, count=1, flags=re.MULTILINE)
    return stamped(re.sub(r"^checkpoint = .*$", f'checkpoint = "{repo_id}"', text, count=1, flags=re.MULTILINE))


def with_metadata(card: str, /, **fields: Any) -> str:
    """The card with these fields set, and with any `tags` added to its own. A generated card stays one."""
    own = listed(split_card(card)[0].get("tags"))
    added = [tag for tag in listed(fields.get("tags")) if tag not in own]
    fields = {name: value for name, value in fields.items() if name != "tags"} | (
        {"tags": own + added} if added else {}
    )
    return changed(card, lambda text: with_fields(text, fields))


def render_card(model: Any, name: str, run: Run) -> str:
    """The card of one of the three models, or of a PEFT adapter on one."""
    config, adapter = model.config, next(iter(getattr(model, "peft_config", {}).values()), None)
    run = _with_generated_tasks_titled(run)
    kind, name = config.model_type, " ".join(name.split())
    encoder = getattr(config, "encoder_config", None)
    renderer = config if kind == "vec2text_corrector" else getattr(config, "renderer_config", None)
    sources = {
        "start": hub_id(run.settings.get("model_name_or_path") or model.name_or_path),
        "converted": hub_id((getattr(config, "converted_from", None) or {}).get("source")),
        "backbone": hub_id(renderer and renderer.backbone),
        "encoder": hub_id(encoder and encoder.source),
    }
    bases = [sources["start"]] if adapter else list(dict.fromkeys(sources.values()))
    dataset = hub_id(run.dataset_name)
    reads_context, sampler = getattr(renderer, "reads_context", False), asdict(model.generation_config)
    if reads_context:
        sampler.pop("num_corrections", None)
    scores = _scores(run.metrics)
    metadata = ModelCardData(
        model_name=name,
        library_name="peft" if adapter else "transformers",
        pipeline_tag=None if kind == "vec2text_corrector" else TASKS[kind],
        inference=False,
        tags=["vdlm_hf", *TAGS[kind], *(model.model_tags or ())],
        base_model=[base for base in bases if base] or None,
        base_model_relation=("adapter" if adapter else "finetune") if any(bases) else None,
        datasets=dataset and [dataset],
        eval_results=_eval_results(TASKS[kind], run, scores) or None,
    )
    text = TEMPLATES.get_template(f"{kind}.md").render(
        metadata=metadata.to_yaml(),
        name=name,
        model=model,
        config=config,
        adapter=adapter,
        encoder=encoder,
        renderer=renderer,
        reads_context=reads_context,
        sources=sources,
        run=run,
        dataset=dataset,
        scores=scores,
        meanings=MEANINGS,
        settings=list(public_settings(run.settings)),
        sampler=list(public_settings(sampler)),
        versions={package: version(package) for package in ("vdlm_hf", "transformers", "torch")},
    )
    return stamped(text)


def _with_generated_tasks_titled(run: Run) -> Run:
    """A generated task's name looks like a Hub id, and must not be linked as one."""
    if run.dataset_name in GENERATED_TASKS:
        run = replace(run, dataset_name="", dataset_title=f"the generated task {run.dataset_name}")
    if (task := run.settings.get("eval_dataset_name")) in GENERATED_TASKS:
        run = replace(run, settings=run.settings | {"eval_dataset_name": f"the generated task {task}"})
    return run


def _scores(metrics: dict[str, Any]) -> dict[str, float]:
    return {
        name.removeprefix("eval_"): float(f"{value:.4g}")
        for name, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value) and not NOT_A_SCORE.search(name)
    }


def _eval_results(task: str, run: Run, scores: dict[str, float]) -> list[EvalResult]:
    # Scores belong to the data that they were measured on, which need not be the training data.
    measured_on = run.settings.get("eval_dataset_name") or run.dataset_name
    if measured_on is None:
        dataset_type, title = "vdlm_hf_word_problems", "Built-in word problems"
    else:
        dataset_type = hub_id(measured_on) or "local"
        title = run.dataset_title or hub_id(measured_on) or "Unpublished data"
    return [EvalResult(task, dataset_type, title, name, value) for name, value in scores.items()]


def _as_text(text: str) -> str:
    """Markdown that shows `text` literally."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _as_literal(value: Any) -> str:
    """JSON that can end neither a code span nor a table cell. A string is valid Python too."""
    return re.sub(r"[`|<]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def _parameter_count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters |= {"text": _as_text, "literal": _as_literal, "hub_id": hub_id, "parameter_count": _parameter_count}
