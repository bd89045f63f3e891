"""From rows in TRL's formats to prompts and split targets."""

import math
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from ..models.conversations import conversation_text
from .columns import ColumnNames, describe_columns, name_unused_once
from .layouts import as_list, as_turns, holds_turns
from .splitting import SplitText, locate_steps, split_text
from .tables import ROLES, ROWS_PER_BATCH, as_table

READ_COLUMNS = {"prompt", "completion", "text", "messages", "steps"}
# An encoder may read such a word as one unknown token, so no limit on its tokens would stop it before the renderer.
MAX_WORD_CHARS = 4096
# The renderer attends over a whole completion, so its cost grows with the square of the length.
MAX_COMPLETION_CHARS = 65_536
WORD = re.compile(rf"[^\s{re.escape(string.punctuation)}。、，！？；：]+")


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
    if holds_turns(value):
        return conversation_text(as_turns(value, role, number))
    problem = "is missing" if value is None else f"is a {type(value).__name__}"
    raise ValueError(f"Row {number}: `{role}` {problem}, but must be text. Repair or remove that row.")


def prompt_and_completion(row: dict[str, Any], number: int) -> tuple[str | None, Any]:
    """A row's prompt, `None` for plain text, and the cell that holds its target, if any."""
    prompt, completion, text, messages = map(row.get, ("prompt", "completion", "text", "messages"))
    steps = _steps(row, number)
    # A table has an empty cell where JSON has no key.
    if text and not (prompt or completion):
        prompt = completion = None
    if messages and not (prompt and completion):
        prompt, completion = _asked_and_answered(
            messages, None if completion == "" else completion, "messages", number
        )
    elif holds_turns(prompt):
        prompt, completion = _asked_and_answered(prompt, completion, "prompt", number)
    elif prompt is not None:
        prompt = as_text(prompt, "prompt", number)
    elif completion is not None:
        flags = (
            "--prompt_column" if text is None else "--prompt_column text, or use `text` alone with --text_column text"
        )
        raise ValueError(f"Row {number} has a `completion` but no `prompt`. Name the prompts with {flags}.")
    elif text is not None or (steps and "prompt" not in row):
        completion = text
    else:
        missing = next((role for role in ("prompt", "messages") if role in row), "text")
        raise ValueError(f"Row {number}: `{missing}` is missing, but must be text. Repair or remove that row.")
    if prompt is not None and not isinstance(completion, str) and holds_turns(completion):
        *before, last = as_turns(completion, "completion", number)
        # Preference data repeats the prompt in each answer.
        completion = last["content"] if conversation_text(before) == prompt else completion
    return prompt, "\n".join(steps) if steps and completion in (None, "") else completion


def _asked_and_answered(cell: Any, completion: Any, role: str, number: int) -> tuple[str, Any]:
    """A conversation's closing answer is its target, and never part of its prompt."""
    *before, last = turns = as_turns(cell, role, number)
    if holds_turns(completion):
        completion = as_turns(completion, "completion", number)
    if last["role"] != "assistant":
        return conversation_text(turns), completion
    if completion not in (None, "") and as_text(completion, "completion", number).strip() != last["content"].strip():
        raise ValueError(f"Row {number} has two answers: the last turn of `{role}`, and `completion`. Keep one.")
    # An answer may take several turns.
    answer = [last]
    while before and before[-1]["role"] == "assistant":
        answer.append(before.pop())
    return conversation_text(before), "\n".join(turn["content"] for turn in reversed(answer) if turn["content"])


def _steps(row: dict[str, Any], number: int) -> list[str]:
    steps = as_list(row.get("steps")) or []
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise ValueError(f"Row {number}: `steps` must be a list of strings. Repair it, or rename that column.")
    return steps


def _numbered_rows(dataset: Dataset) -> Iterator[tuple[int, dict[str, Any]]]:
    columns = dataset.select_columns(sorted(READ_COLUMNS & set(dataset.column_names))).with_format(None)
    batches = columns.iter(ROWS_PER_BATCH)
    return enumerate(
        (dict(zip(batch, cells, strict=True)) for batch in batches for cells in zip(*batch.values(), strict=True)), 1
    )


def _require_short_words(text: str | None, number: int) -> None:
    if (
        text
        and len(text) > MAX_WORD_CHARS
        and (longest := max(map(len, WORD.findall(text)), default=0)) > MAX_WORD_CHARS
    ):
        raise ValueError(
            f"Row {number} has a word of {longest:,} characters, and the limit is {MAX_WORD_CHARS:,}. "
            "Break it up, or remove that row."
        )


def require_prompts(dataset: Dataset) -> None:
    if not {"prompt", "messages"} & set(dataset.column_names):
        raise ValueError(f"There is no `prompt` column; name it with --prompt_column. {describe_columns(dataset)}")


def iter_prompts(rows: Dataset | Sequence[dict[str, Any]]) -> Iterator[str]:
    require_prompts(dataset := as_dataset(rows))
    for number, row in _numbered_rows(dataset):
        if (prompt := prompt_and_completion(row, number)[0]) is None:
            raise ValueError(f"Row {number} has a `text` but no `prompt`. Fill it in, or remove that row.")
        _require_short_words(prompt, number)
        yield prompt


def read_prompts(rows: Dataset | Sequence[dict[str, Any]]) -> list[str]:
    return list(iter_prompts(rows))


def require_targets(dataset: Dataset) -> None:
    if not {"prompt", "text", "messages", "steps"} & set(dataset.column_names):
        raise ValueError(
            "The data needs a `text` column, `prompt` and `completion`, or `messages`; name others with "
            f"--text_column, or --prompt_column and --completion_column. {describe_columns(dataset)}"
        )


def read_examples(rows: Dataset | Sequence[dict[str, Any]] | None, min_chars: int, max_chars: int) -> list[Example]:
    """One example a row, except for blank rows of plain text."""
    dataset = as_dataset(rows)
    require_targets(dataset)
    name_unused_once(dataset, (*ROLES, "embedding"))
    examples = []
    for number, row in _numbered_rows(dataset):
        prompt, cell = prompt_and_completion(row, number)
        if cell is None and "completion" not in row and not row.get("messages"):
            raise ValueError(
                f"There is no `completion` column; name it with --completion_column. {describe_columns(dataset)}"
            )
        text = _target_text(row, prompt, cell, number)
        steps = _steps(row, number)
        if (target := locate_steps(text, steps) if steps else split_text(text, min_chars, max_chars)) is None:
            raise ValueError(f"Row {number}: its `steps` do not add up to its completion. Keep only one of the two.")
        if target.spans:
            examples.append(Example(prompt, target))
        elif prompt is not None:
            raise ValueError(f"Row {number} has an empty completion. Fill it in, or remove that row.")
    if not examples:
        raise ValueError("The dataset is empty: every text in it is blank.")
    return examples


def _target_text(row: dict[str, Any], prompt: str | None, cell: Any, number: int) -> str:
    """The text of a row's target, if the row is within the limits."""
    if cell is None and row.get("messages"):
        raise ValueError(f"Row {number}: `messages` must end in the assistant's turn. Add it, or remove that row.")
    text = as_text(cell, "text" if prompt is None else "completion", number)
    for part in (prompt, text):
        _require_short_words(part, number)
    if prompt is not None and len(text) > MAX_COMPLETION_CHARS:
        raise ValueError(
            f"Row {number} has a completion of {len(text):,} characters, and the limit is {MAX_COMPLETION_CHARS:,}. "
            "Shorten it, or give it as plain `text`."
        )
    return text


def distinct_spans(examples: Iterable[Example]) -> list[str]:
    return list(dict.fromkeys(span for example in examples for span in example.target.spans))
