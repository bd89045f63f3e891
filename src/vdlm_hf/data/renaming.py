"""New names for the words that a completion only ever copies from its prompt.

A model that sees the same few names learns them by heart, and cannot copy a new one. This needs no list of names.
"""

import random
import re
import unicodedata
from bisect import bisect
from collections import Counter
from collections.abc import Sequence

from .examples import Example

# Emoji and other pictures. Operators and currencies are no such symbols.
SYMBOLS = [chr(code) for code in range(0x2190, 0x1FB00) if unicodedata.category(chr(code)) == "So"]
ACCENTED_LETTERS = [chr(code) for code in range(0xDF, 0x180) if chr(code).islower()]
# A run of letters, or one symbol. Digits are left alone, since a task may compute with them.
WORD = re.compile(r"[^\W\d_]{2,}|[\u2300-\u23ff\u2500-\u27bf\U0001f000-\U0001faff]")
# A word counts as copied if the prompt has it in at least this share of the rows whose completions have it.
COPIED_SHARE = 0.9
# A word that is in more of the prompts than this is part of their wording.
WORDING_SHARE = 0.3
TRIES, ACCENTED_SHARE = 4, 0.05
# A new symbol is mostly this near the old one, where it shares its first bytes.
SYMBOL_SPREAD = 600


class Renamer:
    """In `share` of the rows, replaces copied words, alike in prompt and spans, with words that the data lacks."""

    def __init__(self, examples: Sequence[Example], share: float) -> None:
        self.share = share
        prompted, written, copied = Counter[str](), Counter[str](), Counter[str]()
        for example in examples:
            prompt, target = (
                dict.fromkeys(WORD.findall(text)) for text in (example.prompt or "", str(example.target))
            )
            prompted.update(list(prompt))
            written.update(list(target))
            copied.update(word for word in target if word in prompt)
        self.known = {word.lower() for word in prompted.keys() | written.keys()}
        self.words = [
            word
            for word, count in copied.items()
            if count >= COPIED_SHARE * written[word] and prompted[word] <= WORDING_SHARE * len(examples)
        ]
        self.copied, self.endings = set(self.words), sorted(word for word in self.known if len(word) > 1)

    def _new_word(self, old: str, rng: random.Random) -> str:
        """Another symbol for a symbol. Otherwise the word's start and another's end, in the same case.

        The start stays, since a task may sort by it or take initials.
        """
        if len(old) == 1:
            return SYMBOLS[(bisect(SYMBOLS, old) + round(rng.gauss(0, SYMBOL_SPREAD))) % len(SYMBOLS)]
        for _ in range(TRIES):
            start, ending = old[: rng.randint(min(2, len(old) - 1), len(old))], rng.choice(self.endings)
            middle = rng.choice(ACCENTED_LETTERS) if rng.random() < ACCENTED_SHARE else ""
            word = (start + middle + ending[rng.randrange(len(ending)) :]).lower()
            if word not in self.known:
                return word.upper() if old.isupper() else word.capitalize() if old[0].isupper() else word
        return old

    def __call__(self, example: Example, rng: random.Random) -> list[str] | None:
        """The prompt and each span, renamed. `None` if they stay as they are."""
        prompt = example.prompt or ""
        if not self.words or rng.random() >= self.share:
            return None
        shared = self.copied.intersection(WORD.findall(prompt)).intersection(WORD.findall(str(example.target)))
        rate = rng.random()
        new = {word: self._new_word(word, rng) for word in sorted(shared) if rng.random() < rate}
        texts = (prompt, *example.target.spans)
        return [WORD.sub(lambda found: new.get(found[0], found[0]), text) for text in texts] if new else None
