"""Generated multi-step word problems: the built-in data set."""

import random

NAMES = {
    "She": ["Ava", "Mia", "Zoe", "Lena", "Priya", "Rosa", "Ines", "Hana"],
    "He": ["Ben", "Leo", "Omar", "Noah", "Ravi", "Tom", "Kofi", "Ivan"],
}
ITEMS = ["pens", "apples", "coins", "books", "marbles", "stamps", "shells", "cards", "cookies", "stickers", "buttons"]
OPENINGS = (
    "{name} has {n} {items}.",
    "{name} starts with {n} {items}.",
    "{name} owns {n} {items}.",
    "There are {n} {items} in {name}'s bag.",
)
CHANGES = {
    "+": (
        "{who} buys {n} more.",
        "{who} finds {n} more.",
        "{who} wins another {n}.",
        "A friend gives {name} {n} more.",
        "Then {name} gets {n} as a gift.",
    ),
    "-": (
        "{who} loses {n}.",
        "{who} gives {n} away.",
        "{who} sells {n} of them.",
        "A friend takes {n} from {name}.",
        "Then {name} drops {n} on the way home.",
    ),
}
QUESTIONS = (
    "How many {items} does {name} have now?",
    "How many {items} does {name} end up with?",
    "What is {name}'s number of {items} in the end?",
)
MAX_OPERATIONS, MAX_OPERAND, MAX_TOTAL = 3, 9, 20


def word_problem(rng: random.Random, operations: int) -> dict[str, str]:
    pronoun = rng.choice(list(NAMES))
    words = {"name": rng.choice(NAMES[pronoun]), "items": rng.choice(ITEMS)}
    total = rng.randint(2, 12)
    sentences, steps = [rng.choice(OPENINGS).format(n=total, **words)], []
    for _ in range(operations):
        room = {"+": MAX_TOTAL - total, "-": total}
        sign = rng.choice([sign for sign in room if room[sign]])
        operand = rng.randint(1, min(MAX_OPERAND, room[sign]))
        result = total + operand if sign == "+" else total - operand
        who = rng.choice([pronoun, words["name"]])
        sentences.append(rng.choice(CHANGES[sign]).format(n=operand, who=who, **words))
        steps.append(f"{total} {sign} {operand} = {result}")
        total = result
    answer = f"The answer is {total}."
    prompt = " ".join([*sentences, rng.choice(QUESTIONS).format(**words)])
    return {"prompt": prompt, "completion": "\n".join([*steps, answer]), "answer": answer}


def word_problems(train_size: int = 20_000, test_size: int = 1_000, seed: int = 0) -> dict[str, list[dict[str, str]]]:
    """`train` and `test` rows with distinct prompts, and one, two and three operations in turn."""
    rng = random.Random(seed)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < test_size + train_size:
        row = word_problem(rng, 1 + len(rows) % MAX_OPERATIONS)
        rows.setdefault(row["prompt"], row)
    ordered = list(rows.values())
    return {"train": ordered[test_size:], "test": ordered[:test_size]}
