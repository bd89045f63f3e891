"""Every file of a folder is read or named, and evaluation files are never trained on."""

import gzip
import json

import pytest
from datasets import Dataset

from vdlm_hf.data.reading import load_rows
from vdlm_hf.data.sources import DataOptions


def fill(folder, *names):
    """Each file has one row, whose text is its name."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            Dataset.from_dict({"text": [name]}).to_parquet(path)
        else:
            content = (json.dumps({"text": name}) if ".json" in name else f"text\n{name}\n").encode()
            path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["feb.jsonl", "jan.jsonl", "mar.csv"],
        ["MAR.CSV", "feb.csv"],
        ["a.parquet", "b.csv", "sub/c.jsonl.gz"],
        ["a.parquet", "b[1].parquet"],
        ["contest.csv", "trainees.csv"],
    ],
)
def test_every_file_is_read_and_listed(tmp_path, capsys, names):
    assert load_rows(fill(tmp_path / "test folder [v2]", *names))["text"][:] == names
    said = capsys.readouterr().err
    assert all(name in said for name in names)


@pytest.mark.parametrize(
    "names",
    [
        ("trainset.csv", "devset.csv", "testset.csv"),
        ("myTrain.csv", "myVal.csv", "myTest.csv"),
        ("TRAIN/test.csv", "dev/a.csv", "held_out/a.csv"),
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", "data/test-0.parquet"),
    ],
)
def test_splits_by_name(tmp_path, capsys, names):
    fill(tmp_path, *names, "README.txt", "notes.md", ".hidden.csv", "~$lock.xlsx")
    for split, name in zip(("train", "validation", "test"), names, strict=True):
        assert load_rows(tmp_path, split)["text"][:] == [name]
        left_out = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("Not in"))
        assert all(other in left_out for other in {*names, "README.txt", "notes.md"} - {name})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["jan.csv", "train_feb.csv"], r"train_feb\.csv is named for a split, and jan\.csv for none"),
        (["train_test.csv"], "both train and test"),
        (["a.csv", "b.jsonl.zst"], r"holds b\.jsonl\.zst"),
        (["notes.md"], "no data files"),
        (["test.csv"], "no split 'train'. Its splits are: test"),
    ],
)
def test_a_folder_in_doubt_is_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load_rows(fill(tmp_path, *names))


def test_a_file_counts_once(tmp_path):
    (fill(tmp_path, "a.csv", "a.csv.gz") / "link.csv").symlink_to("a.csv")
    assert load_rows(tmp_path)["text"][:] == ["a.csv"]


@pytest.mark.parametrize(
    ("names", "held", "evaluated"),
    [
        (["trainset.csv", "devset.csv", "testset.csv"], "testset.csv", "testset.csv"),
        (["jan.csv", "feb.csv"], "feb.csv", "feb.csv"),
        (["jan.csv", "more/test.csv"], "more", "more/test.csv"),
        (["train.csv", "test.csv"], ".", "test.csv"),
    ],
)
def test_evaluation_data_inside_the_folder_is_not_trained_on(tmp_path, names, held, evaluated):
    splits = DataOptions(dataset_name=str(fill(tmp_path, *names)), eval_dataset_name=str(tmp_path / held)).load()
    assert [rows["text"][:] for rows in splits] == [names[:1], [evaluated]]


@pytest.mark.parametrize("option", ["dataset_config", "dataset_train_split", "dataset_test_split"])
def test_an_option_that_a_file_cannot_follow_is_refused(tmp_path, option):
    file = str(fill(tmp_path, "a.csv") / "a.csv")
    with pytest.raises(ValueError, match=f"--{option}"):
        DataOptions(dataset_name=file, eval_dataset_name=file, **{option: "other"}).load()
