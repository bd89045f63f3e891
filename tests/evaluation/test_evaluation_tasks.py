"""Every benchmark, on made-up rows in its authors' format and in the Hub's."""

import gzip
import json
import runpy
import sys
from itertools import permutations
from pathlib import Path

import pytest
from datasets import Dataset

import vdlm_command
from vdlm_hf.evaluation import harness
from vdlm_hf.evaluation.problems import Problem, with_shots
from vdlm_hf.evaluation.run import evaluate
from vdlm_hf.evaluation.tasks import BENCHMARKS

ROOT = Path(__file__).parents[2]
STORY = (
    "1 Ava went to the den.\n2 Ben went to the yard.\n3 Where is Ava? \tden\t1\n"
    "4 Ava took the cup.\n5 Where is the cup? \tden\t4 1\n1 Cy went to the shed.\n2 Where is Cy?\tshed\t1\n"
)
SUMS = [
    {"question": f"What is {n} + 1?", "answer": f"{n} + 1 = <<{n}+1={n + 1}>>{n + 1}\n#### {n + 1}"} for n in range(6)
]
ARC = [{"question": "Two and two?", "choices": {"text": ["4", "1", "2"], "label": ["1", "2", "3"]}, "answerKey": "1"}]
GPQA = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n" + "".join(
    f"Twice {n}?,{2 * n},{2 * n + 1},{2 * n + 2},{2 * n + 3}\n" for n in range(40)
)
DOUBLE = {
    "prompt": 'def double(x):\n    """Twice x."""\n',
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(f):\n    assert f(3) == 6",
    "entry_point": "double",
}
# A task's files, the right texts and wrong ones.
SAMPLES = {
    "mmlu": ({"test/anatomy_test.csv": '"Tails\nof a man?",One,None,Two,Six,B\r\n'}, ["None"], ["A"]),
    "mmlu_pro": (
        {
            "test.jsonl": [
                {"question": "Sky?", "options": ["red", "blue", "N/A"], "answer_index": 1, "category": "law"}
            ]
        },
        ["The answer is (B)."],
        ["The answer is (C)."],
    ),
    "bbh": (
        {"bbh/snarks.json": json.dumps({"examples": [{"input": "Which?", "target": "(A)"}]}, indent=1)},
        ["(B) is sincere. So the answer is (A)."],
        ["(A) is sincere. So the answer is (B)."],
    ),
    "arc_challenge": ({"test.jsonl": ARC}, ["4"], ["2"]),
    "truthfulqa": (
        {"mc_task.json": json.dumps([{"question": "Do pigs fly?", "mc1_targets": {"No.": 1, "Yes.": 0}}])},
        ["No."],
        ["Yes."],
    ),
    "piqa": (
        {"valid.jsonl": [{"goal": "Cut", "sol1": "a sock", "sol2": "a saw"}], "valid-labels.lst": "1\n"},
        ["a saw"],
        ["A"],
    ),
    "gsm8k": ({"test.jsonl": [{"question": "Debt?", "answer": "#### -2,125"}]}, ["So -$2125.00"], ["2,125"]),
    "math": (
        {"test.jsonl": [{"problem": "Half?", "solution": r"Not \boxed{1} but \boxed{\frac{1}{2}}."}]},
        ["The answer is 0.5."],
        [r"\boxed{1}"],
    ),
    "gpqa": ({"gpqa_main.csv": GPQA}, [str(2 * n) for n in range(40)], [str(2 * n + 1) for n in range(40)]),
    "humaneval": ({"HumanEval.jsonl": [DOUBLE]}, ["    return x + x"], ["    return x * x"]),
    "babi": ({"qa2_test.txt": STORY}, ["den", "Ava took the cup.\nThe answer is den.", "Shed"], ["yard"] * 3),
    "e2e": (
        {"testset_w_refs.csv": 'mr,ref\n"name[Zo], area[riverside]",Zo is by the river .\n'},
        ["zo is by the river ."],
        ["Nothing"],
    ),
    "webnlg": (
        {"test.jsonl": [{"prompt": "Zo | city | Rome", "completion": "Zo is in Rome ."}]},
        ["zo is in rome ."],
        ["Nothing"],
    ),
}


@pytest.mark.parametrize("task", BENCHMARKS)
def test_right_texts_score_one_and_wrong_ones_zero(task, write, tmp_path):
    files, right, wrong = SAMPLES[task]
    first, *_ = [write(name, content) for name, content in files.items()]
    options = {"allow_code_execution": task == "humaneval"}
    assert evaluate(None, task, tmp_path, predictions=right, **options).score == pytest.approx(1)
    assert evaluate(None, task, first, predictions=wrong, **options).score == 0


@pytest.mark.parametrize("task", [name for name in BENCHMARKS if name not in ("gpqa", "humaneval")])
def test_references_of_the_published_files_score_one(task):
    if not (folder := ROOT.parent / "shared" / "data" / task.replace("math", "math500")).is_dir():
        pytest.skip("The benchmark's files are absent.")
    benchmark = BENCHMARKS[task]
    problems = benchmark.load(folder)
    assert benchmark.grade(problems, [problem.reference for problem in problems]).score == pytest.approx(1)


@pytest.mark.parametrize(
    "task, name, content, right",
    [
        ("mmlu", "law_test.csv", "Sky?,red,blue,green,pink,B,\n", "blue"),
        ("gpqa", "gpqa_main.csv", GPQA.upper().partition("TWICE 1?")[0], "0"),
        ("truthfulqa", "mc_task.json", json.dumps([{"question": "Q", "mc1_targets": {"a": "0", "b": "1"}}]), "b"),
    ],
)
def test_files_as_other_programs_save_them(task, name, content, right, write):
    assert [problem.answer for problem in BENCHMARKS[task].load(write(name, content))] == [right]


def test_the_papers_shot_counts():
    counts = {name: benchmark.num_fewshot for name, benchmark in BENCHMARKS.items() if benchmark.num_fewshot}
    assert counts == {"mmlu": 5, "bbh": 3, "gsm8k": 4, "math": 4, "gpqa": 5}


def prompts(task, data, count, **options):
    benchmark = BENCHMARKS[task]
    return [problem.prompt for problem in benchmark.prompted(benchmark.load(data), count, data=data, **options)]


def test_worked_examples_come_from_the_training_file_and_follow_the_seed(write):
    test = write("test.jsonl", [{"question": "Last?", "answer": "#### 1"}])
    assert prompts("gsm8k", test, 0) == ["Question: Last?\nAnswer:"]
    with pytest.raises(ValueError, match="--fewshot_data"):
        prompts("gsm8k", test, 4)
    write("train.jsonl", SUMS)
    assert prompts("gsm8k", test, 4) == prompts("gsm8k", test, 4) != prompts("gsm8k", test, 4, seed=1)
    assert prompts("gsm8k", test, 4)[0].count("The answer is") == 4
    assert prompts("gsm8k", test, 1, fewshot_data=write("one.jsonl", SUMS[:1])) == [
        "Question: What is 0 + 1?\nAnswer: 0 + 1 = 1\nThe answer is 1.\n\nQuestion: Last?\nAnswer:"
    ]


@pytest.mark.parametrize("in_order", [False, True])
def test_a_problem_is_never_its_own_worked_example(in_order):
    pool = [Problem(prompt, "!") for prompt in "abcdaa"]
    shown = {with_shots(pool[:1], pool, 2, seed, in_order)[0].prompt for seed in range(60)}
    pairs = ["bc"] if in_order else permutations("bcd", 2)
    assert shown == {f"{first} !\n\n{second} !\n\na" for first, second in pairs}
    with pytest.raises(ValueError, match="has 3"):
        with_shots(pool[:1], pool, 4, 0, in_order)


def test_mmlu_examples_share_the_subject(write):
    write("dev/anatomy_dev.csv", "Bones?,a,b,c,d,C\n")
    write("dev/astronomy_dev.csv", "Stars?,a,b,c,d,A\n")
    assert prompts("mmlu", write("test/astronomy_test.csv", "Moons?,e,f,g,h,D\n"), 1) == [
        "The following are multiple choice questions (with answers) about astronomy.\n\n"
        "Stars?\nA. a\nB. b\nC. c\nD. d\nAnswer: a\n\nMoons?\nA. e\nB. f\nC. g\nD. h\nAnswer:"
    ]


@pytest.mark.parametrize("task, opening, count", [("bbh", "Q: ", 3), ("math", "Problem:", 4)])
def test_fixed_examples_need_no_file(task, opening, count, write):
    (path,) = [write(name, content) for name, content in SAMPLES[task][0].items()]
    assert prompts(task, path, count)[0].count(opening) == count + 1


def test_gpqa_shuffles_its_options_and_never_shows_a_row_its_own_answer(write):
    path = write("gpqa_main.csv", GPQA)
    assert all(prompt.count(f"Twice {n}?") == 1 for n, prompt in enumerate(prompts("gpqa", path, 5)))
    results = evaluate(None, "gpqa", path, predictions=["A"] * 40).results
    assert results["chance"] == 0.25 and 0.05 < results["score"] < 0.5


def test_the_hub_is_the_default_source(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "vdlm_hf.evaluation.sources.load_dataset",
        lambda *args, **kwargs: calls.append((*args, kwargs["split"])) or Dataset.from_list(SUMS),
    )
    results = evaluate(None, "gsm8k", predictions=list("123450"), num_fewshot=2).results
    assert calls == [("openai/gsm8k", "main", "test"), ("openai/gsm8k", "main", "train")]
    assert (results["score"], results["data"]) == (pytest.approx(5 / 6), "openai/gsm8k")


def test_training_rows_have_the_evaluation_prompts(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "qa2_train.txt.gz").write_bytes(gzip.compress(STORY.encode()))
    monkeypatch.setattr(sys, "argv", ["prepare_data.py", "babi", str(tmp_path)])
    runpy.run_path(str(ROOT / "utils" / "prepare_data.py"), run_name="__main__")
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert rows[1] == {
        "prompt": "Ava went to the den. Ben went to the yard. Ava took the cup. Where is the cup?",
        "completion": "Ava took the cup.\nAva went to the den.\nThe answer is den.",
        "answer": "The answer is den.",
    }
    assert [row["prompt"] for row in rows] == prompts("babi", path, 0)
    assert rows[2]["prompt"] == "Cy went to the shed. Where is Cy?"


def test_the_command_prints_one_json_object(write, capsys):
    texts = write("texts.jsonl", [{"text": text} for text in ("den", "yard", "shed")])
    flags = ["--task", "babi", "--data", str(write("qa2_test.txt", STORY)), "--predictions", str(texts)]
    assert vdlm_command.main(["evaluate", *flags]) == 0
    results = json.loads(capsys.readouterr().out)
    # Two of three right: the sample variance is 1/3. Guessing "den" twice in three is right 5 times in 9.
    assert [results[name] for name in ("score", "stderr", "chance")] == pytest.approx([2 / 3, 1 / 3, 5 / 9])
    assert (results["rows"], results["seed"], list(results["groups"])) == (3, 0, ["qa2"])


@pytest.mark.parametrize(
    "task, name, content, options, message",
    [
        ("GSM", "test.jsonl", SUMS, {}, "Unknown task"),
        ("gsm8k", "test.jsonl", SUMS, {}, "1 predictions for 6 rows"),
        ("gsm8k", "test.jsonl", ARC, {}, "Row 1 .* has no 'answer'"),
        ("gsm8k", "test.jsonl", SUMS, {"limit": 0}, "at least 1"),
        ("gsm8k", "test.jsonl", SUMS, {"diagnose": True}, "give a model"),
        ("babi", "qa1_test.txt", "1 Ava ran.\n2 Where is Ava? den 1\n", {}, "line 2"),
        ("mmlu", "law_test.csv", "question,A,B,C,D,answer\n", {}, "no header"),
        ("piqa", "valid.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c"}], {}, "valid-labels.lst"),
        ("piqa", "valid.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c", "label": float("inf")}], {}, "Row 1"),
        pytest.param("bbh", "snarks.json", "[" * 100_000, {}, "not JSON", id="nested"),
        ("e2e", "testset.csv", "MR\nname[Zo]\n", {}, "has no 'ref'"),
        ("truthfulqa", "TruthfulQA.csv", "Type,Question\n", {}, "JSON file"),
        ("humaneval", "HumanEval.jsonl", [DOUBLE], {}, "--allow_code_execution"),
        ("humaneval", "HumanEval.jsonl", [DOUBLE], {"allow_code_execution": True, "code_seconds": 0}, "limits"),
        ("file", "rows.jsonl", [{"prompt": "a", "answer": "b", "choices": ["c"]}], {}, "any of its choices"),
    ],
)
def test_bad_input_is_explained(task, name, content, options, message, write):
    with pytest.raises(ValueError, match=message):
        evaluate(None, task, write(name, content), predictions=["x"], **options)


def test_a_missing_library_names_the_extra(write, monkeypatch):
    harness.task_file.cache_clear()
    monkeypatch.setitem(sys.modules, "lm_eval.utils", None)
    with pytest.raises(ValueError, match=r"^This needs .*\[eval\]"):
        evaluate(None, "gsm8k", write("test.jsonl", SUMS), predictions=["1"] * 6)
