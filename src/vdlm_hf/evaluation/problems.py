"""One row of any task, and how worked examples are put before it."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

ANSWER_SPAN = "The answer is {}."


@dataclass(frozen=True)
class Problem:
    """
    Args:
        reference: A text that gets full marks.
        answer: What a text's answer is compared with. In multiple choice, one of `choices`.
        labels: The data's own names for the choices, where they are not A, B, C...
        group: A subject or subtask. It gets a score of its own, and supplies the worked examples.
        preamble: Instructions that come before any worked example.
        aliases: Other answers that count.
        is_open_ended: Whether the reference is only one of many right texts.
        tests: Code that raises unless the prompt's function is right.
    """

    prompt: str
    reference: str
    answer: str = ""
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    group: str = ""
    preamble: str = ""
    tests: str = ""
    aliases: tuple[str, ...] = ()
    is_open_ended: bool = False

    @property
    def question(self) -> tuple[str, tuple[str, ...]]:
        """All that a model is shown. Rows that share it are answered once."""
        return self.prompt, self.choices


def distinct_questions(problems: Sequence[Problem]) -> list[Problem]:
    """The first row of each question."""
    first: dict[object, Problem] = {}
    for problem in problems:
        first.setdefault(problem.question, problem)
    return list(first.values())


def continuation(prompt: str, text: str) -> str:
    """`text` as it follows `prompt`."""
    return f" {text}" if prompt[-1:].strip() else text


def with_shots(
    problems: Sequence[Problem], pool: Sequence[Problem], count: int, seed: int, in_order: bool
) -> list[Problem]:
    """Each problem with its whole prompt. Examples come from its group, if `pool` has groups, and are never itself."""
    by_group, copies = defaultdict(list), Counter((example.group, example.prompt) for example in pool)
    for example in pool:
        by_group[example.group].append(example)
    prompted = []
    for problem in problems:
        group = problem.group if problem.group in by_group else ""
        examples, own = by_group[group], copies[group, problem.prompt]
        if (others := len(examples) - own) < count:
            raise ValueError(
                f"{count} worked examples are needed, but {problem.group or 'the data'} has {others}. "
                "Lower --num_fewshot, or name a file of examples with --fewshot_data."
            )
        rng = random.Random(f"{seed} {problem.prompt}")
        drawn = examples[: count + own] if in_order else rng.sample(examples, count + own)
        shots = [shot for shot in drawn if shot.prompt != problem.prompt][:count]
        worked = "".join(f"{shot.prompt}{continuation(shot.prompt, shot.reference)}\n\n" for shot in shots)
        prompted.append(replace(problem, prompt=problem.preamble + worked + problem.prompt, preamble=""))
    return prompted


def cut_at(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop and stop in text), default=len(text))]
