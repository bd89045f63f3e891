"""Countdown (Gandhi et al., 2024; Ye et al., 2025): reach a target by using each number once."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from .drawing import Row, Splits

LARGEST_NUMBER, TARGETS = 99, range(10, 101)
# A tenth of the targets, by how many numbers there are. Ye et al.'s test sets hold out the same ones.
HELD_OUT = {3: (22, 24, 25, 30, 32, 50, 65, 67, 96), 4: (14, 39, 41, 57, 62, 81, 87, 89, 96)}
# The digits are bounded because `int` refuses a very long number, and a reward must not raise on a bad text.
EQUATION = re.compile(r"\s*([0-9]{1,18})\s*([-+*/])\s*([0-9]{1,18})\s*=\s*([0-9]{1,18})\s*")
PROMPT = re.compile(r"\s*[0-9]+\s*(,\s*[0-9]+\s*){2,}")
SIGNS = str.maketrans("\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}", "*/-")

Column = NDArray[np.int32]
# The places of two numbers, and a sign.
Move = tuple[int, int, str]


def solves_countdown(prompt: str, text: str) -> bool:
    """Whether `text`, equations between newlines or commas, solves a prompt such as "15,44,79,50"."""
    if not PROMPT.fullmatch(prompt):
        raise ValueError(f"{prompt!r} is no Countdown prompt, which is numbers and then the target, as in 3,4,5,17.")
    *numbers, target = map(int, prompt.split(","))
    for equation in filter(str.strip, re.split(r"[\n,]", text.translate(SIGNS))):
        if not (found := EQUATION.fullmatch(equation)):
            return False
        left, right, result = int(found[1]), int(found[3]), int(found[4])
        for operand in (left, right):
            if operand not in numbers:
                return False
            numbers.remove(operand)
        if result != _result(left, found[2], right):
            return False
        numbers.append(result)
    return numbers == [target]


def _result(left: int, sign: str, right: int) -> int | None:
    if sign == "/":
        return left // right if right and left % right == 0 else None
    return {"+": left + right, "-": left - right, "*": left * right}[sign]


def _outcomes(
    numbers: list[Column], allowed: NDArray[np.bool_], moves: tuple[Move, ...] = ()
) -> Iterator[tuple[tuple[Move, ...], Column, NDArray[np.bool_]]]:
    """Every way to combine the numbers, depth first, for all puzzles at once: its result, and where it is allowed."""
    if len(numbers) == 1:
        yield moves, numbers[0], allowed
        return
    for i, j in combinations(range(len(numbers)), 2):
        low, high = np.minimum(numbers[i], numbers[j]), np.maximum(numbers[i], numbers[j])
        quotient = (high / np.maximum(low, 1)).astype(np.int32)
        rest = [column for place, column in enumerate(numbers) if place not in (i, j)]
        for sign, result in (("+", low + high), ("*", low * high), ("-", high - low)):
            yield from _outcomes([*rest, result], allowed, (*moves, (i, j, sign)))
        yield from _outcomes([*rest, quotient], allowed & (low > 0) & (quotient * low == high), (*moves, (i, j, "/")))


def _written(numbers: list[int], moves: Sequence[Move]) -> str:
    equations = []
    for i, j, sign in moves:
        right, left = numbers.pop(j), numbers.pop(i)
        if sign in "-/" and left < right:
            left, right = right, left
        numbers.append(_result(left, sign, right) or 0)
        equations.append(f"{left}{sign}{right}={numbers[-1]}")
    return "\n".join(equations)


def first_solutions(numbers: Column, targets: Column) -> dict[int, str]:
    """The first solution of each puzzle that has one, by its place. `numbers` has a row for each puzzle."""
    solutions, is_open = {}, np.ones(len(targets), dtype=bool)
    for moves, results, allowed in _outcomes(list(np.ascontiguousarray(numbers.T)), is_open.copy()):
        for place in np.flatnonzero((results == targets) & allowed & is_open).tolist():
            solutions[place], is_open[place] = _written(numbers[place].tolist(), moves), False
    return solutions


def _puzzles(rng: np.random.RandomState, size: int, count: int, choices: Sequence[int]) -> list[Row]:
    """A row keeps its target while numbers are drawn again, so that hard targets are as common as easy ones."""
    targets, rows = rng.choice(choices, size).astype(np.int32), [Row() for _ in range(size)]
    waiting, prompts = np.arange(size), set()
    while len(waiting):
        numbers = rng.randint(1, LARGEST_NUMBER + 1, (len(waiting), count), dtype=np.int32)
        filled = []
        for place, solution in first_solutions(numbers, targets[waiting]).items():
            prompt = ",".join(map(str, [*numbers[place].tolist(), targets[waiting[place]]]))
            if prompt not in prompts:
                prompts.add(prompt)
                rows[waiting[place]] = {"prompt": prompt, "completion": solution}
                filled.append(place)
        waiting = np.delete(waiting, filled)
    return rows


def countdown(train_size: int = 100_000, test_size: int = 1_000, seed: int = 0, *, numbers: int = 3) -> Splits:
    """No target of a test row is that of a training row."""
    # NumPy keeps the stream of this generator, and of no newer one, the same in every version.
    rng, held_out = np.random.RandomState(seed), HELD_OUT[numbers]
    test = _puzzles(rng, test_size, numbers, held_out)
    return {"train": _puzzles(rng, train_size, numbers, [t for t in TARGETS if t not in held_out]), "test": test}
