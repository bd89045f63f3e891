"""Which column plays which role."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from .notices import listed, notify
from .tables import CONVERSATIONS, INPUTS, INSTRUCTION, OUTPUTS, ROLES

# Naming a column sets aside the columns that would otherwise be read in its place.
RIVALS = {
    "prompt": {"messages", *CONVERSATIONS},
    "completion": {"text", "messages", "steps", *CONVERSATIONS},
    "text": {"prompt", "completion", "messages", "steps", INSTRUCTION, *CONVERSATIONS},
    "messages": {"prompt", "completion", "text", "steps"},
}
# Holds an instruction's input until the two are joined.
INPUT = "input of the instruction"
# Read by the trainers that take them, and refused or named by the others.
TENSOR_COLUMNS = ("input_ids", "attention_mask", "prompt_length", "embedding")
_NAMED_AS_UNUSED: set[str] = set()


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

    def apply(self, dataset: Any, optional: Collection[str] = (), used: Collection[str] | None = None) -> Any:
        """A data set or stream with each role's column under the role's name. Letter case does not matter.

        Args:
            optional: A flag for such a role applies only if the data has such a column.
            used: The columns that the caller reads, by their new names. If given, the others are named to the user.
        """
        present, named = column_names(dataset), {}
        for role, name in self.named_columns.items():
            if _find(name, present) is not None:
                named[role] = name
            elif role not in optional:
                raise ValueError(f"There is no column {name!r} (--{role}_column). {describe_columns(dataset)}")
        sources = _sources(present, named)
        if used is not None:
            _name(_unused(dataset, sources, used))
        if sources == {name: name for name in present}:
            return dataset
        if not isinstance(dataset, Dataset):
            return IterableDataset.from_generator(partial(_renamed, dataset, named))
        # Selecting and renaming leave a large data set on disk. Only a column with a second role is copied.
        roles = {source: role for role, source in sources.items()}
        renamed = dataset.with_format(None).select_columns(list(roles)).rename_columns(roles)
        for role in (role for role in sources if role not in roles.values()):
            renamed = renamed.add_column(role, dataset.with_format("arrow")[:][sources[role]])
        if INPUT in sources:
            renamed = renamed.map(_with_input, remove_columns=INPUT, desc="Joining instructions and inputs")
        return renamed


def _sources(present: Sequence[str], named: dict[str, str]) -> dict[str, str]:
    """For each column of the result, the column that it comes from."""
    sources = {role: source for role, name in named.items() if (source := _find(name, present)) is not None}
    set_aside = {*named, *(rival for role in named for rival in RIVALS.get(role, ()))}
    free = [name for name in present if name.casefold() not in set_aside and name not in sources.values()]

    def take(role: str, *names: str) -> bool:
        source = None if role in sources else next(filter(None, (_find(name, free) for name in names)), None)
        if source:
            free.remove(sources.setdefault(role, source))
        return bool(source)

    for role in ROLES:
        take(role, role)
    is_plain_text = "text" in sources and "completion" not in sources and not any(_find(n, free) for n in OUTPUTS)
    if not is_plain_text and not {"prompt", "messages"} & {*sources, *named} and take("prompt", INSTRUCTION):
        take(INPUT, *INPUTS)
        take("completion", *OUTPUTS)
    elif "prompt" in named and named["prompt"].casefold() == INSTRUCTION:
        take("completion", *OUTPUTS)
    if not {"prompt", "text"} & set(sources):
        take("messages", *CONVERSATIONS)
    return sources | {name: name for name in free if name not in sources}


def _with_input(row: dict[str, Any]) -> dict[str, Any]:
    instruction, given = row["prompt"], "" if row[INPUT] is None else str(row[INPUT])
    if given.strip() and isinstance(instruction, list | dict):
        raise ValueError("An `input` joins an `instruction` that is text. For conversations, use a `messages` column.")
    return {"prompt": f"{instruction}\n\n{given}" if given.strip() and instruction is not None else instruction}


def _renamed(rows: IterableDataset, named: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Row by row, since a later one may have columns that the first lacks."""
    for row in rows:
        renamed = dict.fromkeys(named) | {name: row[source] for name, source in _sources(list(row), named).items()}
        if INPUT in renamed:
            renamed |= _with_input(renamed)
            del renamed[INPUT]
        yield renamed


def name_unused_once(dataset: Dataset, used: Collection[str]) -> None:
    """For trainers, each of which is given the same rows."""
    unused = _unused(dataset, {name: name for name in dataset.column_names}, used)
    _name([name for name in unused if name not in _NAMED_AS_UNUSED])


def _name(unused: list[str]) -> None:
    _NAMED_AS_UNUSED.update(unused)
    if unused:
        notify(f"Columns not used: {listed(unused)}")


def _unused(dataset: Any, sources: dict[str, str], used: Collection[str]) -> list[str]:
    first: dict[str, Any] = next(iter(dataset.with_format(None)), {})
    filled = {role for role, source in sources.items() if first.get(source) not in (None, "")}
    # As `prompt_and_completion` chooses.
    outranked = {"text"} if filled & {"prompt", "messages"} else set()
    if {"prompt", "messages"} <= filled:
        outranked.add("messages" if "completion" in filled else "prompt")
    if not {"prompt", "messages"} & set(sources):
        outranked |= {"answer", "choices"}
    read = {source for role, source in sources.items() if role in (*used, INPUT) and role not in outranked & filled}
    return [name for name in column_names(dataset) if name not in read]


def column_names(dataset: Any) -> list[str]:
    return list(dataset.column_names or next(iter(dataset), ()))


def _find(name: str, present: Sequence[str]) -> str | None:
    matches = [name] if name in present else [column for column in present if column.casefold() == name.casefold()]
    if len(matches) > 1:
        raise ValueError(f"The columns {' and '.join(matches)} could each be {name!r}. Name one exactly.")
    return matches[0] if matches else None


def describe_columns(dataset: Dataset) -> str:
    return f"The columns present are: {listed(column_names(dataset))}."
