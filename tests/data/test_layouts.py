"""Chat and instruction layouts, and the columns that go unused."""

import json

import pytest
from datasets import Dataset, Features, Json, List

from vdlm_hf.data.answered import read_answers
from vdlm_hf.data.examples import read_examples, read_prompts
from vdlm_hf.data.sources import DataOptions


def chat(*roles, key="role", content="content", wrap=str):
    return [{key: role, content: wrap(text)} for role, text in zip(roles, ("Hi", "Secret"), strict=False)]


def parts(text):
    return [{"type": "text", "text": text}]


CHAT = chat("user", "assistant")
LAYOUTS = [
    {"messages": chat("user", "model")},
    {"messages": chat("Human", "Assistant")},
    {"messages": chat("user", "assistant", wrap=parts)},
    {"messages": [CHAT[0], {"role": "assistant", "content": parts("Secret")}]},
    {"messages": chat("user", "model", content="parts", wrap=parts)},
    {"messages": [*CHAT, {"role": "assistant", "content": ""}]},
    {"messages": json.dumps(CHAT)},
    {"messages": str(CHAT)},
    {"messages": CHAT[:1], "completion": "Secret"},
    {"messages": CHAT, "completion": "Secret"},
    {"conversations": chat("human", "gpt", key="from", content="value")},
    {"Conversation": CHAT},
    {"prompt": CHAT},
    {"prompt": json.dumps(CHAT)},
    {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])},
    {"prompt": "Hi", "completion": CHAT},
    {"prompt": "Hi", "steps": '["Secret"]'},
    {"instruction": "Hi", "input": "", "output": "Secret", "text": "### Hi ### Secret"},
    {"Instruction": "Hi", "context": None, "response": "Secret"},
]


def loaded(folder, rows, streaming=False, **options):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return DataOptions(dataset_name=str(folder / "a.jsonl"), **options).load(streaming)[0]


@pytest.mark.parametrize("row", LAYOUTS)
def test_the_answer_is_the_target_and_never_in_the_prompt(tmp_path, row):
    for rows in ([row], loaded(tmp_path, [row])):
        assert [(e.prompt, str(e.target)) for e in read_examples(rows, 4, 160)] == [("Hi", "Secret")]
        assert read_prompts(rows) == ["Hi"]


@pytest.mark.parametrize("streaming", [False, True])
def test_an_instructions_input_joins_it(tmp_path, streaming):
    rows = [{"instruction": "Wave.", "output": "Hi"}, {"instruction": "Halve it.", "input": 3.5, "output": "1.75"}]
    assert read_prompts(list(loaded(tmp_path, rows, streaming))) == ["Wave.", "Halve it.\n\n3.5"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": chat("Ann", "Bob")}], "Row 1.*role 'Bob'"),
        ([{"messages": [*CHAT, {"role": "system", "content": "Done"}]}], "asks nothing"),
        ([{"messages": [*CHAT, {"role": "user", "content": ""}]}], "asks nothing"),
        ([{"messages": "User: Hi\nAssistant: Secret"}], "must be a list of turns"),
        ([{"prompt": str(CHAT).replace("}, ", "}\n ")}], "must be a list of turns"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], "not text"),
        ([{"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"name": "f"}]}]}], "calls a tool"),
        ([{"prompt": CHAT, "completion": "Another"}], "two answers"),
        ([{"messages": CHAT[:1]}], "must end in the assistant's turn"),
        ([{"prompt": "a", "steps": "['b' 'c']"}], "list of strings"),
        ([{"text": "a", "completion": "b"}], "--prompt_column text.*--text_column text"),
        ([{"text": "a", "prompt": "b"}], "--completion_column"),
        ([{"text": "a"}, {"question": "q", "completion": "b"}], "Row 2 has a `completion` but no `prompt`"),
        ([{"text": "a"}, {"txt": "b"}], "Row 2: `text` is missing"),
        (["a"], "Row 1 is a str"),
        ([{"text": "a"}, {"text": "a" * 100_000}], "Row 2 has a word of 100,000 characters, and the limit is 4,096"),
        ([{"prompt": "🙂" * 25_000, "completion": "b"}], "Row 1 has a word"),
        ([{"prompt": "a", "completion": "b " * 50_000}], "limit is 65,536"),
    ],
)
def test_a_row_in_doubt_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        read_examples(rows, 4, 160)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"text_column": "text"}, (None, "whole")), ({"completion_column": "b"}, ("q\n\ni", "b"))],
)
def test_a_flag_wins_over_the_instruction_layout(tmp_path, options, expected):
    row = {"instruction": "q", "input": "i", "output": "a", "b": "b", "text": "whole"}
    assert [(e.prompt, str(e.target)) for e in read_examples(loaded(tmp_path, [row], **options), 4, 160)] == [expected]


def test_json_as_a_prompt_or_a_completion_stays_text():
    row = {"prompt": '[{"role": "cook", "value": 1}]', "completion": json.dumps(CHAT)}
    assert [(e.prompt, str(e.target)) for e in read_examples([row], 4, 160)] == [tuple(row.values())]


def test_turns_that_a_hub_data_set_stores_as_json():
    assert read_prompts(Dataset.from_dict({"messages": [CHAT]}, Features(messages=List(Json())))) == ["Hi"]


def test_choices_in_a_tables_cell():
    assert read_answers(Dataset.from_list([{"answer": "B", "choices": "['cat', 'dog']"}]), None)[0] == ["dog"]


@pytest.mark.parametrize(
    ("row", "options", "unused"),
    [
        ({"prompt": "a", "completion": "b", "answer": "b"}, {}, None),
        ({"prompt": "a", "input": "c", "completion": "b", "text": "d"}, {}, "input, text"),
        ({"prompt": "a", "messages": CHAT}, {}, "prompt"),
        ({"q": "a", "prompt": "c", "completion": "b", "messages": CHAT}, {"prompt_column": "q"}, "prompt, messages"),
        ({"text": "a", "completion": "b", "answer": "b"}, {"text_column": "text"}, "completion, answer"),
    ],
)
def test_unused_columns_are_named_once(tmp_path, capsys, row, options, unused):
    read_examples(loaded(tmp_path, [row], **options), 4, 160)
    assert capsys.readouterr().err.splitlines()[1:] == ([f"Columns not used: {unused}"] if unused else [])


def test_a_trainers_unused_columns_are_named(capsys):
    read_examples([{"text": "a", "weight of this row": 2}], 4, 160)
    assert capsys.readouterr().err == "Columns not used: weight of this row\n"


def test_an_input_is_not_joined_to_a_conversation():
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Secret"}]
    with pytest.raises(ValueError, match="`instruction` that is text"):
        read_prompts([{"instruction": turns, "input": "x", "output": "y"}])
