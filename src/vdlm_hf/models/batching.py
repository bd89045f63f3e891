"""Group and pad sequences of different lengths."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch

# The label that a cross-entropy loss leaves out.
IGNORED = -100
# A CPU is fastest while a batch's activations stay in its cache; an accelerator needs far more to be busy.
CPU_BATCH_TOKENS, ACCELERATOR_BATCH_TOKENS = 2048, 16384


def batches_by_length(lengths: Sequence[int], max_tokens: int, max_rows: int | None = None) -> Iterator[list[int]]:
    """Indices grouped by similar length. A padded batch holds at most `max_tokens`, unless it is one sequence."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and ((len(batch) + 1) * lengths[index] > max_tokens or len(batch) == max_rows):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def padded_size(size: int, multiple: int = 8) -> int:
    """The next of a few sizes, at most a quarter apart once they are large.

    A CPU compiles a bf16 kernel for each shape and keeps 1,024 of them. With more, a third of a step goes to that.
    """
    return size + -size % max(multiple, 1 << max(0, size.bit_length() - 3))


def length_mask(lengths: torch.Tensor, width: int) -> torch.Tensor:
    """[rows, width], true at the first `lengths[row]` positions of each row."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def pad_ids(rows: Sequence[Sequence[int]], fill: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Right-padded ids, and the mask of the real ones."""
    lengths = np.array([len(row) for row in rows], dtype=np.int64)
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = list(chain.from_iterable(rows))
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device)


def pad_states(rows: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Right-padded [length, width] tensors, and the mask of the real positions."""
    states = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    return states, length_mask(torch.tensor([len(row) for row in rows], device=states.device), states.shape[1])


def lowest(scores: torch.Tensor, among: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """A mask of each row's `counts` lowest scores. Ties go to the left."""
    ranks = scores.masked_fill(~among, torch.inf).argsort(dim=1, stable=True).argsort(1)
    return among & (ranks < counts[:, None])
