"""Generated tasks, by the names that `vdlm train` and `vdlm evaluate` know them by."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..word_problems import word_problems
from .copying import copying
from .countdown import countdown, solves_countdown
from .drawing import Row, Splits
from .path_star import path_star
from .sums import sums


@dataclass(frozen=True)
class GeneratedTask:
    """
    Args:
        rows: Gives the `train` and `test` rows, which share no prompt. Takes `train_size`, `test_size` and `seed`.
        verify: Whether a text answers a prompt, where several do. `None` if only the completion is right.
    """

    rows: Callable[..., Splits]
    verify: Callable[[str, str], bool] | None = None

    def split(self, name: str) -> list[Row]:
        if name not in ("train", "test"):
            raise ValueError(f"A generated task has no split {name!r}. Its splits are train and test.")
        # The test rows are drawn first, so they do not depend on the others.
        return self.rows()["train"] if name == "train" else self.rows(train_size=0)["test"]


GENERATED_TASKS = {
    "word_problems": GeneratedTask(word_problems),
    "copying": GeneratedTask(copying),
    "sums": GeneratedTask(sums),
    "path_star": GeneratedTask(path_star),
    "path_star_large": GeneratedTask(partial(path_star, arms=5, length=10)),
    "countdown": GeneratedTask(countdown, solves_countdown),
    "countdown4": GeneratedTask(partial(countdown, numbers=4), solves_countdown),
}

__all__ = ["GENERATED_TASKS", "GeneratedTask", "solves_countdown"]
