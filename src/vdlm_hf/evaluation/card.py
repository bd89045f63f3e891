"""Put an evaluation's result into a generated model card."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard

from ..hub.cards import TASKS, current_card, read_card, save_card
from ..hub.stamp import is_edited, stamped, unstamped

HEADER = """## Benchmarks

Measured with `vdlm evaluate`. Scores run from 0 to 1.

| Task | Data | Shots | Rows | Metric | Score | Standard error | Chance | Seed | Settings |
|---|---|---|---|---|---|---|---|---|---|
"""
SECTION = re.compile(rf"{re.escape(HEADER)}((?:\|.*\n)*)\n|(?=^## Model$)", re.MULTILINE)


def require_generated_card(folder: object) -> None:
    if not isinstance(folder, str | Path) or not Path(folder).is_dir():
        raise ValueError("--update_card needs a model that is named by its local folder.")
    if is_edited(read_card(folder)):
        raise ValueError(f"The card in {folder} was edited, so it is kept. Delete it, or leave out --update_card.")


def add_to_card(model: Any, folder: str | Path, results: dict[str, Any]) -> None:
    """Add a row and a `model-index` entry. They replace those of the same task, data and number of shots."""
    protocol, folder = results["protocol"], Path(folder)
    card: Any = ModelCard(unstamped(current_card(folder, lambda: model)) or "")
    title = " ".join([results["task"], *(results["groups"] if len(results["groups"]) == 1 else ())])
    title = re.sub(r"[^\w ]", " ", title)
    # The rows' digest tells local copies and subsets apart without naming a file.
    data = f"{protocol['hub_id'] or 'local'} {protocol['rows_digest'][:8]}"
    entry = EvalResult(
        TASKS[model.config.model_type],
        protocol["hub_id"] or "local",
        f"{title} ({data}, {protocol['num_fewshot']}-shot)",
        results["metric"],
        round(results["metrics"][results["metric"]], 4),
    )
    others = [other for other in card.data.eval_results or () if other.dataset_name != entry.dataset_name]
    # Entries are grouped by these fields, and would otherwise merge under one name.
    entry.dataset_config = f"{protocol['rows_digest'][:8]}-{protocol['num_fewshot']}-shot"
    card.data.eval_results, card.data.model_name = [*others, entry], card.data.model_name or folder.resolve().name

    key = f"| {title} | {data} | {protocol['num_fewshot']} |"
    figures = ["" if results[name] is None else f"{results[name]:.4f}" for name in ("score", "stderr", "chance")]
    settings = ", ".join(f"`{name}={value}`" for name, value in protocol["settings"].items())
    overlap = results.get("overlapping_prompts")
    size = f"{results['rows']} ({overlap} prompts are in the training data)" if overlap else results["rows"]
    size = f"{size} (overlap with training is not recorded)" if overlap is None else size
    cells = [size, results["metric"], *figures, results["seed"], settings]

    def with_row(section: re.Match[str]) -> str:
        rows = [row for row in (section[1] or "").splitlines() if not row.startswith(key)]
        return HEADER + "\n".join(sorted([*rows, f"{key} {' | '.join(map(str, cells))} |"])) + "\n\n"

    save_card(stamped(SECTION.sub(with_row, str(card), count=1)), folder)
