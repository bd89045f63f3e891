import gzip
import json

import pytest
from datasets import Dataset, DatasetDict

from vdlm_hf.data.answered import inferred_template, read_answers, worded
from vdlm_hf.data.columns import ColumnNames
from vdlm_hf.data.examples import read_examples
from vdlm_hf.data.reading import load_rows
from vdlm_hf.data.sources import DataOptions
from vdlm_hf.data.word_problems import word_problems

ROWS = [
    {"prompt": "None", "completion": "007"},
    {"prompt": "NA", "completion": "3.50"},
    {"prompt": "2020-01-02", "completion": 'a, "b"; é\nc'},
]
CSV = 'prompt,completion\nNone,007\nNA,3.50\n2020-01-02,"a, ""b""; é\nc"\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
FILES = {
    "clean.csv": CSV,
    "excel.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank.csv": "\n" + CSV.replace("007\n", "007\n\n,\n"),
    "semicolons.csv": 'Prompt;COMPLETION\nNone;007\nNA;3.50\n2020-01-02;"a, ""b""; é\nc"\n',
    "spaced.csv": 'prompt, completion\nNone, 007\nNA, 3.50\n2020-01-02, "a, ""b""; é\nc"\n',
    "tabs.TSV": 'prompt\tcompletion\nNone\t007\nNA\t3.50\n2020-01-02\t"a, ""b""; é\nc"\n',
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "number.jsonl": JSONL.replace('"3.50"', "3.50"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "packed.csv.gz": CSV,
}


def write(folder, name, text):
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return folder / name


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, streaming):
    assert list(ColumnNames().apply(load_rows(write(tmp_path, name, FILES[name]), streaming=streaming))) == ROWS


def test_parquet_folders_and_text(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    DatasetDict(test=Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert load_rows(tmp_path / "rows.parquet").to_list() == load_rows(tmp_path / "saved", "test").to_list() == ROWS
    assert list(load_rows(write(tmp_path, "a.txt", "\ufeff one\r\n\r\ntwo\u2028too"))["text"]) == [
        " one",
        "two\u2028too",
    ]
    with pytest.raises(ValueError, match="splits are: test"):
        load_rows(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', r"a\.jsonl: line 3 is not valid JSON"),
        ("a.jsonl", '"text"\n', "line 1 is not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["a"]}', "mixes kinds"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", r"a\.csv: line 3 has 3 cells"),
        ("a.csv", 'prompt,completion\n"a,b\n', "broken quoting"),
        ("a.tsv", 'prompt\ttext\na\t"b\nc\td"\n', "may be several rows"),
        ("a.csv", "text,text\na,b\n", "more than once"),
        ("a.csv", "prompt,completion\n", "no rows"),
        ("a.jsonl", "", "no rows"),
        ("a.docx", "x", "Cannot tell the format"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        load_rows(write(tmp_path, name, text))


def test_a_missing_file():
    with pytest.raises(ValueError, match="no file or folder"):
        load_rows("absent.jsonl")


def test_json_numbers_keep_their_meaning(tmp_path):
    lines = '{"answer": 2, "choices": [2, 3, 4.50], "score": 1, "meta": [1]}\n'
    lines += '{"answer": 0, "choices": [1], "score": 0.5, "meta": "x"}'
    rows = load_rows(write(tmp_path, "a.jsonl", lines))
    assert (read_answers(rows, None)[0], rows["score"][:], rows["meta"][:]) == (["4.50", "1"], [1, 0.5], ["[1]", "x"])


def test_a_list_keeps_columns_that_its_first_row_lacks():
    examples = read_examples([{"text": "One"}, {"prompt": "a", "completion": "b"}], 4, 160)
    assert [example.prompt for example in examples] == [None, "a"]


def test_a_named_target_beats_the_default_ones():
    rows = Dataset.from_list([{"prompt": "a", "completion": "b", "text": "c", "story": "d"}])
    assert ColumnNames(text_column="story").apply(rows).to_list() == [{"text": "d"}]
    assert ColumnNames(completion_column="story").apply(rows).to_list() == [{"completion": "d", "prompt": "a"}]


def test_flags_name_other_columns():
    rows = Dataset.from_list([{"MR": "a", "answer": "b", "prompt": "unused"}])
    named = ColumnNames(prompt_column="mr", completion_column="answer").apply(rows)
    assert named.to_list() == [{"prompt": "a", "completion": "b"}]
    with pytest.raises(ValueError, match=r"no column 'ref'.*MR, answer, prompt"):
        ColumnNames(completion_column="ref").apply(rows)


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


@pytest.mark.parametrize(
    ("row", "prompt", "spans"),
    [
        ({"text": "One. Two."}, None, ("One.", "Two.")),
        ({"prompt": "", "completion": 42}, "", ("42",)),
        ({"messages": turns("Hi", "Hello")}, "Hi", ("Hello",)),
        ({"messages": turns("a", "b", "c", "d")}, "user: a\nassistant: b\nuser: c", ("d",)),
        ({"prompt": turns("Hi"), "completion": turns("", "Hello")[1:]}, "Hi", ("Hello",)),
        ({"prompt": "p", "steps": ["One. Two.", "3"]}, "p", ("One. Two.", "3")),
    ],
)
def test_row_formats(row, prompt, spans):
    (example,) = read_examples([row], 4, 160)
    assert (example.prompt, example.target.spans) == (prompt, spans)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "empty"),
        ([{"text": " "}], "empty"),
        ([{"question": "a", "prompt": "b"}], "present are: question, prompt"),
        ([{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": None}], "Row 2: `completion` is missing"),
        ([{"prompt": "a", "completion": " "}], "Row 1 has an empty completion"),
        ([{"prompt": "a", "completion": "b", "steps": ["c"]}], "do not add up"),
    ],
)
def test_bad_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        read_examples(rows, 4, 160)


@pytest.mark.parametrize(
    ("answer", "choices"),
    [
        ("dog", ["cat", "dog"]),
        ("B", ["cat", "dog"]),
        (1, ["cat", "dog"]),
        ("2", {"text": ["cat", "dog"], "label": ["1", "2"]}),
    ],
)
def test_a_choice_by_text_letter_index_or_label(answer, choices):
    rows = Dataset.from_list([{"answer": answer, "choices": choices}])
    assert read_answers(rows, "It is {}.") == (["It is dog."], [["It is cat.", "It is dog."]])


def test_answer_templates():
    assert worded("{x}", r"\boxed{{}}") == r"\boxed{{x}}"
    assert worded("The answer is 4.", "The answer is {answer}.") == "The answer is 4."
    assert inferred_template(["4", "5", "6"], ["So 4.", "So 5.", "Six"]) == "So {}."
    assert inferred_template(["4", "5"], ["Four", "So 5."]) is None
    with pytest.raises(ValueError, match="exactly one"):
        worded("4", "The answer is")


def test_word_problems_are_right_evenly_mixed_and_unseen():
    problems = word_problems(3000, 999)
    assert not {row["prompt"] for row in problems["train"]} & {row["prompt"] for row in problems["test"]}
    counts = [row["completion"].count("=") for row in problems["test"]]
    assert [counts.count(n) for n in (1, 2, 3)] == [333] * 3
    for row in problems["test"]:
        total, *operands = (int(word) for word in row["prompt"].replace(".", " ").split() if word.isdigit())
        for operand, step in zip(operands, row["completion"].split("\n")[:-1], strict=True):
            result = total + operand if "+" in step else total - operand
            assert step in (f"{total} + {operand} = {result}", f"{total} - {operand} = {result}")
            total = result
        assert row["completion"].endswith("\n" + row["answer"]) and row["answer"] == f"The answer is {total}."


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["excel.csv", "number.jsonl"])
def test_a_folders_files_are_read_as_single_files_are(tmp_path, name, streaming):
    for shard in ("train-1", "train-2", "test"):
        write(tmp_path, f"{shard}-{name}", FILES[name])
    assert list(load_rows(tmp_path, streaming=streaming)) == ROWS * 2
    assert list(load_rows(tmp_path, "test", streaming=streaming)) == ROWS
    write(tmp_path, f"train-3-{name}", FILES[name].replace("prompt", "question"))
    with pytest.raises(ValueError, match="different columns"):
        load_rows(tmp_path, streaming=streaming)


def test_a_folders_rows_may_lack_an_optional_column(tmp_path):
    write(tmp_path, "train-1.jsonl", '{"prompt": "a", "completion": "b", "answer": "b"}')
    write(tmp_path, "train-2.jsonl", '{"prompt": "c", "completion": "d"}')
    assert list(load_rows(tmp_path)["answer"]) == ["b", None]


@pytest.mark.parametrize(
    ("name", "text", "option", "expected"),
    [
        ("train.txt", "a\nb\n\nc", "sample_by: paragraph", ["a\nb", "c"]),
        ("train.csv", "id;text\n1;007\n", 'delimiter: ";"', ["007"]),
        ("train.tsv", "id\ttext\n1\t007\n", "default: true", ["007"]),
    ],
)
def test_a_folders_card_is_followed(tmp_path, name, text, option, expected):
    write(tmp_path, name, text)
    write(tmp_path, "README.md", f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n  {option}\n---\n")
    assert list(load_rows(tmp_path)["text"]) == expected


def test_one_saved_table_is_not_its_own_test_split(tmp_path):
    Dataset.from_list(ROWS).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="has no splits"):
        DataOptions(dataset_name=str(tmp_path), dataset_test_split="test").load()


def test_a_whole_number_is_an_index_whatever_the_choices_are():
    assert read_answers(Dataset.from_list([{"answer": 2, "choices": [2, 3, 4]}]), None)[0] == ["4"]


def test_renamed_columns_stay_on_disk_and_may_have_two_roles(tmp_path):
    Dataset.from_list([{"q": "a", "a": "b"}]).save_to_disk(tmp_path)
    named = ColumnNames(prompt_column="q", completion_column="a", answer_column="a").apply(load_rows(tmp_path))
    assert named.cache_files and named.to_list() == [{"prompt": "a", "completion": "b", "answer": "b"}]
