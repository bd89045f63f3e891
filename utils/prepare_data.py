"""Print a benchmark's rows as JSON Lines for `vdlm train`, with the prompts of `vdlm evaluate --num_fewshot 0`.

python utils/prepare_data.py babi qa2_train.txt.gz > train.jsonl
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from vdlm_hf.evaluation.problems import ANSWER_SPAN, Problem
from vdlm_hf.evaluation.tasks import BENCHMARKS

NAME_SLOT = re.compile(r"\b(name|near)\[([^\]]+)\]")


def training_row(problem: Problem) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": problem.prompt, "completion": problem.reference}
    if problem.choices:
        # An option is compared whole with the last span, so `steps` keeps it from being split.
        return row | {"steps": [problem.reference], "answer": problem.answer, "choices": problem.choices}
    return row | {"answer": ANSWER_SPAN.format(problem.answer)} if problem.answer else row


def renamed(rows: Sequence[dict[str, str]], seed: int) -> Iterator[dict[str, str]]:
    """A copy of each E2E row whose completion states its names, with a random `name` and `near` of other rows.

    A name predicts the other slots, and without these a model learns to lean on it.
    """
    rng, known = random.Random(seed), sorted({slot for row in rows for slot in NAME_SLOT.findall(row["prompt"])})
    for row in rows:
        slots = NAME_SLOT.findall(row["prompt"])
        new = {old.lower(): rng.choice([name for kind, name in known if kind == slot]) for slot, old in slots}
        if new and all(old in row["completion"].lower() for old in new):
            yield {column: _replaced(row[column], new) for column in ("prompt", "completion")}


def _replaced(text: str, new: dict[str, str]) -> str:
    olds = "|".join(map(re.escape, sorted(new, key=len, reverse=True)))
    return re.sub(olds, lambda found: new[found[0].lower()], text, flags=re.IGNORECASE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["babi", "gsm8k", "arc_challenge", "piqa", "e2e", "webnlg"])
    parser.add_argument("path", nargs="?", help="a file or the data set's folder (default: the Hub's copy)")
    parser.add_argument("--split", default="train", help="the split of a folder or of the Hub's copy")
    parser.add_argument("--renamed", action="store_true", help="e2e: add copies with other restaurants' names")
    args = parser.parse_args()
    if args.renamed and args.task != "e2e":
        parser.error("--renamed belongs to the task e2e.")
    benchmark = BENCHMARKS[args.task]
    try:
        problems = benchmark.prompted(benchmark.load(args.path, args.split), num_fewshot=0)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    rows = list(map(training_row, problems))
    for row in [*rows, *(renamed(rows, seed=0) if args.renamed else ())]:
        print(json.dumps(row))


if __name__ == "__main__":
    main()
