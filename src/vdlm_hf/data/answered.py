"""Prompts that come with a final answer, and perhaps choices, but need no worked solution."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from datasets import Dataset

from .columns import describe_columns
from .examples import as_text
from .layouts import as_list

PLACEHOLDER = re.compile(r"\{(?:answer)?\}")


def worded(answer: str, template: str | None) -> str:
    """The template with the answer in place of `{}` or `{answer}`. Other braces are text."""
    if template is None:
        return answer.strip()
    if len(parts := PLACEHOLDER.split(template)) != 2:
        raise ValueError(
            f"The answer template needs exactly one {{}}, as in 'The answer is {{}}.', but is {template!r}."
        )
    before, after = parts
    answer = answer.strip()
    already_worded = answer.startswith(before) and answer.endswith(after) and len(before) > 1
    return answer if already_worded else (before + answer + after).strip()


def inferred_template(answers: Sequence[str], final_spans: Sequence[str]) -> str | None:
    """The wording around the answer that most final spans share, if there is one."""
    pairs = zip(map(str.strip, answers), final_spans, strict=True)
    wordings = Counter("{}".join(span.rsplit(answer, 1)) for answer, span in pairs if answer and answer in span)
    usable = Counter({text: count for text, count in wordings.items() if len(PLACEHOLDER.findall(text)) == 1})
    return next((wording for wording, count in usable.most_common(1) if 2 * count > len(answers)), None)


def read_answers(dataset: Dataset, template: str | None) -> tuple[list[str], list[list[str] | None]]:
    """Each row's answer and choices, worded as final spans. An answer may be a choice's text, label or index."""
    if "answer" not in dataset.column_names:
        raise ValueError(f"There is no `answer` column; name it with --answer_column. {describe_columns(dataset)}")
    answers, choices = [], []
    for number, row in enumerate(dataset.to_list(), 1):
        answer, offered = as_text(row["answer"], "answer", number).strip(), row.get("choices")
        if not answer:
            raise ValueError(f"Row {number} has an empty answer. Fill it in, or remove that row.")
        if offered:
            answer, offered = chosen(answer, offered, isinstance(row["answer"], int), number)
        answers.append(worded(answer, template))
        choices.append([worded(choice, template) for choice in offered] if offered else None)
    return answers, choices


def chosen(answer: str, choices: Any, is_index: bool, number: int) -> tuple[str, list[str]]:
    """The text of the choice that `answer` names, and the texts of all."""
    choices = as_list(choices)
    labels, choices = (choices.get("label"), choices.get("text")) if isinstance(choices, dict) else (None, choices)
    if not isinstance(choices, list):
        raise ValueError(f"Row {number}: `choices` must be a list, or a list as JSON. Repair that row.")
    texts = [as_text(choice, "choices", number).strip() for choice in choices]
    by_index = {str(index): text for index, text in enumerate(texts)}
    by_text = {} if is_index else dict(zip(texts, texts, strict=True))
    by_label = dict(zip(labels or ascii_uppercase, texts, strict=False))
    meanings = by_index | by_text | by_label if labels else by_index | by_label | by_text
    if answer not in meanings:
        raise ValueError(f"Row {number}: the answer {answer!r} is not the text, label or index of any of its choices.")
    return meanings[answer], texts
