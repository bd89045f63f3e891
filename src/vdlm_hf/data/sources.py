"""Where a run's rows come from."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..options import option
from .columns import TENSOR_COLUMNS, ColumnNames
from .reading import has_no_splits, load_rows
from .tables import ROLES
from .tasks import GENERATED_TASKS, GeneratedTask


@dataclass
class DataOptions(ColumnNames):
    dataset_name: str | None = option(
        None,
        f"A file, folder or Hub id, or a generated task: {', '.join(GENERATED_TASKS)}. Default: the word problems.",
    )
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    dataset_train_split: str = option("train", "The split to train on.")
    eval_dataset_name: str | None = option(None, "A file, folder, Hub id or generated task to evaluate on.")
    dataset_test_split: str | None = option(
        None, "The split to evaluate on, of eval_dataset_name or else of dataset_name."
    )

    @property
    def generated_task(self) -> GeneratedTask | None:
        """The task that the training rows come from, if they are generated."""
        return GENERATED_TASKS["word_problems"] if self.dataset_name is None else _generated(self.dataset_name)

    def load(self, streaming: bool = False, optional: Collection[str] = ()) -> tuple[Any, Dataset | None]:
        """Training rows, and evaluation rows if any were named or the task is a generated one."""
        evaluation = None
        self._refuse_idle_options()
        if self.dataset_name is None:
            train, evaluation = map(Dataset.from_list, GENERATED_TASKS["word_problems"].rows().values())
        else:
            train = self.read(self.dataset_name, self.dataset_train_split, streaming, optional)
        has_own_test = self.dataset_test_split or self.generated_task
        if source := self.eval_dataset_name or (self.dataset_name if has_own_test else None):
            evaluation = self.read(source, self.dataset_test_split or "test", optional=optional)
        return train, evaluation

    def _refuse_idle_options(self) -> None:
        if self.dataset_config and self.generated_task:
            raise ValueError("--dataset_config needs a folder or Hub id as --dataset_name. Leave it out.")
        if self.dataset_train_split != "train" and (self.dataset_name is None or has_no_splits(self.dataset_name)):
            raise ValueError("--dataset_train_split needs a --dataset_name that has splits. Leave it out.")
        source, split = self.eval_dataset_name or self.dataset_name, self.dataset_test_split
        if split and source and not self.eval_dataset_name and has_no_splits(source):
            raise ValueError(f"{source} is one table, so it has no splits. Pass --eval_dataset_name instead.")
        if split not in (None, "test") and (source is None or has_no_splits(source)):
            raise ValueError("--dataset_test_split needs evaluation data that has splits. Leave it out.")

    def read(self, source: str, split: str, streaming: bool = False, optional: Collection[str] = ()) -> Any:
        if task := _generated(source):
            rows = self.apply(Dataset.from_list(task.split(split)), optional)
            return rows.to_iterable_dataset() if streaming else rows
        config = self.dataset_config if source == self.dataset_name else None
        rows = load_rows(source, split, config, streaming, self.named_columns.values(), self.eval_dataset_name)
        return self.apply(rows, optional, used=(*ROLES, *TENSOR_COLUMNS))


def _generated(name: str) -> GeneratedTask | None:
    """A file or folder of that name comes first."""
    return GENERATED_TASKS[name] if name in GENERATED_TASKS and not Path(name).exists() else None
