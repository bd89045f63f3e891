"""A run's rows, split once for training, development and evaluation."""

from dataclasses import dataclass

from datasets import Dataset

from ..data.examples import prompt_and_completion
from ..data.holdout import hold_out

# Shares of the distinct prompts, and their caps.
EVALUATION_SHARE, MOST_EVALUATION_PROMPTS = 0.1, 1000
DEVELOPMENT_SHARE, MOST_DEVELOPMENT_PROMPTS = 0.04, 300


@dataclass(frozen=True)
class Splits:
    """Development rows choose settings, and may be too few to exist. Evaluation rows never choose anything.

    `given` is the training data whole and in the user's order, for errors that name a row.
    """

    given: Dataset
    train: Dataset
    development: Dataset | None
    evaluation: Dataset


def split_rows(given: Dataset, evaluation: Dataset | None, seed: int) -> Splits:
    train = given
    if evaluation is None:
        train, evaluation = _hold_out(train, EVALUATION_SHARE, MOST_EVALUATION_PROMPTS, seed)
    if evaluation is None:
        raise ValueError("Too few distinct prompts to hold a tenth out. Give ten or more, or --eval_dataset_name.")
    return Splits(given, *_hold_out(train, DEVELOPMENT_SHARE, MOST_DEVELOPMENT_PROMPTS, seed), evaluation)


def _hold_out(rows: Dataset, share: float, most: int, seed: int) -> tuple[Dataset, Dataset | None]:
    pairs = (prompt_and_completion(row, number) for number, row in enumerate(rows.to_list(), 1))
    keys = [prompt or str(target or number) for number, (prompt, target) in enumerate(pairs)]
    kept, held = hold_out(keys, share, most, seed)
    return _select(rows, kept), _select(rows, held) if held else None


def _select(rows: Dataset, indices: list[int]) -> Dataset:
    return Dataset(rows.with_format("arrow")[indices])
