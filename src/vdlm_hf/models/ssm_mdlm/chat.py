"""Conversations as ids, the same in training and in generation."""

import re
from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..conversations import Conversation, conversation_text
from .prompts import boundary_ids, encode_literally, special_ids

# `conversation_text` as a template, for tokenizers that have none.
PLAIN_TEMPLATE = (
    "{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ '' if loop.last else '\\n' }}{% endfor %}"
    "{% endif %}"
)
# A Unicode noncharacter, which is set aside for a program's own use.
PLACEHOLDER = "\ufdd0"


def has_own_template(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    return tokenizer is not None and tokenizer.chat_template not in (None, PLAIN_TEMPLATE)


def encode_conversations(
    tokenizer: PreTrainedTokenizerBase, conversations: Sequence[Conversation], use_template: bool
) -> list[list[int]]:
    """The ids after which the assistant's next turn follows."""
    if not (use_template and has_own_template(tokenizer)):
        start = boundary_ids(tokenizer)[0]
        return [[start, *ids] for ids in encode_literally(tokenizer, [*map(conversation_text, conversations)])]
    names = sorted(tokenizer.convert_ids_to_tokens(special_ids(tokenizer)), key=len, reverse=True)
    special = re.compile("|".join(map(re.escape, [*names, PLACEHOLDER])))
    return [_through_template(tokenizer, turns, special) for turns in conversations]


def _through_template(tokenizer: PreTrainedTokenizerBase, turns: Conversation, special: re.Pattern[str]) -> list[int]:
    """The template's special tokens count as such. One that a turn mentions stays text."""
    mentioned: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        mentioned.append(found[0])
        return f"{PLACEHOLDER}{len(mentioned) - 1}{PLACEHOLDER}"

    safe = [{**turn, "content": special.sub(set_aside, turn["content"])} for turn in turns]
    try:
        text = tokenizer.apply_chat_template(safe, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise ValueError(
            f"The tokenizer's chat template refuses a conversation ({error}). Change its turns."
        ) from error
    ids: list[int] = []
    for index, piece in enumerate(text.split(PLACEHOLDER)):
        piece, is_literal = (mentioned[int(piece)], True) if index % 2 else (piece, False)
        ids += tokenizer(piece, add_special_tokens=False, split_special_tokens=is_literal, verbose=False).input_ids
    return ids
