"""Lists and conversations, in the layouts that files hold them in."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from trl.data_utils import maybe_convert_to_chatml

from ..models.conversations import SPEAKERS, Conversation, standard_turns

WRITTEN_TURN = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(SPEAKERS)})["']""", re.IGNORECASE)
# Python's parser takes a hundred times a text's size in memory.
MAX_LITERAL_CHARS = 1_000_000


def as_list(cell: Any) -> Any:
    """A table holds a list or an object as JSON or, if pandas wrote it, as Python. Any other cell stays as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    # NumPy writes no commas, and Python would read ['a' 'b'] as ['ab'].
    if len(cell) > MAX_LITERAL_CHARS or re.search(r"""['"]\s+['"]""", cell):
        return cell
    try:
        return ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell


def holds_turns(cell: Any) -> bool:
    """Whether a cell is a conversation, or one written out as text."""
    if isinstance(cell, str):
        return cell.lstrip().startswith("[") and cell.rstrip().endswith("]") and bool(WRITTEN_TURN.search(cell))
    return isinstance(cell, list | tuple) and bool(cell) and all(isinstance(turn, Mapping) for turn in cell)


def as_turns(cell: Any, role: str, number: int) -> Conversation:
    """A conversation in OpenAI's or ShareGPT's layout, as turns with a standard `role` and a text as `content`."""
    if not holds_turns(turns := as_list(cell)) or isinstance(turns, str):
        raise ValueError(
            f'Row {number}: `{role}` must be a list of turns, such as [{{"role": "user", "content": "..."}}], or that '
            "list as JSON. Repair or remove that row. For plain prompts, use --prompt_column."
        )
    # Arrow gives each turn the keys of all the others.
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
    try:
        return standard_turns(maybe_convert_to_chatml({"messages": turns})["messages"])
    except ValueError as error:
        raise ValueError(f"Row {number}, `{role}`: {error}") from error
