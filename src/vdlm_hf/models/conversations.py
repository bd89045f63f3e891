"""Conversations as prompt texts, in the one format that training and generation share."""

from collections.abc import Iterable, Mapping, Sequence

Conversation = Sequence[Mapping[str, str]]
Prompts = str | Conversation | Iterable[str | Conversation]
EXAMPLE = '[{"role": "user", "content": "..."}]'
# The standard role for each name that data sets give a speaker.
SPEAKERS = {
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def standard_turns(turns: Sequence[object]) -> Conversation:
    """Turns with standard roles, and with any parts of their content joined.

    The last turn is surely a question or surely an answer, so that no reference answer can pass for a prompt.
    """
    standard = [_standard_turn(turn) for turn in turns]
    role, content = standard[-1]["role"], standard[-1]["content"]
    if role not in SPEAKERS:
        raise ValueError(
            f"The last turn has the role {role!r}, so it could be a question or its answer. "
            'Make that role "user" or "assistant".'
        )
    is_question = role in ("user", "tool") and content.strip()
    if role != "assistant" and not is_question and any(turn["role"] == "assistant" for turn in standard):
        raise ValueError(f"The last turn, the {role}'s, asks nothing after the assistant's answer. Remove it.")
    return standard


def _standard_turn(turn: object) -> dict[str, str]:
    if isinstance(turn, Mapping):
        role, content = turn.get("role"), turn.get("content", turn.get("parts"))
        if turn.get("tool_calls") or turn.get("function_call"):
            raise ValueError("A turn calls a tool, and only text is read. Write the call into its `content`.")
        if isinstance(content, list):
            content = "\n".join(map(_part_text, content))
        if isinstance(role, str) and type(content) in (str, int):
            return {"role": SPEAKERS.get(role.strip().casefold(), role), "content": str(content)}
    raise ValueError(f"Each turn of a conversation needs a `role` and a `content`, both strings, as in {EXAMPLE}.")


def _part_text(part: object) -> str:
    if not isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
        raise ValueError("A turn has a part that is not text, such as an image. Only text is read, so remove it.")
    return text


class ConversationText(str):
    """A conversation as text, which keeps its turns for a model that has a chat template."""

    turns: Conversation


def conversation_text(turns: Conversation) -> ConversationText:
    """A lone turn is its content. Several turns are one "role: content" line each."""
    lines = [turn["content"] if len(turns) == 1 else f"{turn['role']}: {turn['content']}" for turn in turns]
    text = ConversationText("\n".join(lines))
    text.turns = turns
    return text


def as_prompts(prompts: Prompts) -> tuple[list[str], bool]:
    """The text of each prompt, and whether `prompts` was one string or one conversation rather than a list."""
    if isinstance(prompts, str):
        return [prompt_text(prompts)], True
    items = [prompts] if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable) else list(prompts)
    if items and not isinstance(prompts, Mapping) and all(isinstance(item, Mapping) for item in items):
        return [prompt_text(items)], True
    return [prompt_text(item) for item in items], False


def prompt_text(prompt: object) -> str:
    """One string, or one conversation that awaits the assistant's answer, as text."""
    if isinstance(prompt, str):
        return _require_unicode(prompt)
    if not isinstance(prompt, list | tuple) or not any(isinstance(turn, Mapping) for turn in prompt):
        raise ValueError(
            f"Prompts must be strings or one tensor of ids, not {type(prompt).__name__}. "
            f"A prompt may also be a conversation, such as {EXAMPLE}."
        )
    turns = standard_turns(prompt)
    if turns[-1]["role"] == "assistant":
        raise ValueError(
            "The conversation ends in an assistant's turn, so there is nothing to answer. "
            "Remove that turn, or add a user's turn after it."
        )
    return _require_unicode(conversation_text(turns))


def _require_unicode(text: str) -> str:
    """Python passes on an argument's undecodable bytes as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The prompt is not UTF-8 text at character {error.start + 1}. Convert it, or remove that character."
        ) from None
    return text
