"""Problems from a user's own rows."""

from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset

from ..data.answered import chosen
from ..data.columns import ColumnNames
from ..data.examples import Example, as_text, distinct_spans, prompt_and_completion, require_prompts
from ..data.fitting import fit_to_window
from ..data.parsers import Row
from ..data.reading import load_rows
from ..data.splitting import split_text
from ..data.tables import ROLES
from ..data.whole_rows import texts_of
from ..models.encoder import SpanEncoder
from .overlap import prompt_and_text
from .problems import Problem
from .tasks import BENCHMARKS


def completion_problems(data: str | Path, split: str, columns: ColumnNames) -> list[Problem]:
    dataset = columns.apply(load_rows(data, split, text_columns=columns.named_columns.values()), used=ROLES)
    require_prompts(dataset)
    if len(problems := problems_of(dataset)) < len(dataset):
        raise ValueError(f"Only some rows of {data} have a prompt. Fill them in, or split the file.")
    return problems


def problems_of(rows: Dataset) -> list[Problem]:
    """A problem for each row that has a prompt."""
    problems = [problem for number, row in enumerate(rows, 1) if (problem := _completion_problem(row, number))]
    if len({(bool(problem.answer), bool(problem.choices)) for problem in problems}) > 1:
        raise ValueError("Only some rows have `answer` or `choices`. Fill them in, or split the file.")
    return problems


def _completion_problem(row: Row, number: int) -> Problem | None:
    if prompt_and_completion(row, number)[0] is None:
        return None
    (prompt, completion), cell = prompt_and_text(row, number), row.get("answer")
    # Question-answering data lists every answer that counts.
    cells = cell if isinstance(cell, list) else [] if cell is None else [cell]
    answer, *aliases = [as_text(each, "answer", number).strip() for each in cells] or [""]
    if not (completion.strip() or answer):
        raise ValueError(f"Row {number} has an empty completion. Fill it in, or remove that row.")
    if choices := row.get("choices") or ():
        # A completion may name the option by the same letter as `answer` does.
        aliases = [answer] if answer.isalpha() else []
        answer, choices = chosen(answer or completion.strip(), choices, isinstance(cell, int), number)
    return Problem(
        prompt, completion if completion.strip() else answer, answer, tuple(choices), aliases=tuple(aliases)
    )


def text_rows(data: str | Path, split: str, columns: ColumnNames) -> Dataset:
    # E2E's folder mixes files with and without references, so it cannot be read as one data set.
    e2e_files = BENCHMARKS["e2e"].source.files(Path(data).expanduser(), split)
    return columns.apply(load_rows(e2e_files[0] if e2e_files else data, split))


def read_texts(
    data: str | Path,
    split: str,
    columns: ColumnNames,
    bounds: Sequence[int] | None,
    encoder: SpanEncoder | None = None,
) -> list[str]:
    """Each row's text; or, given the least and most characters of a span, the distinct spans of them all."""
    texts = texts_of(text_rows(data, split, columns))
    if bounds is None:
        return texts
    examples = [Example(None, split_text(text, *bounds)) for text in texts]
    return distinct_spans(examples if encoder is None else fit_to_window(examples, encoder))
