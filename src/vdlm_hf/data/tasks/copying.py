"""Order notes to restate. Nothing can be recalled, since a test row's name, code and price occur in no other row."""

import random
from collections.abc import Callable
from functools import partial
from string import ascii_uppercase

from .drawing import Row, Splits, distinct_splits

SYLLABLES = [start + vowel for start in [*"bdfghjklmnprstvwz", "br", "ch", "dr", "sh", "th"] for vowel in "aeiou"]
ENDINGS = ["", "", *"klmnrsx"]
# Food, animals and faces.
EMOJI = [chr(point) for point in (*range(0x1F345, 0x1F380), *range(0x1F400, 0x1F43F), *range(0x1F600, 0x1F638))]
TRAINING_EMOJI = [emoji for place, emoji in enumerate(EMOJI) if place % 10]
CENTS = range(100, 100_000)
NOTES = (
    "Order {code} for {name} comes to {price}. Mark it with {emoji}.",
    "{name} paid {price} for order {code} and asked for a {emoji} sticker.",
    "Put a {emoji} on parcel {code}. It goes to {name}, who owes {price}.",
    "Please charge {price} to {name}. The sticker is {emoji} and the reference is {code}.",
    "New order {emoji} from {name}: code {code}, total {price}.",
)
RESTATED = "The customer is {name}.\nThe order code is {code}.\nThe price is {price}.\nThe sticker is {emoji}."


def _name(rng: random.Random) -> str:
    return ("".join(rng.choices(SYLLABLES, k=rng.randint(2, 3))) + rng.choice(ENDINGS)).capitalize()


def _code(rng: random.Random) -> str:
    return f"{''.join(rng.choices(ascii_uppercase, k=2))}-{rng.randrange(100_000):05}"


def _price(rng: random.Random) -> str:
    return "${}.{:02}".format(*divmod(rng.choice(CENTS), 100))


def copying(train_size: int = 20_000, test_size: int = 1_000, seed: int = 0) -> Splits:
    """A tenth of the emoji occur in test rows only."""
    if test_size > len(CENTS) // 2:
        raise ValueError(f"Each test row needs a price of its own, so `test_size` is at most {len(CENTS) // 2}.")
    rng, in_test = random.Random(seed), set()

    def unseen(draw: Callable[[random.Random], str], is_test: bool) -> str:
        value = next(value for value in iter(partial(draw, rng), None) if value not in in_test)
        if is_test:
            in_test.add(value)
        return value

    def note(place: int) -> Row:
        is_test = place < test_size
        name, code, price = (unseen(draw, is_test) for draw in (_name, _code, _price))
        slots = {"name": name, "code": code, "price": price, "emoji": rng.choice(EMOJI if is_test else TRAINING_EMOJI)}
        return {"prompt": rng.choice(NOTES).format(**slots), "completion": RESTATED.format(**slots)}

    return distinct_splits(note, train_size, test_size)
