from concurrent.futures import ThreadPoolExecutor

import pytest
import sacrebleu

from vdlm_hf.evaluation.answers import chosen_options, same_mathematics, same_number
from vdlm_hf.evaluation.execution import runs_to_the_end
from vdlm_hf.evaluation.problems import Problem
from vdlm_hf.evaluation.restaurants import distinct_share, stated_slots
from vdlm_hf.evaluation.run import evaluate


@pytest.mark.parametrize(
    "text, answer, is_right",
    [
        ("The answer is 18, after 3 days.", "18", True),
        ("It costs $1,200.", "1200", True),
        ("9-4", "-4", False),
        ("18 eggs.\nThe answer is 180.", "18", False),
        ("The answer is 1.8", "18", False),
        ("", "0", False),
    ],
)
def test_numbers(text, answer, is_right):
    assert same_number(Problem("", "", answer), text) is is_right


@pytest.mark.parametrize(
    "text, answer, is_right",
    [
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", True),
        (r"Final Answer: The final answer is $x^2+2x+1$. I hope it is correct.", "x^2 + 2x + 1", True),
        (r"\boxed{(2,1)}", "(1,2)", False),
        (r"2\pi", "2", False),
        (r"\boxed{3", "4", False),
        ("", "4", False),
    ],
)
def test_mathematics_is_graded_in_any_thread(text, answer, is_right):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(same_mathematics, Problem("", "", answer), text).result() is is_right


def test_options_that_look_like_labels():
    elements, genes = Problem("", "", choices=("B", "C", "N")), Problem("", "", choices=("Tt", "tt"))
    assert chosen_options([elements, genes], ["B", "tt"]) == ["B", "tt"]
    assert chosen_options([elements, genes], ["B", "B"]) == ["C", "tt"]
    assert chosen_options([genes] * 3, ["A pea", "C", "B. tt"]) == [None, None, "tt"]


@pytest.mark.parametrize(
    "program, passes",
    [
        ("open('note', 'w').write('x'); print(1)", True),
        ("import os; assert 'OMP_NUM_THREADS' not in os.environ", True),
        ("assert False", False),
        ("import sys; sys.exit(0)", False),
        ("bytearray(2**29)", False),
    ],
)
def test_programs_run_apart_and_within_memory(program, passes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runs_to_the_end(program, 30, 256) is passes
    assert not list(tmp_path.iterdir())


def test_a_program_that_never_ends_fails():
    assert not runs_to_the_end("import time\nwhile True: time.sleep(1)", 0.3, 256)


def test_slots_and_diversity():
    prompt = "name[The Mill], priceRange[high], customer rating[5 out of 5], familyFriendly[no]"
    assert stated_slots(prompt, "The Mill is an expensive five star place, not for children.") == [True] * 4
    assert stated_slots(prompt, "Zo is inexpensive, rated 1 out of 5 and kid friendly.") == [False] * 4
    assert distinct_share(["a b c", "A b d"], 2) == 3 / 4


def test_e2e_groups_references_and_takes_a_text_for_each_row_or_prompt(write):
    references = ["Zo is a pub in town .", "A pub called Zo is here .", "Yu serves food by the river ."]
    rows = [{"mr": mr, "ref": ref} for mr, ref in zip(["name[Zo]", "name[Zo]", "name[Yu]"], references, strict=True)]
    texts, path = ["a pub called Zo is in town .", "It serves food by the river ."], write("dev.jsonl", rows)
    expected = sacrebleu.corpus_bleu(texts, [references[::2], [references[1], None]], lowercase=True, force=True)
    for given in (texts, [texts[0], *texts]):
        results = evaluate(None, "e2e", path, predictions=given).results
        assert results["score"] == pytest.approx(expected.score / 100)
        assert (results["rows"], results["questions"], results["metrics"]["slot_accuracy"]) == (3, 2, 0.5)


def test_inversion_metrics(write):
    results = evaluate(None, "inversion", write("a.txt", "a b c d\ne f\n"), predictions=["a b", "e f"]).results
    assert (results["score"], results["metrics"]["token_f1"]) == pytest.approx((0.5, (2 / 3 + 1) / 2))


def test_inversion_reads_the_references_in_e2es_folder(write):
    write("testset.csv", "MR\nname[Zo]\n")
    folder = write("testset_w_refs.csv", "mr,ref\nname[Zo],Zo is here.\n").parent
    assert evaluate(None, "inversion", folder, predictions=["Zo is here."]).score == 1


def test_inversion_of_unseen_spans(write):
    data, seen = write("a.txt", "One cat. Two dogs.\nTwo dogs. Six hens.\n"), write("b.txt", "Six hens. No more.\n")
    texts = ["One cat.", "Two dogs."]
    assert evaluate(None, "inversion", data, predictions=texts, split_spans=True, unseen_in=seen).score == 1


@pytest.mark.parametrize(
    "more, metric, score",
    [
        ({}, "exact_match", 0),
        ({"answer": "The answer is 9."}, "answer_accuracy", 1),
        ({"answer": "9"}, "answer_accuracy", 1),
        ({"answer": "The answer is 9.", "choices": ["The answer is 8.", "The answer is 9."]}, "accuracy", 1),
    ],
)
def test_the_columns_of_a_file_choose_its_metric(more, metric, score, write):
    path = write("rows.jsonl", [{"q": "4 + 5?", "completion": "4 + 5 = 9\nThe answer is 9."} | more])
    results = evaluate(data=path, predictions=["Nine.\nThe answer is 9."], prompt_column="q").results
    assert (results["metric"], results["score"]) == (metric, score)
    assert evaluate(data=path, predictions=["The answer is 8."], prompt_column="q").score == 0


def test_every_span_of_an_answer_counts(write):
    path = write("rows.jsonl", [{"prompt": prompt, "answer": "Innocent. He left."} for prompt in "ab"])
    evaluation = evaluate(data=path, predictions=["Guilty. He left.", "It ended. Innocent. He left."])
    assert [row["correct"] for row in evaluation.predictions] == [False, True]
