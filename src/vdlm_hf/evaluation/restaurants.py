"""E2E's own measures: whether a text states its slots, and how varied the texts are."""

import re
from collections.abc import Sequence

SLOT = re.compile(r"\s*([^\[\],]+)\[([^\]]*)\]")
FAMILY = r"famil|child|kid|all ages"
NO_FAMILY = rf"(\b(not|no|non)\b|n't)[^.,]{{0,30}}?({FAMILY})|adult|unfriendly|({FAMILY})\w* (are|is)(n't| not)"
CHEAP = r"cheap|inexpensive|affordabl|low.{0,8}(pric|cost)|pric[^.,]{0,15}low|(less than|under|below) £? ?20"
MODERATE = r"moderate|(mid|medium|average|reasonabl).{0,8}(pric|rang|cost)|pric[^.,]{0,15}average|20.{1,7}25"
DEAR = r"\bexpensive|high.{0,8}(pric|cost|end)|pric[^.,]{0,15}high|(more than|over|above) £? ?30"
LOW = r"\b(1|one)[ -](out|star|of)|(low|poor).{0,20}(rat|review)|rat[^.,]{0,15}(low|poor)"
AVERAGE = r"\b(3|three)[ -](out|star|of)|average.{0,20}(rat|review)|rat[^.,]{0,15}average"
HIGH = r"\b(5|five)[ -](out|star|of)|(high|excellent|great).{0,20}(rat|review)|rat[^.,]{0,15}high"
# Wordings that count besides a value itself. The data's writers treat "cheap" and "less than £20" as one, and so on.
WORDINGS = {
    "pricerange": {
        "cheap": CHEAP,
        "less than £20": CHEAP,
        "moderate": MODERATE,
        "£20-25": MODERATE,
        "high": DEAR,
        "more than £30": DEAR,
    },
    "customer rating": {
        "low": LOW,
        "1 out of 5": LOW,
        "average": AVERAGE,
        "3 out of 5": AVERAGE,
        "high": HIGH,
        "5 out of 5": HIGH,
    },
    "area": {"riverside": "river", "city centre": r"cent(re|er)"},
    "food": {"english": "english|british", "fast food": "fast.food"},
    "eattype": {"coffee shop": "coffee"},
}


def stated_slots(prompt: str, text: str) -> list[bool]:
    """For each slot of a prompt such as "name[Zizzi], area[riverside]", whether `text` states its value."""
    return [_states(slot, value, text.lower()) for slot, value in SLOT.findall(prompt.lower())]


def _states(slot: str, value: str, text: str) -> bool:
    if slot == "familyfriendly":
        denied = bool(re.search(NO_FAMILY, text))
        return denied if value == "no" else bool(re.search(FAMILY, text)) and not denied
    pattern = WORDINGS.get(slot, {}).get(value) or rf"\b{re.escape(value.removeprefix('the '))}"
    return bool(re.search(pattern, text))


def slot_accuracy(prompts: Sequence[str], texts: Sequence[str]) -> float:
    stated = [slot for prompt, text in zip(prompts, texts, strict=True) for slot in stated_slots(prompt, text)]
    return sum(stated) / max(len(stated), 1)


def distinct_share(texts: Sequence[str], length: int) -> float:
    """Distinct runs of `length` lower-cased words, as a share of all such runs."""
    rows = [re.findall(r"\w+", text.lower()) for text in texts]
    runs = [tuple(words[start : start + length]) for words in rows for start in range(len(words) - length + 1)]
    return len(set(runs)) / max(len(runs), 1)
