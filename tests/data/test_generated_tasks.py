"""Generated labels are checked by computing them again in another way."""

import json
import operator
import re
from fractions import Fraction
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pytest
from datasets import IterableDataset
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vdlm_hf.data.sources import DataOptions
from vdlm_hf.data.tasks import GENERATED_TASKS, solves_countdown
from vdlm_hf.data.tasks.countdown import first_solutions

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}


def some_rows(name):
    train, test = GENERATED_TASKS[name].rows(200, 100).values()
    return train + test


def numbers_in(text):
    return list(map(int, re.findall(r"\d+", text)))


@pytest.mark.parametrize("name", GENERATED_TASKS)
def test_rows_are_distinct_and_follow_the_seed(name):
    rows = GENERATED_TASKS[name].rows
    splits = rows(train_size=60, test_size=20)
    assert [(split, len(part)) for split, part in splits.items()] == [("train", 60), ("test", 20)]
    assert len({row["prompt"] for part in splits.values() for row in part}) == 80
    assert splits == rows(60, 20) != rows(60, 20, seed=1)
    assert rows(0, 20) == {"train": [], "test": splits["test"]}


def test_copied_values_are_in_the_prompt_and_new_in_the_test_rows():
    def columns(rows):
        values = [[line.partition(" is ")[2][:-1] for line in row["completion"].split("\n")] for row in rows]
        assert all(value in row["prompt"] for row, own in zip(rows, values, strict=True) for value in own)
        return [set(column) for column in zip(*values, strict=True)]

    (*trained, trained_emoji), (*tested, tested_emoji) = map(columns, GENERATED_TASKS["copying"].rows().values())
    assert [old & new for old, new in zip(trained, tested, strict=True)] == [set()] * 3
    assert len(tested_emoji & trained_emoji) > 100 and len(tested_emoji - trained_emoji) > 10


def test_sums_are_right():
    rows = some_rows("sums")
    for row in rows:
        given_numbers, (*steps, last) = numbers_in(row["prompt"]), row["completion"].split("\n")
        assert all(10 <= number <= 99 for number in given_numbers) and last == f"The answer is {sum(given_numbers)}."
        assert list(map(numbers_in, steps)) == [
            [sum(given_numbers[:i]), given_numbers[i], sum(given_numbers[: i + 1])]
            for i in range(1, len(given_numbers))
        ]
    assert {row["prompt"].count("Add") for row in rows} == {2, 3, 4}


@pytest.mark.parametrize(("name", "arms", "length"), [("path_star", 4, 6), ("path_star_large", 5, 10)])
def test_the_path_leads_from_the_hub_to_the_goal(name, arms, length):
    first_move_places = set()
    for row in some_rows(name):
        *ends, hub, goal = numbers_in(row["prompt"])
        edges, path = list(zip(ends[::2], ends[1::2], strict=True)), list(map(int, row["completion"].split("\n")))
        assert len(set(ends)) == len(edges) + 1 == arms * (length - 1) + 1
        assert (path[0], path[-1], len(path)) == (hub, goal, length) and set(pairwise(path)) <= set(edges)
        assert goal not in ends[::2] and ends[::2].count(hub) == arms
        first_move_places.add([target for source, target in edges if source == hub].index(path[1]))
    assert first_move_places == set(range(arms))


def reachable(numbers):
    if len(numbers) == 1:
        return set(numbers)
    results = set()
    for i, j in permutations(range(len(numbers)), 2):
        rest = [number for place, number in enumerate(numbers) if place not in (i, j)]
        for sign in "+-*/" if numbers[j] else "+-*":
            if (result := OPERATIONS[sign](numbers[i], numbers[j])) >= 0 and result == int(result):
                results |= reachable([*rest, int(result)])
    return results


@settings(max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 99) | st.integers(1, 6), min_size=3, max_size=4))
@example([99, 99, 99, 99])
def test_the_solver_solves_just_what_can_be_solved(numbers):
    targets = np.arange(101, dtype=np.int32)
    solutions = first_solutions(np.array([numbers] * len(targets), dtype=np.int32), targets)
    assert set(solutions) == reachable(numbers) & set(range(101))
    for target, text in solutions.items():
        prompt = ",".join(map(str, numbers))
        assert solves_countdown(f"{prompt},{target}", text) and not solves_countdown(f"{prompt},{target + 1}", text)


@pytest.mark.parametrize(("name", "count"), [("countdown", 3), ("countdown4", 4)])
def test_a_tenth_of_countdowns_targets_is_held_out(name, count):
    splits = GENERATED_TASKS[name].rows(2000, 200)
    trained, tested = ({numbers_in(row["prompt"])[count] for row in rows} for rows in splits.values())
    assert len(tested) == 9 and trained == set(range(10, 101)) - tested
    assert all(solves_countdown(row["prompt"], row["completion"]) for rows in splits.values() for row in rows)


@pytest.mark.parametrize("count", [3, 4])
def test_the_solver_gives_the_published_labels(count):
    if not (path := Path(__file__).parents[3] / f"shared/data/countdown/cd{count}_test.jsonl").is_file():
        pytest.skip("Countdown's files are absent.")
    rows = list(map(json.loads, path.read_text().splitlines()))
    puzzles = np.array([numbers_in(row["input"]) for row in rows], dtype=np.int32)
    labels = {place: row["output"].replace(",", "\n") for place, row in enumerate(rows)}
    assert first_solutions(puzzles[:, :-1], puzzles[:, -1]) == labels


@pytest.mark.parametrize(
    ("prompt", "text", "is_right"),
    [
        ("15,44,79,50", "44-15=29\n79-29=50", True),
        ("15,44,79,50", " 79 + 15 = 94, 94 − 44 = 50\n", True),
        ("4,4,10,10", "4÷4=1,10×1=10", True),
        ("4,5,10,10", "4/4=1,10*1=10", False),
        ("5,10,7,50", "5*10=50", False),
        ("5,10,7,50", "5+10=15,15+7=50", False),
        ("15,44,79,50", "15-44=-29,79+-29=50", False),
        ("7,2,10,30", "7/2=3,3*10=30", False),
        ("4,4,10,10", "4-4=0,10/0=10", False),
        ("15,44,79,50", "79-29=50,44-15=29", False),
        ("15,44,79,50", "44-15=29,79-29=50,So 50", False),
        ("15,44,79,50", f"44-15={'9' * 5000}", False),
        ("50,50,50,50", "", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_verifier(prompt, text, is_right):
    assert solves_countdown(prompt, text) is is_right


@given(st.text() | st.text("0123456789+-*/=,\n "))
def test_the_verifier_never_raises_on_a_text(text):
    assert not solves_countdown("1,1,1,99", text)


def test_the_verifier_refuses_another_tasks_prompt():
    with pytest.raises(ValueError, match="no Countdown prompt"):
        solves_countdown("What is 1 + 1?", "1+1=2")


def test_a_task_is_loaded_by_name_unless_a_local_one_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = DataOptions(dataset_name="sums")
    assert [split.to_list() for split in options.load()] == list(GENERATED_TASKS["sums"].rows().values())
    assert options.generated_task is GENERATED_TASKS["sums"]
    assert isinstance(options.load(streaming=True)[0], IterableDataset)
    with pytest.raises(ValueError, match="train and test"):
        DataOptions(dataset_name="sums", dataset_test_split="validation").load()
    row = {"prompt": "a", "completion": "b"}
    Path("sums").mkdir()
    Path("sums/train.jsonl").write_text(json.dumps(row))
    train, evaluation = options.load()
    assert (train.to_list(), evaluation, options.generated_task) == ([row], None, None)
    assert DataOptions(dataset_name="copying", eval_dataset_name="sums/train.jsonl").load()[1].to_list() == [row]
    assert len(DataOptions(dataset_name="sums", eval_dataset_name="copying").load()[1]) == 1000
