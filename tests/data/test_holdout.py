import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vdlm_hf.data.holdout import hold_out
from vdlm_hf.data.tasks import GENERATED_TASKS

PROMPTS = [f"What is item {number} called?" for number in range(2000)]
INSTRUCTION = "Read the text below with care. Then answer in one word. "


def held(texts, most=1000, seen=()):
    kept, out = hold_out(texts, 0.1, most, "test", [text in seen for text in texts])
    assert sorted(kept + out) == list(range(len(texts)))
    return {texts[index] for index in out}


@settings(max_examples=20)
@given(st.integers(200, 2000), st.integers(0, 1000))
def test_a_side_follows_from_the_text_whatever_the_order_or_size(size, seed):
    some = random.Random(seed).sample(PROMPTS, size)
    assert held(some) == held(PROMPTS) & set(some)


def test_case_and_spacing_do_not_part_prompts():
    twins = [[p, p.upper(), f" {p}\n", p.replace(" ", "\u00a0 "), p.replace("?", " ?")] for p in PROMPTS[:300]]
    out = held([text for group in twins for text in group])
    assert {sum(text in out for text in group) for group in twins} == {0, 5}


@pytest.mark.parametrize("count", [8, 400])
@pytest.mark.parametrize(
    "layout",
    ["{story} {ask}", "{story} {more}{ask}", "{ask}\n{story}", INSTRUCTION + "{story} {ask}\nA. yes\nB. no\nAnswer:"],
)
def test_questions_on_one_story_stay_together(layout, count):
    def question(story, number):
        return layout.format(
            story=f"Guest {story} went to the den. Ben left room {story}.",
            more="Cy came in. " * number,
            ask=f"Where is box {number}?",
        )

    stories = [[question(story, number) for number in range(5)] for story in range(count)]
    out = held([text for story in stories for text in story])
    assert {sum(text in out for text in story) for story in stories} == {0, 5}


@pytest.mark.parametrize("task", ["word_problems", "copying", "sums", "path_star", "countdown"])
@pytest.mark.parametrize("instruction", ["", INSTRUCTION])
def test_a_template_is_not_a_story(task, instruction):
    prompts = [instruction + row["prompt"] for row in GENERATED_TASKS[task].rows(1000, 0)["train"]]
    assert 30 < len(held(prompts)) < 200


def test_tiny_and_huge_data_get_a_usable_part():
    assert not held(PROMPTS[:9])
    for size in (10, 30):
        assert all(size // 10 <= len(held(PROMPTS[start : start + size])) <= size // 2 for start in range(200))
    assert len(held(PROMPTS, most=50)) == 50 and held(PROMPTS, most=50) < held(PROMPTS)


def test_what_was_trained_on_is_held_out_only_as_a_last_resort():
    assert held(PROMPTS, seen=set(PROMPTS[:1000])) == held(PROMPTS) & set(PROMPTS[1000:])
    assert held(PROMPTS, seen=set(PROMPTS)) == held(PROMPTS)
