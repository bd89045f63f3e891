"""Files as people save them, and the limits on them."""

import bz2
import gzip
import json

import pytest
import xlsxwriter
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from vdlm_hf.data import tables
from vdlm_hf.data.columns import ColumnNames
from vdlm_hf.data.reading import load_rows

ROWS = [{"prompt": "Where’s the café?", "completion": "007"}, {"prompt": "NA", "completion": "It costs 5 €, Señor."}]
CSV = 'prompt,completion\nWhere’s the café?,007\nNA,"It costs 5 €, Señor."\n'
TSV = "prompt\tcompletion\nWhere’s the café?\t007\nNA\tIt costs 5 €, Señor.\n"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "windows.csv": CSV.encode("cp1252"),
    "windows.jsonl": JSONL.encode("cp1252"),
    "wide.csv": CSV.encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-le"),
    "unicode text.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "tabs.txt": TSV,
    "titled.txt": "My rows\t\n" + TSV,
    "commas.txt": CSV,
    "lines.txt": JSONL,
    "commas.tsv": CSV,
    "declared.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "declared.tsv": "sep=^\n" + TSV.replace("\t", "^"),
    "title.csv": "Rows; 2024, all of them\n\n" + CSV,
    "padded title.csv": "My rows,\n,\n" + CSV,
    "comments.csv": "# Exported: today\n# Source: a, b, c\n" + CSV,
    "joined.csv": CSV.replace("007\n", "007\nprompt,completion\n"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n{", "\n\ufeff{"),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "wrapped on one line.json": json.dumps({"rows": ROWS}),
    "array.jsonl": json.dumps(ROWS),
    "packed.CSV.bz2": bz2.compress(CSV.encode()),
}


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, cells in enumerate(rows):
                sheet.write_row(number, 0, cells)
    return path


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(tmp_path, name, streaming):
    assert list(load_rows(write(tmp_path / name, FILES[name]), streaming=streaming)) == ROWS


@pytest.mark.parametrize(
    ("name", "note"),
    [("windows.csv", "as Windows-1252"), ("title.csv", "header in line 3"), ("wrapped.json", "'data', not version")],
)
def test_what_was_assumed_or_passed_over_is_said(tmp_path, capsys, name, note):
    load_rows(write(tmp_path / name, FILES[name]))
    said = capsys.readouterr().err
    assert said.startswith(f"Read 2 rows from {tmp_path / name}") and note in said


def test_a_title_above_columns_of_other_names(tmp_path):
    rows = load_rows(write(tmp_path / "a.csv", "Restaurants;\nmr;ref\na, b;c\n"))
    assert rows.to_list() == [{"mr": "a, b", "ref": "c"}]


def test_a_column_without_a_name_is_kept(tmp_path):
    assert load_rows(write(tmp_path / "a.csv", ",text,\n0,a,\n")).to_list() == [{"column 1": "0", "text": "a"}]


@pytest.mark.parametrize(
    "lines", [["Well, text, as they say", "b"], ["\tAn indented line", "\tAnother"], ["apple", "answer"], ['{"a', "b"]]
)
def test_prose_is_not_taken_for_a_table(tmp_path, lines):
    assert load_rows(write(tmp_path / "a.txt", "\n".join(lines)))["text"][:] == lines


def test_a_table_in_a_text_file_needs_its_columns_named(tmp_path):
    path = write(tmp_path / "a.txt", "my question\treply\na\tb\n")
    with pytest.raises(ValueError, match=r"looks like a table.*--prompt_column"):
        load_rows(path)
    assert load_rows(path, text_columns=["reply"]).to_list() == [{"my question": "a", "reply": "b"}]
    assert load_rows(path, text_columns=["text"])["text"][:] == ["my question\treply", "a\tb"]


def test_a_workbook(tmp_path, capsys):
    table = [["My rows"], [], ["Prompt", "Completion"], ["a", "007"], [7, 0.1 + 0.2], [True, 123456789012]]
    rows = load_rows(workbook(tmp_path / "a.xlsx", notes=[["Exported today"]], rows=table))
    assert [list(row.values()) for row in ColumnNames().apply(rows)] == [
        ["a", "007"],
        ["7", "0.3"],
        ["TRUE", "123456789012"],
    ]
    assert "the sheet rows, not notes" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"several sheets.*train, test"):
        load_rows(workbook(tmp_path / "b.xlsx", train=table, test=table))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda sheet: sheet.merge_range(1, 0, 2, 0, "a"), "rows 2 to 3 share a merged cell"),
        (lambda sheet: sheet.write_formula(2, 0, "=1/0", value="#DIV/0!"), "row 3 has the error #DIV/0!"),
        (lambda sheet: sheet.write(1_000_000, 16_000, "far"), "cannot be read as a workbook"),
    ],
)
def test_cells_that_hold_no_text_of_their_own(tmp_path, change, message):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["prompt", "completion"])
        sheet.write_column(1, 1, ["b", "c"])
        change(sheet)
    with pytest.raises(ValueError, match=message):
        load_rows(tmp_path / "a.xlsx")


BROKEN = {
    "quote.tsv": ('text\n"An open quote\nsecond row\nthird row, 5"\nfourth\n', "line 2 to line 4 may be several rows"),
    "twice.jsonl": ('{"text": "a"}\n{"text": "b", "text": "c"}', "line 2.*'text' twice"),
    "first.jsonl": ('{"text": "a",}\n{"text": "b"}', "line 1 is not valid JSON"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows .train, test"),
    "nul.csv": ("text,ans\0wer\na,b\n", "no NUL character"),
    "half.jsonl": ('{"text": "a \\ud83d"}', "half a Unicode character"),
    "damaged.csv": (CSV.encode() + b"a,\xe9\n", "Save it as UTF-8"),
    "cyrillic.csv": ("text\nПривет, как дела\n".encode("cp1251"), "Save it as UTF-8"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-12], "cut short or damaged"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "not.xlsx": ("x", "cannot be read as a workbook"),
    "not.parquet": ("x" * 20, r"not\.parquet"),
    "quotes.csv": (',"a' * 33_000 + "\nb\n", "broken quoting"),
    "columns.csv": (",".join(map(str, range(20_000))), "limit is 512"),
    "keys.jsonl": ("".join(f'{{"k{n}": 1}}\n' for n in range(600)), "512 different keys"),
    "deep.json": ("[" * 100_000 + "]" * 100_000, "hundreds deep"),
    "deep.jsonl": ('{"text": "a"}\n' + '{"a":' * 100_000 + "1" + "}" * 100_000, "hundreds deep"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(ValueError, match=message):
        load_rows(write(tmp_path / name, content))


def test_objects_too_deep_or_varied_for_arrow_are_kept_as_json():
    deep = json.loads("[" * 200 + "]" * 200)
    rows = tables.as_table([{"deep": deep, "varied": {f"id{n}": n}} for n in range(300)])
    assert {name: json.loads(cell) for name, cell in rows[7].items()} == {"deep": deep, "varied": {"id7": 7}}


def test_a_large_file_is_mapped_from_disk_with_the_same_rows(tmp_path, monkeypatch):
    rows = [{"text": 1, "n": 1, "o": {"a": 1}}] * 2 + [{"text": "b", "n": 0.5, "o": {"b": "c"}, "late": [1]}]
    path = write(tmp_path / "a.json", json.dumps(rows))
    in_memory = load_rows(path)
    monkeypatch.setattr(tables, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(tables, "ROWS_PER_BATCH", 2)
    mapped = load_rows(path)
    assert mapped.cache_files and not in_memory.cache_files and mapped.to_list() == in_memory.to_list()
    assert load_rows(write(path, json.dumps(rows).replace('"b",', '"c",')))["text"][:] == ["1", "1", "c"]


cells = st.text(st.sampled_from('ab ,;|"\n7é\\') | st.characters(codec="utf-8", exclude_characters="\r\t"), max_size=8)


@settings(max_examples=50)
@given(st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4), st.sampled_from(",;|"))
def test_any_table_is_read_as_it_was_written(tmp_path_factory, pairs, separator):
    rows, path = [{"prompt": a, "completion": b} for a, b in pairs], tmp_path_factory.getbasetemp() / "any.csv"
    Dataset.from_list(rows).to_pandas().to_csv(path, sep=separator, index=False)
    assert load_rows(path).to_list() == rows
