"""Rewards on text, ready for `reward_funcs`. They take what TRL's reward functions take."""

from collections.abc import Sequence

from .data.tasks import solves_countdown
from .models.conversations import conversation_text

Text = str | list[dict[str, str]]


def _as_text(value: Text) -> str:
    return value if isinstance(value, str) else conversation_text(value)


def countdown_reward(prompts: Sequence[Text], completions: Sequence[Text], **_: object) -> list[float]:
    """1 for any valid solution of a Countdown puzzle, and else 0."""
    pairs = zip(map(_as_text, prompts), map(_as_text, completions), strict=True)
    return [float(solves_countdown(prompt, completion)) for prompt, completion in pairs]
