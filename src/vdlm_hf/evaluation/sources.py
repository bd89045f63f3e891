"""Where a task's rows are: on the Hub, in a local copy, or still to be generated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from datasets import load_dataset

from ..data.parsers import Row
from ..data.tasks import GeneratedTask
from .formats import read_rows


@dataclass(frozen=True)
class Source:
    """
    Args:
        hub_id: `None` if the Hub has no copy in a layout that is known here.
        subsets: The Hub configurations to join. A row's is kept in its `subset` column.
        patterns: Where a folder keeps a split's files. The first that matches counts.
        file_splits: What file names call a split, where the Hub calls it otherwise.
        many_files: Whether a split has a file for each subject or subtask.
        generated: The task that makes the rows when no data is named.
    """

    hub_id: str | None
    subsets: Callable[[], Sequence[str | None]] = lambda: [None]
    revision: str | None = None
    split: str = "test"
    patterns: tuple[str, ...] = ("{}.*", "{}_subset.*", "*/{}.*")
    file_splits: Mapping[str, str] = field(default_factory=dict)
    many_files: bool = False
    read: Callable[[Path], list[Row]] = read_rows
    generated: GeneratedTask | None = None

    def require_rows(self, data: str | Path | None) -> None:
        if data is None and not (self.hub_id or self.generated):
            raise ValueError("This task is read from local files only. Name its file or folder, as with --data.")

    def rows(self, data: str | Path | None, split: str) -> list[Row]:
        self.require_rows(data)
        if data is None and self.generated:
            return list(self.generated.split(split))
        if data is None:
            return [
                row | {"subset": subset}
                for subset in self.subsets()
                for row in load_dataset(self.hub_id, subset, split=split, revision=self.revision).to_list()
            ]
        path = Path(data).expanduser()
        if not path.exists():
            remedy = "Check the path, or leave it out to use the Hub." if self.hub_id else "Check the path."
            raise ValueError(f"There is no file or folder {data}. {remedy}")
        files = [path] if path.is_file() else self.files(path, split)
        if not files:
            raise ValueError(f"{data} has no file like {self._globs(split)[0]}. Name the file, or another --split.")
        if len(files) > 1 and not self.many_files:
            raise ValueError(f"{data} has both {files[0].name} and {files[1].name}. Name one file.")
        return [row for file in files for row in self.read(file)]

    def files(self, folder: Path, split: str) -> list[Path]:
        for pattern in self._globs(split):
            if found := sorted(folder.glob(pattern)):
                # A file that was unpacked beside its archive counts once.
                return [file for file in found if file.suffix != ".gz" or file.with_suffix("") not in found]
        return []

    def _globs(self, split: str) -> list[str]:
        return [pattern.format(self.file_splits.get(split, split)) for pattern in self.patterns]
