"""Which rows are held out of training. A row's side follows from a hash of its text, and not from its place."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import accumulate, compress

# Only between two digits does a space change what a text says.
IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
SENTENCE_END = re.compile(r"(?<=[!?。])|(?<=\D\.)|(?<=\d\.)(?!\d)")
# A story is known by its first two pieces, each a statement or so many characters of one.
OPENING_PIECES, PIECE_CHARACTERS = 2, 60
# An opening that more prompts share is a template. Between these bounds, the limit is a tenth of the prompts.
LEAST_STORY_SIZE, MOST_STORY_SIZE = 8, 50
LEAST_HELD_GROUPS = 3


def fingerprint(text: str, salt: object = "") -> int:
    """64 bits that texts share if they are equal but for case and spacing."""
    return _hash(f"{salt} {_normalised(text)}")


def hold_out(
    texts: Sequence[str], share: float, most: int, salt: object, seen: Sequence[bool] = ()
) -> tuple[list[int], list[int]]:
    """Indices kept and held out: about `share` of the distinct texts, and no more than `most`.

    Texts that are equal but for case and spacing, and questions on one story, stay on one side.

    Args:
        salt: Each value gives a split of its own.
        seen: For each text, whether a model has trained on it. Those are held out only if no others are drawn.
    """
    normalised = [_normalised(text) for text in texts]
    group_of = _groups(set(normalised))
    groups, sizes = [group_of[text] for text in normalised], Counter(group_of.values())
    ranked = sorted((_hash(f"{salt} {group}") / 2**64, group) for group in sizes)
    # The draw alone decides, unless it gives too few or too many.
    least = min(LEAST_HELD_GROUPS, int(share * len(group_of)), max(1, int(share * len(sizes))))
    count = min(max(least, sum(draw < share for draw, _ in ranked)), len(sizes) // 2) if least else 0
    drawn = [group for _, group in ranked[:count]]
    trained_on = set(compress(groups, seen))
    drawn = [group for group in drawn if group not in trained_on] or drawn
    totals = accumulate(sizes[group] for group in drawn)
    held = {group for group, total in zip(drawn, totals, strict=True) if total <= most}
    sides: tuple[list[int], list[int]] = ([], [])
    for index, group in enumerate(groups):
        sides[group in held].append(index)
    return sides


def _normalised(text: str) -> str:
    return IDLE_SPACE.sub("", " ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())


def _groups(texts: set[str]) -> dict[str, int]:
    """For each text, its shortest opening that is no template, or else the text itself."""
    limit = min(max(len(texts) // 10, LEAST_STORY_SIZE), MOST_STORY_SIZE, len(texts) // 3)
    pending, groups = {text: _openings(text) for text in texts}, {}
    while pending:
        openings = {text: next(longer, None) for text, longer in pending.items()}
        sharers = Counter(openings.values())
        for text, opening in openings.items():
            if opening is None or sharers[opening] <= limit:
                groups[text] = _hash(text) if opening is None else opening
                del pending[text]
    return groups


def _openings(text: str) -> Iterator[int]:
    """Hashes of ever more of a text's statements. Questions are passed over, wherever they stand."""
    statements = [sentence for sentence in SENTENCE_END.split(text) if sentence and not sentence.endswith("?")]
    pieces = [
        statement[start : start + PIECE_CHARACTERS]
        for statement in statements or [text]
        for start in range(0, len(statement), PIECE_CHARACTERS)
    ]
    opening = _hash("".join(pieces[:OPENING_PIECES]))
    yield opening
    for piece in pieces[OPENING_PIECES:]:
        yield (opening := _hash(f"{opening} {piece}"))
