"""Pair texts that were written elsewhere with a task's rows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..data.examples import as_text, prompt_and_completion
from ..data.reading import load_rows
from .posing import PosedTask
from .problems import Problem, distinct_questions


def given_texts(predictions: str | Path | Sequence[str], posed: PosedTask, prompt_column: str | None) -> list[str]:
    """One text for each problem: by prompt if the predictions have prompts, and otherwise in order."""
    if not isinstance(predictions, str | Path):
        return _in_order([as_text(cell, "text", number) for number, cell in enumerate(predictions, 1)], posed.scored)
    if not Path(predictions).expanduser().is_file() or "text" not in (rows := load_rows(predictions)).column_names:
        raise ValueError(f'{predictions} must be a file with a line such as {{"text": "..."}} for each row.')
    texts = [as_text(cell, "text", number) for number, cell in enumerate(rows["text"][:], 1)]
    names = {name.casefold(): name for name in rows.column_names}
    key = next((key for key in ((prompt_column or "prompt").casefold(), "prompt", "messages") if key in names), None)
    if key is None:
        return _in_order(texts, posed.scored)
    role = "messages" if key == "messages" else "prompt"
    prompts = [prompt_and_completion({role: cell}, n)[0] or "" for n, cell in enumerate(rows[names[key]][:], 1)]
    return _by_prompt([_spaced(prompt) for prompt in prompts], texts, posed)


def _spaced(prompt: str) -> str:
    return " ".join(prompt.split())


def _in_order(texts: list[str], problems: Sequence[Problem]) -> list[str]:
    """From a text for each row, or for each distinct question."""
    questions = distinct_questions(problems)
    if len(texts) == len(problems):
        return texts
    if len(texts) == len(questions):
        text_of = {problem.question: text for problem, text in zip(questions, texts, strict=True)}
        return [text_of[problem.question] for problem in problems]
    distinct = f" ({len(questions)} distinct prompts)" if len(questions) < len(problems) else ""
    raise ValueError(
        f"There are {len(texts)} predictions for {len(problems)} rows{distinct}. Give one each, in the data's order."
    )


def _by_prompt(prompts: list[str], texts: list[str], posed: PosedTask) -> list[str]:
    # A prediction may have its row's prompt bare or as it was posed. Rows past the limit may have predictions too.
    own = [_spaced(problem.prompt) for problem in posed.scored]
    bare = {_spaced(problem.prompt): prompt for problem, prompt in zip(posed.problems, own, strict=True)}
    bare |= {(prompt := _spaced(problem.prompt)): prompt for problem in posed.all_rows}
    if strangers := [number for number, prompt in enumerate(prompts, 1) if prompt not in bare]:
        if len(prompts) in (len(own), len(distinct_questions(posed.scored))):
            # Prompts with other worked examples, or without the task's frame, can still confirm the order.
            pairs = zip(_in_order(prompts, posed.scored), own, strict=True)
            if all(given and (given in prompt or prompt in given) for given, prompt in pairs):
                return _in_order(texts, posed.scored)
        raise ValueError(
            f"Prediction {strangers[0]} is for the prompt {prompts[strangers[0] - 1][:80]!r}, which the data lacks. "
            "Check --data and --split. To pair by position, remove the prompts from the predictions."
        )
    given, asked = defaultdict(list), defaultdict(list)
    for prompt, text in zip(prompts, texts, strict=True):
        given[bare[prompt]].append(text)
    for prompt, problem in zip(own, posed.scored, strict=True):
        asked[prompt].append(problem)
    paired = {}
    for prompt, problems in asked.items():
        try:
            paired[prompt] = iter(_in_order(given[prompt], problems))
        except ValueError as error:
            raise ValueError(f"For the prompt {prompt[:80]!r}: {error}") from error
    return [next(paired[prompt]) for prompt in own]
