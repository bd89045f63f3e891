"""The tasks of own_data.py: their rows, and how texts are scored."""

import sys
from dataclasses import dataclass, field

from vdlm_hf.data.reading import load_rows
from vdlm_hf.data.tasks import GENERATED_TASKS, solves_countdown
from vdlm_hf.evaluation.answers import ends_in
from vdlm_hf.evaluation.metrics import bleu
from vdlm_hf.evaluation.problems import ANSWER_SPAN
from vdlm_hf.evaluation.tasks import BENCHMARKS

WITHOUT_FILES = ("copying", "sums", "words500", "path_star", "path_star_large")
TASKS = (*WITHOUT_FILES, "countdown", "countdown4", "e2e", "webnlg", "qa2", "qa16")
DEVELOPMENT_ROWS, FEW_WORD_PROBLEMS = 200, 500
IS_RIGHT = {
    "exact": lambda row, text: text == row["completion"],
    "solved": lambda row, text: solves_countdown(row["prompt"], text),
    "answer": lambda row, text: ends_in(text, row["answer"]),
}


@dataclass
class Task:
    train: list
    dev: list
    test: list
    metric: str
    notes: dict = field(default_factory=dict)

    def score(self, rows, text_of):
        """Figures from 0 to 100, and whether each row is right unless the metric is BLEU."""
        if self.metric != "bleu":
            correct = [IS_RIGHT[self.metric](row, text_of[row["prompt"]]) for row in rows]
            return {"metric": self.metric, "score": 100 * sum(correct) / len(correct)}, correct
        parts = {"score": rows, "seen": [], "unseen": []}
        for row in rows:
            if row.get("seen") is not None:
                parts["seen" if row["seen"] else "unseen"].append(row)
        return {"metric": "bleu"} | {name: _bleu(part, text_of) for name, part in parts.items() if part}, None


def _bleu(rows, text_of):
    return bleu(*zip(*((row["prompt"], row["completion"], text_of[row["prompt"]]) for row in rows), strict=True))


def _pairs(rows):
    return [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]


def _puzzle(prompt):
    *numbers, target = map(int, prompt.split(","))
    return *sorted(numbers), target


def _countdown(name, folder):
    public = load_rows(folder / f"cd{4 if name == 'countdown4' else 3}_test.jsonl")
    test = [{"prompt": row["input"], "completion": row["output"].replace(",", "\n")} for row in public]
    puzzles, rows = {_puzzle(row["prompt"]) for row in test}, GENERATED_TASKS[name].rows()["train"]
    kept = [row for row in rows if _puzzle(row["prompt"]) not in puzzles]
    notes = {"removed_as_in_test": len(rows) - len(kept)}
    return Task(kept[DEVELOPMENT_ROWS:], kept[:DEVELOPMENT_ROWS], test, "solved", notes)


def _benchmark_rows(name, path, split):
    return [
        {"prompt": problem.prompt, "completion": problem.reference}
        | ({"answer": ANSWER_SPAN.format(problem.answer)} if problem.answer else {})
        for problem in BENCHMARKS[name].load(path, split)
    ]


def load_task(name, data):
    if name == "words500":
        train, test = map(_pairs, GENERATED_TASKS["word_problems"].rows().values())
        return Task(train[:FEW_WORD_PROBLEMS], train[-DEVELOPMENT_ROWS:], test, "exact")
    if name in WITHOUT_FILES:
        train, test = GENERATED_TASKS[name].rows().values()
        return Task(train[DEVELOPMENT_ROWS:], train[:DEVELOPMENT_ROWS], test, "exact")
    if data is None:
        sys.exit(f"{name} is scored on public data. Name its folder with --data.")
    if name.startswith("countdown"):
        return _countdown(name, data / "countdown")
    if name == "e2e":
        return Task(*(_benchmark_rows(name, data / name, split) for split in ("train", "validation", "test")), "bleu")
    if name == "webnlg":
        files = (min(data.glob(f"webnlg/{split}.jsonl*")) for split in ("train", "dev", "test"))
        train, development, test = (load_rows(file).to_list() for file in files)
        return Task(_pairs(train), _pairs(development), test, "bleu")
    files = (min(data.glob(f"babi/en-valid-10k/{name}_{split}.txt*")) for split in ("train", "valid", "test"))
    return Task(*(_benchmark_rows("babi", file, None) for file in files), "answer")
