"""From one text a row to a task's scores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, stdev

from tqdm.auto import tqdm

from .answers import chosen_options, last_span
from .execution import runs_to_the_end
from .metrics import bleu, match_rate, matches
from .problems import Problem
from .restaurants import distinct_share, slot_accuracy
from .stated_answers import gives_answer

BLEU_PARTS = 20
# Shorter references, however many, are answers and not prose.
LEAST_PROSE_WORDS = 6
# A last span that more of the references share is a closing formula, and no answer.
MOST_SHARED_ENDING = 0.9


@dataclass
class Grades:
    """`score` is `metric` from 0 to 1. `correct` has an entry a row, unless the metric is of the whole corpus.

    Such a metric cannot be averaged over a group's rows, so it gives the figures of `groups` itself.
    """

    metric: str
    score: float
    stderr: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    correct: list[bool] | None = None
    chance: float | None = None
    groups: dict[str, dict[str, float | None]] = field(default_factory=dict)


Grader = Callable[[Sequence[Problem], Sequence[str]], Grades]


def standard_error(values: Sequence[float]) -> float | None:
    return stdev(map(float, values)) / len(values) ** 0.5 if len(values) > 1 else None


def _share(metric: str, correct: list[bool], chance: float | None = None, **metrics: float) -> Grades:
    return Grades(metric, fmean(correct), standard_error(correct), {metric: fmean(correct)} | metrics, correct, chance)


def _guessing(problems: Sequence[Problem]) -> tuple[float, float]:
    """The scores of answering with a random row's answer, and with the commonest one, within each group."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for problem in problems:
        answers[problem.group][problem.answer] += 1
    totals = Counter(problem.group for problem in problems)
    at_random = fmean(answers[p.group][p.answer] / totals[p.group] for p in problems)
    return at_random, sum(max(counts.values()) for counts in answers.values()) / len(problems)


def by_answer(is_right: Callable[[Problem, str], bool]) -> Grader:
    def grade(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
        chance, commonest = _guessing(problems)
        correct = [is_right(problem, text) for problem, text in zip(problems, texts, strict=True)]
        return _share("accuracy", correct, chance, commonest_answer_accuracy=commonest)

    return grade


def by_option(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
    chosen = chosen_options(problems, texts)
    correct = [option == problem.answer for problem, option in zip(problems, chosen, strict=True)]
    chance = fmean(problem.choices.count(problem.answer) / len(problem.choices) for problem in problems)
    return _share("accuracy", correct, chance, no_option_named=chosen.count(None) / len(chosen))


def by_running(problems: Sequence[Problem], texts: Sequence[str], seconds: float, megabytes: int) -> Grades:
    programs = [f"{problem.prompt}{text}\n\n{problem.tests}\n" for problem, text in zip(problems, texts, strict=True)]
    progress = tqdm(programs, desc="Running tests", disable=None)
    return _share("pass@1", [runs_to_the_end(program, seconds, megabytes) for program in progress])


def _columns(problems: Sequence[Problem]) -> tuple[list[str], list[str]]:
    return [problem.prompt for problem in problems], [problem.reference for problem in problems]


def by_verifier(verify: Callable[[str, str], bool]) -> Grader:
    def grade(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
        correct = [verify(problem.prompt, text) for problem, text in zip(problems, texts, strict=True)]
        return _share("solved", correct, exact_match=match_rate(*_columns(problems), texts))

    return grade


def _bleu_with_error(rows: Sequence[tuple[str, str, str]]) -> tuple[float, float | None]:
    """`rows` are prompts, references and texts. The error is on the scale of a score, from 0 to 1."""
    # BLEU is no mean over rows, so its error comes from the spread between disjoint parts of the prompts.
    part_of = {prompt: place % BLEU_PARTS for place, prompt in enumerate(dict.fromkeys(row[0] for row in rows))}
    parts = defaultdict(list)
    for row in rows:
        parts[part_of[row[0]]].append(row)
    stderr = standard_error([bleu(*zip(*part, strict=True)) / 100 for part in parts.values()])
    return bleu(*zip(*rows, strict=True)), stderr


def by_bleu(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
    """Of all rows, and of each group apart."""
    rows = list(zip(*_columns(problems), texts, strict=True))
    score, stderr = _bleu_with_error(rows)
    grades = Grades("bleu", score / 100, stderr, {"bleu": score})
    for name in dict.fromkeys(problem.group for problem in problems if problem.group):
        own = [row for row, problem in zip(rows, problems, strict=True) if problem.group == name]
        score, stderr = _bleu_with_error(own)
        grades.metrics[f"bleu_{name}"] = score
        grades.groups[name] = {"score": score / 100, "stderr": stderr, "rows": len(own)}
    return grades


def as_descriptions(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
    prompts, references = _columns(problems)
    asked, written = zip(*dict.fromkeys(zip(prompts, texts, strict=True)), strict=True)
    grades = by_bleu(problems, texts)
    grades.metrics |= {
        "slot_accuracy": slot_accuracy(asked, written),
        "slot_accuracy_of_references": slot_accuracy(prompts, references),
        "distinct_1": distinct_share(written, 1),
        "distinct_2": distinct_share(written, 2),
        "distinct_texts": len(set(written)) / len(written),
    }
    return grades


def token_f1(reference: str, text: str) -> float:
    wanted, written = Counter(reference.split()), Counter(text.split())
    return 2 * (wanted & written).total() / total if (total := wanted.total() + written.total()) else 1.0


def as_inversions(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
    prompts, references = _columns(problems)
    pairs = list(zip(references, texts, strict=True))
    f1 = fmean(token_f1(reference, text) for reference, text in pairs)
    correct = [reference.strip() == text.strip() for reference, text in pairs]
    return _share("exact_match", correct, bleu=bleu(prompts, references, texts), token_f1=f1)


def as_completions(problems: Sequence[Problem], texts: Sequence[str]) -> Grades:
    """The one scorer of a user's rows. The headline, first in `metrics`, is the score that fits them.

    That is of the option if rows have `choices`, of the answer if they have `answer`, BLEU if they are free text, and
    otherwise of the whole text.
    """
    if problems[0].choices:
        return by_option(problems, texts)
    prompts, references = _columns(problems)
    exact = matches(prompts, references, texts)
    metrics = {"exact_match": fmean(exact), "bleu": bleu(prompts, references, texts)}
    if problems[0].answer:
        return _share("answer_accuracy", _right_answers(problems, texts), _guessing(problems)[0], **metrics)
    endings = [last_span(reference) for reference in references]
    if max(Counter(endings).values()) <= MOST_SHARED_ENDING * len(endings):
        metrics["answer_accuracy"] = match_rate(prompts, endings, [last_span(text) for text in texts])
    grades = by_bleu(problems, texts) if _is_free_text(problems) else _share("exact_match", exact)
    grades.metrics |= metrics
    return grades


def _right_answers(problems: Sequence[Problem], texts: Sequence[str]) -> list[bool]:
    """Any answer of a prompt's rows counts. Case does only where answers differ in nothing else, as mW and MW do."""
    spellings = Counter(answer.casefold() for answer in {problem.answer for problem in problems})
    accepted = defaultdict(list)
    for problem in dict.fromkeys(problems):
        accepted[problem.prompt].append(problem)

    @cache
    def is_right(prompt: str, text: str) -> bool:
        spelt = (p for p in accepted[prompt] if spellings[p.answer.casefold()] == 1 or p.answer in text)
        return any(gives_answer(problem, text) for problem in spelt)

    return [is_right(problem.prompt, text) for problem, text in zip(problems, texts, strict=True)]


def _is_free_text(problems: Sequence[Problem]) -> bool:
    """Whether most rows continue plain text, or are one of several wordings in prose for their prompt."""
    wordings = Counter(prompt for prompt, _ in {(problem.prompt, problem.reference) for problem in problems})
    is_prose = fmean(len(problem.reference.split()) for problem in problems) >= LEAST_PROSE_WORDS
    return fmean(p.is_open_ended or (is_prose and wordings[p.prompt] > 1) for p in problems) > 0.5
