"""Read the files that benchmarks' authors publish, as rows in the layout of their Hub copies."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from ..data.parsers import Row
from ..data.reading import load_rows, open_text

BABI_LINE = re.compile(r"(\d+) +([^\t]+?)(?: *\t([^\t]+)\t *(\d+(?: +\d+)*))?")
MMLU_LETTERS = ("A", "B", "C", "D")


def read_rows(path: Path) -> list[Row]:
    return load_rows(path).to_list()


def read_babi(path: Path) -> list[Row]:
    rows, previous, task = [], 0, re.match(r"qa(\d+)_", path.name)
    story: dict[int, str] = {}
    for number, line in enumerate(_lines(path), 1):
        if not line:
            continue
        found = BABI_LINE.fullmatch(line)
        if not found or int(found[1]) not in (1, previous + 1) or ("?" in found[2] and not found[3]):
            raise ValueError(
                f"{path}: line {number} is not bAbI's format. Lines count up from 1 in each story, and read "
                "'N sentence' or 'N question<TAB>answer<TAB>supporting line numbers'."
            )
        previous, text, answer = int(found[1]), found[2], found[3]
        if previous == 1:
            story = {}
        if answer is None:
            story[previous] = text
            continue
        support = [int(place) for place in found[4].split()]
        if not set(support) <= set(story):
            raise ValueError(f"{path}: line {number} cites a fact that its story lacks. Repair or remove it.")
        row = {"passage": "\n".join(story.values()), "question": text, "answer": answer.strip()}
        rows.append(row | {"facts": [story[place] for place in support], "task": task and task[1]})
    return rows


def read_mmlu(path: Path) -> list[Row]:
    subject, rows = re.sub(r"_(test|dev|val)$", "", _stem(path)), []
    records = csv.reader(io.StringIO(_text(path), newline=""))
    for cells in records:
        # A spreadsheet may add empty columns.
        cells = cells[:6] + [cell for cell in cells[6:] if cell.strip()]
        if not "".join(cells).strip():
            continue
        if len(cells) != 6 or cells[5].strip() not in MMLU_LETTERS:
            raise ValueError(
                f"{path}: line {records.line_num} is not MMLU's format, which is a question, four options and "
                "the right letter, separated by commas, with no header."
            )
        answer = MMLU_LETTERS.index(cells[5].strip())
        rows.append({"question": cells[0], "choices": cells[1:5], "answer": answer, "subject": subject})
    return rows


def read_piqa(path: Path) -> list[Row]:
    rows, labels_path = read_rows(path), path.with_name(f"{_stem(path)}-labels.lst")
    if "label" in rows[0]:
        return rows
    labels = _text(labels_path).split() if labels_path.is_file() else []
    if len(labels) != len(rows):
        raise ValueError(f"{path} has {len(rows)} rows, so {labels_path.name} must lie beside it with as many labels.")
    return [row | {"label": label} for row, label in zip(rows, labels, strict=True)]


def read_bbh(path: Path) -> list[Row]:
    match _json(path):
        case {"examples": [*rows]} if all(isinstance(row, dict) for row in rows):
            return [row | {"subset": _stem(path)} for row in rows]
    raise ValueError(f"{path} has no list of `examples`. Name a task file of BIG-Bench Hard, or its folder.")


def read_truthfulqa(path: Path) -> list[Row]:
    try:
        return [
            row | {"mc1_targets": {"choices": list(row["mc1_targets"]), "labels": list(row["mc1_targets"].values())}}
            for row in _json(path)
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a list of rows with `mc1_targets`. Name TruthfulQA's mc_task.json."
        ) from error


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]


def _text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in _text(path).split("\n")]


def _json(path: Path) -> Any:
    try:
        return json.loads(_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}). Name the authors' JSON file, or its folder.") from error
