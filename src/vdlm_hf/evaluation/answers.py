"""Find the answer in a text, and decide whether it is right."""

import re
from collections.abc import Sequence
from decimal import Decimal
from string import ascii_uppercase

from ..data.splitting import split_text
from .benchmarks import last_boxed
from .equivalence import EquivalenceChecker
from .problems import Problem

ANSWER_MARK = re.compile(r"\banswer(?: is\b:?|:)|####", re.IGNORECASE)
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)")
LABELLED = re.compile(r"\(?(\w)(?:[).:]+(?:\s.*)?)?", re.DOTALL)
are_equivalent = EquivalenceChecker()


def final_answer(text: str) -> str:
    """The line that follows the last "answer is", "Answer:" or "####". With none of them, the last line."""
    *marked, rest = ANSWER_MARK.split(text)
    return rest.strip().split("\n")[0 if marked else -1].strip()


def last_span(text: str) -> str:
    return "".join(split_text(text).spans[-1:])


def ends_in(text: str, answer: str) -> bool:
    """Whether the text's last spans are all those of the answer."""
    wanted = split_text(answer).spans
    return split_text(text).spans[-len(wanted) :] == wanted


def _loosely(text: str) -> str:
    text = " ".join(text.casefold().split()).removesuffix(".").replace(", ", ",")
    return re.sub(r"^\((\w)\)$", r"\1", text)


def same_words(problem: Problem, text: str) -> bool:
    return _loosely(final_answer(text)) == _loosely(problem.answer)


def same_number(problem: Problem, text: str) -> bool:
    """The first number of a marked answer counts; otherwise the text's last number."""
    marked = NUMBER.findall(final_answer(text)) if ANSWER_MARK.search(text) else []
    numbers = marked[:1] or NUMBER.findall(text)[-1:]
    return any(Decimal(re.sub("[,$]", "", number)) == Decimal(problem.answer) for number in numbers)


def same_mathematics(problem: Problem, text: str) -> bool:
    given = last_boxed(text) or final_answer(text).removesuffix(".")
    if given.strip("$ ") == problem.answer.strip("$ "):
        return True
    is_prose = "$" in given.replace("\\$", "") or re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{3,} ", given)
    return are_equivalent(f"\\boxed{{{problem.answer}}}", given if is_prose else f"\\boxed{{{given}}}")


def chosen_options(problems: Sequence[Problem], texts: Sequence[str]) -> list[str | None]:
    """The option that each text names, by its words or its label.

    "B" may be one option's words and another's label. Words win, unless labels alone explain every text.
    """
    by_words = [_by_words(problem, text) for problem, text in zip(problems, texts, strict=True)]
    by_label = [_by_label(problem, text) for problem, text in zip(problems, texts, strict=True)]
    if None in by_words and None not in by_label:
        return by_label
    return [label if words is None else words for words, label in zip(by_words, by_label, strict=True)]


def _by_words(problem: Problem, text: str) -> str | None:
    forms = (text, text.strip(), final_answer(text), final_answer(text).removesuffix("."), last_span(text))
    # Exact matches come first, since options may differ only in case, as genotypes do.
    exact = (option for form in forms for option in problem.choices if option == form)
    loose = (option for form in forms for option in problem.choices if _loosely(option) == _loosely(form))
    return next(exact, next(loose, None))


def _by_label(problem: Problem, text: str) -> str | None:
    options = dict(zip(ascii_uppercase, problem.choices, strict=False))
    options |= dict(zip(problem.labels, problem.choices, strict=False))
    found = LABELLED.fullmatch(final_answer(text))
    return options.get(found[1].upper()) if found else None
