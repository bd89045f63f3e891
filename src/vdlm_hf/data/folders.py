"""Which files of a folder make a split. Every other file is named."""

import glob
import re
from dataclasses import fields
from pathlib import Path

from datasets import BuilderConfig, load_dataset_builder
from huggingface_hub import DatasetCard

from .decoding import suffix_of, uncompressed
from .notices import listed, notify
from .parsers import PARSERS, SEPARATORS

SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|development",
    "test": "test|testing|eval|evaluation|held[-_ ]?out|hold[-_ ]?out",
}
SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|changelog)\.txt|(config|dataset_infos?)\.json", re.IGNORECASE)
# Data that is not read here, unlike a note or a script, may not just be passed over.
OTHER_DATA = {".arrow", ".xml", ".zip", ".zst", ".lz4", ".tar", ".tgz", ".7z", ".numbers", ".xlsb", ".pkl", ".db"}


def files_of_split(folder: Path, split: str, config: str | None, held_apart: Path | None = None) -> list[Path]:
    """No files, if a card leaves them to `datasets`. Any at or under `held_apart` are left out."""
    present = _files_in(folder)
    data = [file for file in present if suffix_of(file) in PARSERS and not NOT_DATA.fullmatch(file.name)]
    apart = {file for file in present if _is_within(file, held_apart) and not _is_within(folder, held_apart)}
    if config or _card_lists_files(folder):
        files = _listed_by_card(folder, split, config)
    elif others := [file.name for file in present if suffix_of(file) in OTHER_DATA and file not in apart]:
        raise ValueError(f"{folder} holds {listed(others)}, which cannot be read. Unpack, convert or move it.")
    elif not data:
        raise ValueError(f"{folder} has no data files, whose names end in {listed(PARSERS)}.")
    else:
        # A file that was unpacked beside its archive counts once.
        unpacked = {file for file in data if file == uncompressed(file)}
        data = [file for file in data if file in unpacked or uncompressed(file) not in unpacked]
        files = _named_for(split, [file for file in data if file not in apart], folder)
    if not files:
        return []
    if not (files := [file for file in files if not (apart and _is_within(file, held_apart))]):
        raise ValueError(f"{held_apart} is all of the split {split!r} in {folder}. Evaluate on other rows.")
    read = {file.resolve() for file in files}
    if rest := [file.relative_to(folder) for file in present if file.resolve() not in read]:
        notify(f"Not in the split {split!r} of {folder}, and not read for it: {listed(rest)}")
    return files


def _files_in(folder: Path) -> list[Path]:
    """Hidden files and a spreadsheet's lock files aside. A file with several links to it counts once."""
    # Unlike `Path.glob`, this follows links to folders.
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    files = [folder / name for name in names if not any(part.startswith(("__", "~$")) for part in Path(name).parts)]
    return sorted({file.resolve(): file for file in reversed(files) if not file.is_dir()}.values())


def _is_within(path: Path, outer: Path | None) -> bool:
    return outer is not None and path.resolve().is_relative_to(outer.resolve())


def _named_for(split: str, files: list[Path], folder: Path) -> list[Path]:
    splits = {file: _split_of(file.relative_to(folder)) for file in files}
    unnamed = [file.relative_to(folder) for file in files if splits[file] is None]
    if unnamed and len(unnamed) < len(files):
        named = [file.relative_to(folder) for file in files if splits[file]]
        raise ValueError(
            f"In {folder}, {listed(named)} is named for a split, and {listed(unnamed)} for none. Name one file, move "
            "those that are not data, or put each in a folder named train, validation or test."
        )
    wanted = split if split in splits.values() else _split_of(Path(split))
    if not (chosen := [file for file in files if (splits[file] or "train") == wanted]):
        names = sorted({name or "train" for name in splits.values()})
        raise ValueError(f"{folder} has no split {split!r}. Its splits are: {listed(names) or 'none'}.")
    return chosen


def _split_of(file: Path) -> str | None:
    """The split that the outermost part of a path is named for, as in test/a.csv, myTest.csv and testset.csv."""
    if shard := SHARD.match(file.as_posix()):
        return shard[1]
    for part in file.parts:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()
        patterns = {name: rf"(?<![a-z])({own})(set|data)?(?![a-z])" for name, own in SPLIT_WORDS.items()}
        if len(found := [name for name, pattern in patterns.items() if re.search(pattern, words)]) > 1:
            raise ValueError(f"{file} is named for both {found[0]} and {found[1]}. Rename it, or name one file.")
        if found:
            return found[0]
    return None


def _card_lists_files(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"configs:" in card.read_bytes() and "configs" in DatasetCard.load(card).data


def _listed_by_card(folder: Path, split: str, config: str | None) -> list[Path]:
    settings = load_dataset_builder(str(folder), config).config
    files = list(map(Path, (settings.data_files or {}).get(split, ())))
    is_text = all(suffix_of(file) in PARSERS and suffix_of(file) != ".parquet" for file in files)
    return files if is_text and not _has_parsing_options(settings) else []


def _has_parsing_options(settings: BuilderConfig) -> bool:
    """Whether a folder's card asks for a way of parsing that only `datasets` knows."""
    followed = {field.name for field in fields(BuilderConfig)} | {"features"}
    followed |= {name for name in ("sep", "delimiter") if getattr(settings, name, None) in tuple(SEPARATORS)}
    return any(getattr(settings, f.name) != f.default for f in fields(settings) if f.name not in followed)
