"""A run's rows, split once for training, development and evaluation."""

from dataclasses import dataclass

from datasets import Dataset

from ..data.holdout import hold_out
from ..evaluation.overlap import TrainingRecord, prompt_and_text

# For each part: its share of the distinct prompts, and the most that it takes.
PARTS = {"evaluation": (0.1, 1000), "development": (0.04, 300)}


@dataclass(frozen=True)
class Splits:
    """Development rows choose settings, and may be too few to exist. Evaluation rows never choose anything.

    `given` is the training data whole and in the user's order, for errors that name a row.
    """

    given: Dataset
    train: Dataset
    development: Dataset | None
    evaluation: Dataset


def split_rows(given: Dataset, evaluation: Dataset | None, earlier: TrainingRecord) -> Splits:
    """`earlier` is what the starting model has trained on. The run's seed has no part in the split."""
    train = given
    if evaluation is None:
        train, evaluation = _hold_out(train, "evaluation", earlier)
    if evaluation is None:
        raise ValueError("Too few distinct prompts to hold a tenth out. Give ten or more, or --eval_dataset_name.")
    return Splits(given, *_hold_out(train, "development", earlier), evaluation)


def _hold_out(rows: Dataset, part: str, earlier: TrainingRecord) -> tuple[Dataset, Dataset | None]:
    pairs = [prompt_and_text(row, number) for number, row in enumerate(rows, 1)]
    # Blank lines of plain text teach and score nothing, and would otherwise be one large group.
    places = [place for place, pair in enumerate(pairs) if "".join(pair).strip()]
    texts, seen = [pairs[p][0] or pairs[p][1] for p in places], [earlier.holds(*pairs[p]) for p in places]
    kept, held = ([places[index] for index in side] for side in hold_out(texts, *PARTS[part], part, seen))
    return _select(rows, kept), _select(rows, held) if held else None


def _select(rows: Dataset, indices: list[int]) -> Dataset:
    return Dataset(rows.with_format("arrow")[indices])
