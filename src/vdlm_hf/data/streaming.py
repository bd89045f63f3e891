"""Training on rows that are read as they are needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Any

from datasets import Dataset
from datasets import IterableDataset as StreamedRows
from torch.utils.data import IterableDataset

from .ordering import Visit
from .tables import as_table

ROWS_PER_READ = 1024


def is_stream(rows: Any) -> bool:
    return isinstance(rows, StreamedRows)


def head_of(rows: Iterable[Any], size: int) -> list[Any]:
    return list(islice(rows, size))


def head(rows: Any, size: int) -> Any:
    """A stream's first rows, from which a model is sized and fitted. Any other data set is returned whole."""
    return head_of(rows, size) if is_stream(rows) else rows


class StreamedVisits(IterableDataset[Visit]):
    """Numbered examples without end: the stream starts again when it runs out.

    Args:
        read: From some rows to their examples.
        batch_of: From examples to their collated batch, encoded on the spot.
    """

    def __init__(
        self, rows: StreamedRows, read: Callable[[Dataset], Sequence[Any]], batch_of: Callable[[list[Any]], Any]
    ) -> None:
        self.rows, self.read, self.batch_of = rows, read, batch_of

    def __iter__(self) -> Iterator[Visit]:
        return (Visit(self, numbered) for numbered in enumerate(self._examples()))

    def _examples(self) -> Iterator[Any]:
        for epoch in count():
            self.rows.set_epoch(epoch)
            remaining = iter(self.rows)
            for number, rows in enumerate(iter(partial(head_of, remaining, ROWS_PER_READ), [])):
                try:
                    yield from self.read(as_table(rows))
                except ValueError as error:
                    raise ValueError(
                        f"Counting from row {number * ROWS_PER_READ + 1} of the stream: {error}"
                    ) from error

    def collate(self, numbered: list[tuple[int, Any]]) -> dict[str, Any]:
        visits, examples = map(list, zip(*numbered, strict=True))
        return self.batch_of(examples) | {"visits": visits}
