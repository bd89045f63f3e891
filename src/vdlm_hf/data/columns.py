"""Which column plays which role."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from .tables import ROLES

# Naming a target's column sets aside the columns that would otherwise be trained on in its place.
RIVALS = {
    "completion": {"text", "messages", "steps"},
    "text": {"prompt", "completion", "messages", "steps"},
    "messages": {"prompt", "completion", "text", "steps"},
}


def _column(role: str, meaning: str) -> Any:
    return field(default=None, metadata={"help": f"The column with {meaning}. Default: `{role}`."})


@dataclass
class ColumnNames:
    prompt_column: str | None = _column("prompt", "prompts")
    completion_column: str | None = _column("completion", "completions")
    text_column: str | None = _column("text", "plain text")
    messages_column: str | None = _column("messages", "conversations")
    steps_column: str | None = _column("steps", "completions already split into spans")
    answer_column: str | None = _column("answer", "the final span's text, for rewards")
    choices_column: str | None = _column("choices", "the candidates of a multiple-choice question")

    @property
    def named_columns(self) -> dict[str, str]:
        """The columns that flags name, by role."""
        return {role: name for role in ROLES if (name := getattr(self, f"{role}_column")) is not None}

    def apply(self, dataset: Any, optional: Collection[str] = ()) -> Any:
        """A data set or stream with each role's column under the role's name. Letter case does not matter.

        A flag for an `optional` role applies only if the data has such a column.
        """
        present = column_names(dataset)
        sources = {}
        for role, name in self.named_columns.items():
            if (source := _find(name, present)) is not None:
                sources[role] = source
            elif role not in optional:
                raise ValueError(f"There is no column {name!r} (--{role}_column). {describe_columns(dataset)}")
        set_aside = {rival for role in sources for rival in RIVALS.get(role, ())}
        present = [name for name in present if name.casefold() not in set_aside]
        for role in ROLES:
            if (source := _find(role, present)) and source not in sources.values():
                sources.setdefault(role, source)
        sources |= {name: name for name in present if name not in (*sources, *sources.values())}
        if sources == {name: name for name in column_names(dataset)}:
            return dataset
        if not isinstance(dataset, Dataset):
            return IterableDataset.from_generator(partial(_renamed, dataset, sources))
        # Selecting and renaming leave a large data set on disk. Only a column with a second role is copied.
        roles = {source: role for role, source in sources.items()}
        renamed = dataset.with_format(None).select_columns(list(roles)).rename_columns(roles)
        for role in (role for role in sources if role not in roles.values()):
            renamed = renamed.add_column(role, dataset.with_format("arrow")[:][sources[role]])
        return renamed


def _renamed(rows: IterableDataset, sources: dict[str, str]) -> Iterator[dict[str, Any]]:
    yield from ({name: row.get(source) for name, source in sources.items()} for row in rows)


def column_names(dataset: Any) -> list[str]:
    return list(dataset.column_names or next(iter(dataset), ()))


def _find(name: str, present: Sequence[str]) -> str | None:
    matches = [name] if name in present else [column for column in present if column.casefold() == name.casefold()]
    if len(matches) > 1:
        raise ValueError(f"The columns {' and '.join(matches)} could each be {name!r}. Name one exactly.")
    return matches[0] if matches else None


def describe_columns(dataset: Dataset) -> str:
    return f"The columns present are: {', '.join(column_names(dataset))}."
