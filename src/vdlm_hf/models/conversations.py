"""Conversations as prompt texts, in the one format that training and generation share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

Conversation = Sequence[Mapping[str, str]]
Prompts = str | Conversation | Iterable[str | Conversation]
EXAMPLE = '[{"role": "user", "content": "..."}]'


def is_conversation(value: object) -> TypeGuard[Conversation]:
    """Whether `value` is a list of turns, each with text as its `content`."""
    return isinstance(value, list | tuple) and all(
        isinstance(turn, Mapping) and isinstance(turn.get("content"), str) for turn in value
    )


def conversation_text(turns: Conversation) -> str:
    """A lone turn is its content. Several turns are one "role: content" line each."""
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n".join(f"{turn.get('role')}: {turn['content']}" for turn in turns)


def as_prompts(prompts: Prompts) -> tuple[list[str], bool]:
    """The text of each prompt, and whether `prompts` was one string or one conversation rather than a list."""
    if isinstance(prompts, str):
        return [prompts], True
    items = [prompts] if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable) else list(prompts)
    if items and not isinstance(prompts, Mapping) and all(isinstance(item, Mapping) for item in items):
        return [prompt_text(items)], True
    return [prompt_text(item) for item in items], False


def prompt_text(prompt: object) -> str:
    """One string, or one conversation that awaits the assistant's answer, as text."""
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list | tuple) or not any(isinstance(turn, Mapping) for turn in prompt):
        raise ValueError(
            f"Prompts must be strings or one tensor of ids, not {type(prompt).__name__}. "
            f"A prompt may also be a conversation, such as {EXAMPLE}."
        )
    if not is_conversation(prompt) or not all(isinstance(turn.get("role"), str) for turn in prompt):
        raise ValueError(f"Each turn of a conversation needs a `role` and a `content`, both strings, as in {EXAMPLE}.")
    if prompt[-1]["role"] == "assistant":
        raise ValueError(
            "The conversation ends in an assistant's turn, so there is nothing to answer. "
            "Remove that turn, or add a user's turn after it."
        )
    return conversation_text(prompt)
