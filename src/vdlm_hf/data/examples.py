"""From rows in TRL's formats to prompts and split targets."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from ..models.conversations import conversation_text, is_conversation
from .columns import ColumnNames, describe_columns
from .splitting import SplitText, locate_steps, merge_to_fit, split_text
from .tables import as_table

READ_COLUMNS = {"prompt", "completion", "text", "messages", "steps"}


@dataclass(frozen=True)
class Example:
    """`prompt` is `None` for plain text."""

    prompt: str | None
    target: SplitText


def as_dataset(rows: Dataset | Sequence[dict[str, Any]] | None) -> Dataset:
    """Rows as a `Dataset` that is not empty, with its columns under their roles' names."""
    if not isinstance(rows, Dataset | Sequence | None) or isinstance(rows, str):
        raise ValueError(f"Expected a datasets.Dataset or a list of rows, not {type(rows).__name__}.")
    if not rows:
        raise ValueError("The dataset is empty. Give at least one row.")
    return ColumnNames().apply(rows if isinstance(rows, Dataset) else as_table(rows))


def as_text(value: Any, role: str, number: int) -> str:
    """A cell, which may hold a conversation, as text."""
    value = None if isinstance(value, float) and math.isnan(value) else value
    if isinstance(value, str | int | float):
        return str(value)
    if is_conversation(value):
        return conversation_text(value)
    problem = "is missing" if value is None else f"is a {type(value).__name__}"
    raise ValueError(f"Row {number}: `{role}` {problem}, but must be text. Repair or remove that row.")


def prompt_and_completion(row: dict[str, Any], number: int) -> tuple[str | None, Any]:
    """A row's prompt, `None` for plain text, and the cell that holds its target, if any."""
    if (messages := row.get("messages")) is not None and row.get("completion") is None:
        as_text(messages, "messages", number)
        if isinstance(messages, list) and messages and messages[-1].get("role") == "assistant":
            return as_text(messages[:-1], "messages", number), messages[-1:]
        return as_text(messages, "messages", number), None
    if "prompt" in row and (row["prompt"] is not None or row.get("text") is None):
        return as_text(row["prompt"], "prompt", number), row.get("completion")
    return None, row.get("text")


def require_prompts(dataset: Dataset) -> None:
    if not {"prompt", "messages"} & set(dataset.column_names):
        raise ValueError(f"There is no `prompt` column; name it with --prompt_column. {describe_columns(dataset)}")


def read_prompts(rows: Dataset | Sequence[dict[str, Any]]) -> list[str]:
    require_prompts(dataset := as_dataset(rows))
    return [prompt_and_completion(row, number)[0] or "" for number, row in enumerate(dataset.to_list(), 1)]


def require_targets(dataset: Dataset) -> None:
    columns = set(dataset.column_names)
    if not (columns & {"messages", "steps"} or {"prompt", "completion"} <= columns or "text" in columns):
        raise ValueError(
            "The data needs a `text` column, `prompt` and `completion`, or `messages`; name others with "
            f"--text_column, or --prompt_column and --completion_column. {describe_columns(dataset)}"
        )


def read_examples(rows: Dataset | Sequence[dict[str, Any]] | None, min_chars: int, max_chars: int) -> list[Example]:
    """One example a row, except for blank rows of plain text."""
    dataset = as_dataset(rows)
    require_targets(dataset)
    columns = set(dataset.column_names)
    examples = []
    for number, row in enumerate(dataset.select_columns(sorted(columns & READ_COLUMNS)).to_list(), 1):
        prompt, cell = prompt_and_completion(row, number)
        if row.get("steps"):
            target = _given_steps(row["steps"], cell, number)
        else:
            text = "" if prompt is None and cell is None else as_text(cell, "completion", number)
            target = split_text(text, min_chars, max_chars)
        if target.spans:
            examples.append(Example(prompt, target))
        elif prompt is not None:
            raise ValueError(f"Row {number} has an empty completion. Fill it in, or remove that row.")
    if not examples:
        raise ValueError("The dataset is empty: every text in it is blank.")
    return examples


def _given_steps(steps: Any, cell: Any, number: int) -> SplitText:
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise ValueError(f"Row {number}: `steps` must be a list of strings. Repair it, or rename that column.")
    target = locate_steps("\n".join(steps) if cell is None else as_text(cell, "completion", number), steps)
    if target is None:
        raise ValueError(f"Row {number}: its `steps` do not add up to its completion. Keep one of the two columns.")
    return target


def fit_to_slots(examples: Iterable[Example], slots: int, seed: int) -> Iterator[Example]:
    """Examples whose targets fit a plan, with no text lost.

    A completion's surplus spans are merged. Plain text is cut into passages; each is a target once with no prompt,
    and once after a random leading part of it, which is the prompt.
    """
    rng = random.Random(seed)
    for example in examples:
        if example.prompt is not None:
            yield Example(example.prompt, merge_to_fit(example.target, slots))
            continue
        for start in range(0, len(example.target.spans), slots):
            passage = example.target.part(start, start + slots)
            yield Example("", passage)
            if len(passage.spans) > 1:
                cut = rng.randrange(1, len(passage.spans))
                yield Example(str(passage.part(0, cut)), passage.part(cut, slots))


def distinct_spans(examples: Iterable[Example]) -> list[str]:
    return list(dict.fromkeys(span for example in examples for span in example.target.spans))
