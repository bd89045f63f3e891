import pytest
from hypothesis import given
from hypothesis import strategies as st

from vdlm_hf.data.examples import Example
from vdlm_hf.data.fitting import fit_to_slots
from vdlm_hf.data.splitting import cut_to_fit, locate_steps, merge_to_fit, split_text

FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u2028",
    "\xa0",
    ". ",
    "。",
    "1. ",
    "2) ",
    "(A) ",
    "B. ",
    "3.50",
    "é",
    "word",
]
texts = st.text() | st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=60).map("".join)


@given(texts, st.integers(1, 8), st.integers(0, 30))
def test_joining_restores_any_text_and_spans_keep_their_bounds(text, shortest, slack):
    split = split_text(text, shortest, shortest + slack)
    assert str(split) == text
    assert all(span == span.strip() and 0 < len(span) <= shortest + slack for span in split.spans)
    assert not "".join(split.separators).strip()


@given(texts, st.integers(1, 6))
def test_merging_fills_the_slots_exactly_and_spares_the_answer(text, slots):
    split = split_text(text, 1, 12)
    merged = merge_to_fit(split, slots)
    assert str(merged) == text
    assert len(merged.spans) == min(slots, len(split.spans))
    assert slots == 1 or merged.spans[-1:] == split.spans[-1:]


@given(texts, st.integers(4, 20))
def test_cutting_makes_every_span_fit_and_loses_nothing(text, most):
    cut = cut_to_fit(split_text(text), lambda span: len(span.encode()) <= most)
    assert str(cut) == text
    assert all(span == span.strip() and 0 < len(span.encode()) <= most for span in cut.spans)


def test_merging_by_given_sizes():
    assert merge_to_fit(split_text("a\nb\nc\nd", 1), 3, [9, 1, 1, 1]).spans == ("a", "b\nc", "d")


@given(texts.filter(str.strip), st.integers(1, 5))
def test_plain_text_becomes_passages_that_lose_nothing(text, slots):
    examples = list(fit_to_slots([Example(None, split_text(text))], slots, seed=0))
    passages = [str(example.target) for example in examples if not example.prompt]
    assert "".join(passages) == text
    assert all(example.prompt + str(example.target) in passages for example in examples)
    assert all(1 <= len(example.target.spans) <= slots for example in examples)


@pytest.mark.parametrize(
    "spans",
    [
        ["It costs $3.50 now.", "Dr. Lee paid, e.g. in cash.", "Why?", '"Because!"', "Then he left."],
        ["She has 1.", "He has 2.", "That makes 3."],
        ["Do this:", "1. Add the flour", "2) Stir", "3) Bake."],
        ["Step 1: add", "Step 2: halve"],
        ["Which is it?", "(A) a cat", "(B) a dog", "(C) neither"],
        ["Pick one", "A. north", "B. south"],
        ["3. A step that opens its line"],
        [r"So $\frac{a}{b} = 0.5$.", r"Hence $\boxed{2}$."],
        ["यह पहला है।", "यह दूसरा है।"],
    ],
)
def test_boundaries_within_a_line(spans):
    assert list(split_text(" ".join(spans)).spans) == spans


def test_code_keeps_its_indentation_apart():
    split = split_text("def f(x):\n    if x:\n\t\treturn {}\n}\n")
    assert split.spans == ("def f(x):", "if x:", "return {}", "}")
    assert split.separators == ("", "\n    ", "\n\t\t", "\n", "\n")


def test_sentences_without_spaces():
    assert split_text("今天下雨了。我们不出门！").spans == ("今天下雨了。", "我们不出门！")


def test_long_spans_are_cut_at_clauses_then_words_and_never_in_a_number():
    assert split_text("one two three, four five six seven", 1, 24).spans == ("one two three,", "four five six seven")
    assert split_text("aaaa bbbb cccc dddd", 1, 12).spans == ("aaaa bbbb", "cccc dddd")
    assert any("3.50" in span for span in split_text("abc+x*3.50+de", 1, 9).spans)


def test_given_steps_take_their_separators_from_the_text():
    assert locate_steps("a b\n\n c", ["a b", " c"]).separators == ("", "\n\n ", "")
    assert locate_steps("a b c", ["a", "c"]) is None
