"""The one scorer of a user's rows, and how predictions meet their rows."""

import pytest
from datasets import Dataset

from vdlm_hf.evaluation.equivalence import EquivalenceChecker
from vdlm_hf.evaluation.execution import require_working_limits
from vdlm_hf.evaluation.problems import Problem
from vdlm_hf.evaluation.run import evaluate
from vdlm_hf.evaluation.scoring import score_rows
from vdlm_hf.evaluation.stated_answers import gives_answer

SUMS = [{"prompt": f"{n} + 1?", "completion": f"{n} + 1 = {n + 1}", "answer": str(n + 1)} for n in range(12)]
PROSE = "The pub by the river serves {} at a fair price."


@pytest.mark.parametrize(
    "reference, answer, right, wrong",
    [
        (
            "1 + 2 = 3",
            "3",
            ["2 + 1 = 3", "3", "It is 3.0.", "The answer is 3, from 2 and 1 and 0.", "So $3"],
            ["1 + 2 = 13", "0.3", "-3", "1/3", "3.5", "3,000", "B3", "3 + 2 = 5", "It is not 3.", "10:3", ""],
        ),
        ("She has 4 pens after 2 days.", "4", ["He has 4 pens after 3 days.", "So 4."], ["She has 2 after 4 days."]),
        ("It costs 1,200.", "1200", ["1200", "That is $1,200.00"], ["200", "1,2001"]),
        ("Code 007", "007", ["The code 007"], ["Code 7"]),
        ("1 + 2 = 3\nHave a nice day.", "3", ["2 + 1 = 3\nHave a nice day."], ["3 + 1 = 4\nHave a nice day."]),
        ("Yes. It has wings.", "yes", ["Yes. It flies."], ["No. It has wings."]),
        (
            "Mary is in the kitchen.",
            "kitchen",
            ["She is in the Kitchen", "The answer is kitchen."],
            ["Mary is not in the kitchen.", "Mary is in the kitchenette.", "Mary is in the kitchen garden."],
        ),
        ("The colour is red.", "red", ["Its colour is red."], ["The colour is dark red."]),
        ("答案是猫。", "猫", ["它是猫"], ["答案是狗。"]),
        ("It is 🍅", "🍅", ["That is 🍅."], ["It is 🍆"]),
    ],
)
def test_a_bare_answer_is_found_in_its_sentence(reference, answer, right, wrong):
    problem = Problem("", reference, answer)
    assert [text for text in (reference, *right, *wrong) if gives_answer(problem, text)] == [reference, *right]


@pytest.mark.parametrize(
    "rows, texts, headline, value",
    [
        (SUMS[:4], ["0 + 1 = 1", "So she has 2 pens.", "13", "0.4"], "answer_accuracy", 0.5),
        ([{"prompt": p, "answer": f"5 {p}W"} for p in "mM"], ["5 mW", "5 mW"], "answer_accuracy", 0.5),
        ([{"prompt": p, "answer": ["NYC", "New York"]} for p in "ab"], ["New York", "Rome"], "answer_accuracy", 0.5),
        ([{"prompt": p, "completion": f"It is {p}.\n"} for p in "ab"], ["It is a.", "It is c."], "exact_match", 0.5),
        ([{"prompt": "a", "completion": name} for name in ("NYC", "New York")], ["NYC"], "exact_match", 1),
        ([{"prompt": "a", "completion": PROSE.format(n)} for n in ("tea", "ale")], [PROSE.format("ale")], "bleu", 100),
    ],
)
def test_training_and_evaluation_agree_on_a_headline_that_fits(rows, texts, headline, value, write):
    scores, _ = score_rows(Dataset.from_list(rows), lambda prompts: texts)
    results = evaluate(data=write("rows.jsonl", rows), predictions=texts).results
    assert scores == results["metrics"]
    assert (next(iter(scores)), results["metric"], scores[headline]) == (headline, headline, pytest.approx(value))


def test_a_closing_greeting_is_no_answer():
    rows = Dataset.from_list([{"prompt": p, "completion": f"It is {p}. Have a nice day."} for p in "abcd"])
    scores, _ = score_rows(rows, lambda prompts: ["It is a. Have a nice day."] * 4)
    assert list(scores) == ["exact_match", "bleu"] and scores["exact_match"] == 0.25


def test_every_text_of_a_prompt_counts_in_bleu(write):
    path = write("rows.jsonl", [{"prompt": "a", "completion": PROSE.format(n)} for n in ("tea", "ale")])
    texts = ["We have no idea what to say about this one .", PROSE.format("ale")]
    assert (
        0.2 < evaluate(data=path, predictions=texts).score == evaluate(data=path, predictions=texts[::-1]).score < 0.7
    )


def test_predictions_are_matched_by_prompt(write):
    data, texts = write("rows.jsonl", SUMS), [{"prompt": row["prompt"], "text": row["completion"]} for row in SUMS]
    backwards = write("backwards.jsonl", texts[::-1])
    assert evaluate(data=data, predictions=backwards).score == 1
    assert evaluate(data=data, predictions=backwards, limit=3).score == 1
    framed = [row | {"prompt": f"Q: {row['prompt']}\nA:"} for row in texts]
    assert evaluate(data=data, predictions=write("framed.jsonl", framed)).score == 1
    for faulty, message in [
        (framed[::-1], "Prediction 1 is for the prompt"),
        (texts[1:], r"'0 \+ 1\?': There are 0 predictions"),
        ([texts[1], *texts], "There are 2 predictions for 1 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(data=data, predictions=write("faulty.jsonl", faulty))


@pytest.mark.parametrize(
    "options",
    [
        {"fewshot_data": "a.jsonl"},
        {"split": "train"},
        {"code_seconds": 3},
        {"device": "cpu"},
        {"answer_template": "{}."},
    ],
)
def test_an_option_without_effect_is_refused(options, write):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        evaluate(data=write("rows.jsonl", SUMS[:1]), predictions=["1"], **options)


def test_mathematics_needs_no_alarm_signal_and_ends_in_time(monkeypatch):
    monkeypatch.delattr("signal.SIGALRM")
    are_equivalent = EquivalenceChecker()
    assert not are_equivalent(r"\boxed{1}", r"\boxed{9^{9^{9^9}}}", seconds=0.2)
    assert are_equivalent(r"\boxed{\frac{1}{2}}", r"\boxed{0.5}")


def test_running_code_on_windows_is_explained(monkeypatch):
    monkeypatch.delattr("os.killpg")
    with pytest.raises(ValueError, match="WSL"):
        require_working_limits(10, 1024)
