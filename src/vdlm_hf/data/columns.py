"""Which column plays which role."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

ROLES = ("prompt", "completion", "text", "messages", "steps", "answer", "choices")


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

    def apply(self, dataset: Any) -> Any:
        """A data set or stream with each role's column under the role's name. Letter case does not matter."""
        present = column_names(dataset)
        sources = {}
        for flag in fields(ColumnNames):
            if (name := getattr(self, flag.name)) is not None:
                if (source := _find(name, present)) is None:
                    raise ValueError(f"There is no column {name!r} (--{flag.name}). {describe_columns(dataset)}")
                sources[flag.name.removesuffix("_column")] = source
        for role in ROLES:
            if (source := _find(role, present)) and source not in sources.values():
                sources.setdefault(role, source)
        sources |= {name: name for name in present if name not in (*sources, *sources.values())}
        if all(name == source for name, source in sources.items()):
            return dataset
        if not isinstance(dataset, Dataset):
            return IterableDataset.from_generator(partial(_renamed, dataset, sources))
        table = dataset.with_format("arrow")[:]
        return Dataset(table.select(list(sources.values())).rename_columns(list(sources)).replace_schema_metadata())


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
