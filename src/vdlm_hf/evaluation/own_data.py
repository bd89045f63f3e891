"""Problems from a user's own rows."""

from collections.abc import Sequence
from pathlib import Path

from ..data.answered import chosen
from ..data.columns import ColumnNames, describe_columns
from ..data.examples import as_text, prompt_and_completion, require_prompts
from ..data.parsers import Row
from ..data.reading import load_rows
from ..data.splitting import split_text
from .problems import Problem
from .tasks import BENCHMARKS

# Tried in this order. `ref` is E2E's.
TEXT_COLUMNS = ("text", "completion", "ref")


def completion_problems(data: str | Path, split: str, columns: ColumnNames) -> list[Problem]:
    dataset = columns.apply(load_rows(data, split, text_columns=columns.named_columns.values()))
    require_prompts(dataset)
    problems = [_completion_problem(row, number) for number, row in enumerate(dataset.to_list(), 1)]
    if len({(bool(problem.answer), bool(problem.choices)) for problem in problems}) > 1:
        raise ValueError(f"Only some rows of {data} have `answer` or `choices`. Fill them in, or split the file.")
    return problems


def _completion_problem(row: Row, number: int) -> Problem:
    prompt, cell = prompt_and_completion(row, number)
    answer = "" if row.get("answer") is None else as_text(row["answer"], "answer", number)
    reference = answer if cell is None and answer else as_text(cell, "completion", number)
    if not reference.strip():
        raise ValueError(f"Row {number} has an empty completion. Fill it in, or remove that row.")
    if choices := row.get("choices") or ():
        answer, choices = chosen((answer or reference).strip(), choices, isinstance(row.get("answer"), int), number)
        reference = answer if cell is None else reference
    return Problem(prompt or "", reference, answer, tuple(choices))


def read_texts(data: str | Path, split: str, columns: ColumnNames, bounds: Sequence[int] | None) -> list[str]:
    """Each row's text; or, given the least and most characters of a span, the distinct spans of them all."""
    # E2E's folder mixes files with and without references, so it cannot be read as one data set.
    e2e_files = BENCHMARKS["e2e"].source.files(Path(data).expanduser(), split)
    dataset = columns.apply(load_rows(e2e_files[0] if e2e_files else data, split))
    if (name := next((name for name in TEXT_COLUMNS if name in dataset.column_names), None)) is None:
        raise ValueError(f"There is no `text` column; name it with --text_column. {describe_columns(dataset)}")
    texts = [as_text(cell, name, number) for number, cell in enumerate(dataset[name][:], 1)]
    if bounds is None:
        return texts
    return list(dict.fromkeys(span for text in texts for span in split_text(text, *bounds).spans))
