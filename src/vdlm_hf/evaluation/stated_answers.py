"""Whether a text gives a row's `answer`, which may be a whole span or only a number or a few words of one."""

import re
from decimal import Decimal

from ..data.splitting import split_text
from .answers import ANSWER_MARK, ends_in, final_answer, same_words
from .problems import Problem

# All that hangs on a digit is one token, so that 3 is not found in 0.3, -3, 1/3, 10:3 or B3.
NUMERIC = r"(?:(?<![\w)])[-\u2212])?[$£€]?[a-z]*(?:(?<![\w.])\.)?\d(?:[a-z\d]|[.,/:^](?=\d))*"
# Chinese and Japanese put no spaces between words.
TOKEN = re.compile(rf"{NUMERIC}|[\u3040-\u9fff]|[^\W\d\u3040-\u9fff]+(?:['\u2019]\w+)?|[^\w\s.!\"*`。]")
DECIMAL = re.compile(r"-?(?:(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?|\.\d+)")
NEGATION = re.compile(r"\b(?:not|never|neither)\b|n['\u2019]t\b")

Token = str | Decimal


def gives_answer(problem: Problem, text: str) -> bool:
    """The row's reference shows where a text states its answer, and in what words."""
    if text.strip() == problem.reference.strip():
        return True
    return any(_gives(answer, problem.reference, text) for answer in (problem.answer, *problem.aliases))


def _gives(answer: str, reference: str, text: str) -> bool:
    if ends_in(text, answer) or same_words(Problem("", "", answer), text):
        return True
    wanted = _tokens(answer)
    model, given = _answer_spans(wanted, split_text(reference).spans, split_text(text).spans)
    if len(NEGATION.findall(given.casefold())) != len(NEGATION.findall(model.casefold())):
        return False
    if len(wanted) == 1 and isinstance(wanted[0], Decimal):
        return _stated_number(wanted[0], model, given) == wanted[0]
    return bool(wanted) and bool(_neighbours(wanted, _tokens(model)) & _neighbours(wanted, _tokens(given)))


def _tokens(text: str) -> list[Token]:
    tokens = TOKEN.findall(text.casefold())
    bare = (re.sub("[$£€]", "", token).replace("\u2212", "-") for token in tokens)
    return [Decimal(n.replace(",", "")) if DECIMAL.fullmatch(n) else t for t, n in zip(tokens, bare, strict=True)]


def _neighbours(wanted: list[Token], tokens: list[Token]) -> set[tuple[Token, Token]]:
    """What stands before and after each occurrence of `wanted`."""
    padded, size = ["", *tokens, ""], len(wanted)
    starts = (start for start, token in enumerate(tokens) if token == wanted[0])
    return {(padded[start], padded[start + size + 1]) for start in starts if tokens[start : start + size] == wanted}


def _answer_spans(wanted: list[Token], reference: tuple[str, ...], text: tuple[str, ...]) -> tuple[str, str]:
    """The reference's last span that holds the answer, and the text's span in that place."""
    holding = [place for place, span in enumerate(reference) if wanted and _neighbours(wanted, _tokens(span))]
    if not holding or not text:
        return "", "".join(text[-1:])
    place = holding[-1]
    ending = reference[place + 1 :]
    if ending and text[-len(ending) :] == ending:
        return reference[place], "".join(text[: -len(ending)][-1:])
    return reference[place], text[0 if ending and place == 0 else -1]


def _stated_number(wanted: Decimal, model: str, given: str) -> Token | None:
    """The number in the answer's place, if `given` has as many as `model`. Else the one it marks, or its last."""
    expected, found = _numerals(model), _numerals(given)
    if wanted in expected and len(expected) == len(found):
        return found[::-1][expected[::-1].index(wanted)]
    if ANSWER_MARK.search(given):
        found = _numerals(final_answer(given).rpartition("=")[2])[:1]
    return found[-1] if found else None


def _numerals(text: str) -> list[Token]:
    return [token for token in _tokens(text) if isinstance(token, Decimal) or re.search(r"\d", token)]
