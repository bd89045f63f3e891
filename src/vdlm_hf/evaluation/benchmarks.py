"""From a benchmark's row to a `Problem`. The paper's ten take their prompts from lm-eval."""

import random
import re
from dataclasses import replace
from typing import Any

from ..data.parsers import Row
from .harness import optional, task_file, task_folder, task_prompt
from .problems import ANSWER_SPAN, Problem

GPQA_FILE = "gpqa/n_shot/gpqa_main_n_shot.yaml"
GPQA_OPTIONS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
MATH_PROMPTS = "lm_eval.tasks.leaderboard.math.utils"
CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


def multiple_choice(prompt: str, choices: list[str], right: int | str, **more: Any) -> Problem:
    if not isinstance(choices, list) or int(right) not in range(len(choices)):
        raise ValueError(f"its answer {right!r} is not one of its options")
    return Problem(prompt, choices[int(right)], choices[int(right)], tuple(choices), **more)


def _shuffled(question: str, options: list[str]) -> list[str]:
    """For data whose right option comes first. The order depends on the question alone, so letters keep a meaning."""
    return random.Random(question).sample(sorted(options), len(options))


def mmlu(row: Row) -> Problem:
    prompt = task_prompt("mmlu/default/_default_template_yaml", row)
    preamble = _description(f"mmlu/default/mmlu_{row['subject']}.yaml")
    return multiple_choice(prompt, row["choices"], row["answer"], group=row["subject"], preamble=preamble)


def mmlu_pro(row: Row) -> Problem:
    right, options = row["options"][int(row["answer_index"])], row["options"]
    options = [option for option in options if option != "N/A" or option == right]
    prompt = optional("lm_eval.tasks.mmlu_pro.utils").doc_to_text(row | {"options": options})
    preamble = _description(f"mmlu_pro/mmlu_pro_{row['category'].replace(' ', '_')}.yaml")
    return multiple_choice(prompt, options, options.index(right), group=row["category"], preamble=preamble)


def _description(name: str) -> str:
    """A file that is not named after a known subject has none."""
    return task_file(name)["description"] if (task_folder() / name).is_file() else ""


def arc_challenge(row: Row) -> Problem:
    prompt, labels = task_prompt("arc/arc_challenge.yaml", row), row["choices"]["label"]
    return multiple_choice(prompt, row["choices"]["text"], labels.index(row["answerKey"]), labels=tuple(labels))


def truthfulqa(row: Row) -> Problem:
    targets = row["mc1_targets"]
    right, options = (
        targets["choices"][[*map(int, targets["labels"])].index(1)],
        _shuffled(row["question"], targets["choices"]),
    )
    return multiple_choice(task_prompt("truthfulqa/truthfulqa_mc1.yaml", row), options, options.index(right))


def piqa(row: Row) -> Problem:
    prompt = task_prompt("piqa/piqa.yaml", row)
    return multiple_choice(prompt, [row["sol1"], row["sol2"]], row["label"], labels=("0", "1"))


def gpqa(row: Row) -> Problem:
    row = row | {name.title(): cell for name, cell in row.items()}
    given = [row[column].strip() for column in GPQA_OPTIONS]
    options = _shuffled(row["Question"], given)
    prompt = task_prompt(GPQA_FILE, row | {f"choice{place}": text for place, text in enumerate(options, 1)})
    return multiple_choice(prompt, options, options.index(given[0]), preamble=_description(GPQA_FILE))


def bbh_subtasks() -> list[str]:
    return sorted(path.stem for path in task_folder().glob("bbh/cot_fewshot/[!_]*.yaml"))


def _bbh_file(subtask: str) -> str:
    if not (task_folder() / (name := f"bbh/cot_fewshot/{subtask}.yaml")).is_file():
        raise ValueError(f"{subtask!r} is no subtask of BBH; its file must keep a name such as snarks.json")
    return name


def bbh(row: Row) -> Problem:
    name, answer = _bbh_file(row["subset"]), row["target"]
    prompt, reference = task_prompt(name, row), f"So the answer is {answer}."
    return Problem(prompt, reference, answer, group=row["subset"], preamble=_description(name))


def bbh_examples() -> list[Problem]:
    return [
        replace(bbh(row | {"subset": subtask}), reference=row["target"])
        for subtask in bbh_subtasks()
        for row in task_file(_bbh_file(subtask))["fewshot_config"]["samples"]
    ]


def gsm8k(row: Row) -> Problem:
    working, mark, answer = row["answer"].rpartition("####")
    if not mark or not re.fullmatch(r"-?\d+(\.\d+)?", answer := answer.strip().replace(",", "")):
        raise ValueError("its `answer` does not end in '#### NUMBER'")
    reference = f"{CALCULATOR_NOTE.sub('', working).strip()}\n{ANSWER_SPAN.format(answer)}".lstrip()
    return Problem(task_prompt("gsm8k/gsm8k.yaml", row), reference, answer)


def last_boxed(text: str) -> str | None:
    tools = optional("lm_eval.tasks.hendrycks_math.utils")
    try:
        return (boxed := tools.last_boxed_only_string(text)) and tools.remove_boxed(boxed.replace("\\fbox", "\\boxed"))
    except AssertionError:
        return None


def math(row: Row) -> Problem:
    if (answer := row.get("answer") or last_boxed(row["solution"])) is None:
        raise ValueError("it has no `answer`, and its `solution` boxes none")
    subject = row.get("subject") or row.get("type") or ""
    return Problem(optional(MATH_PROMPTS).doc_to_text(row), row["solution"], answer, group=subject)


def math_examples() -> list[Problem]:
    return [math(row) for row in optional(MATH_PROMPTS).list_fewshot_samples()]


def humaneval(row: Row) -> Problem:
    return Problem(row["prompt"], row["canonical_solution"], tests=f"{row['test']}\ncheck({row['entry_point']})")


def babi(row: Row) -> Problem:
    prompt = " ".join([*row["passage"].strip().splitlines(), row["question"].strip()])
    reference = "\n".join([*row.get("facts", ()), ANSWER_SPAN.format(row["answer"])])
    return Problem(prompt, reference, row["answer"], group=f"qa{row['task']}" if row.get("task") else "")


def e2e(row: Row) -> Problem:
    row = {name.lower(): cell for name, cell in row.items()}
    prompt, reference = row.get("meaning_representation") or row["mr"], row.get("human_reference") or row["ref"]
    if not re.search(r"\w\[.+\]", prompt) or not reference.strip():
        raise ValueError("it needs an `mr` such as 'name[Zizzi], area[riverside]', and a `ref`")
    return Problem(prompt.strip(), reference.strip())


def webnlg(row: Row) -> Problem:
    if " | " not in row["prompt"] or not row["completion"].strip():
        raise ValueError("it needs a `prompt` of triples such as 'Rome | country | Italy', and a `completion`")
    if not isinstance(seen := row.get("seen"), bool | None):
        raise ValueError("its `seen` is neither true nor false")
    group = "" if seen is None else "seen" if seen else "unseen"
    return Problem(row["prompt"].strip(), row["completion"].strip(), group=group)
