"""How much of a text an inversion restores, and how much of a search index a defence leaves."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch.nn import functional as F

from ..models.encoder import SpanEncoder

NEIGHBOURS, MOST_QUERIES, QUERIES_AT_ONCE = 10, 1000, 100
LOW_SCORE_NOTE = (
    "A low score shows only what this search could not do within its budget. It does not show that the vectors are "
    "safe: a larger budget, a trained inverter or knowledge of the texts may recover more."
)


def recovery(encoder: SpanEncoder, references: Sequence[str], texts: Sequence[str]) -> tuple[list[bool], list[float]]:
    """For each text, whether the encoder's tokenizer reads it as its reference, and the F1 of their tokens."""
    # Counted apart, since a prefix would make any two texts overlap.
    prefix = Counter(encoder.windows.ids([""])[0])
    wanted, written = (encoder.windows.ids([text.strip() for text in side]) for side in (references, texts))
    bags = [(Counter(a) - prefix, Counter(b) - prefix) for a, b in zip(wanted, written, strict=True)]
    f1 = [2 * (a & b).total() / (a.total() + b.total()) if a or b else 1.0 for a, b in bags]
    return [a == b for a, b in zip(wanted, written, strict=True)], f1


def neighbour_count(rows: int) -> int:
    """Fewer in a small set, where any ten would be most of the rows."""
    return max(1, min(NEIGHBOURS, rows // 10))


def surviving_neighbours(original: torch.Tensor, altered: torch.Tensor) -> float | None:
    """The share of each row's nearest neighbours by cosine that are still among them. `None` for under three rows."""
    if len(original) < 3:
        return None
    count, original, altered = neighbour_count(len(original)), F.normalize(original), F.normalize(altered)
    kept = []
    for queries in torch.arange(min(len(original), MOST_QUERIES)).split(QUERIES_AT_ONCE):
        before, after = ((rows[queries] @ rows.T).scatter(1, queries[:, None], -2) for rows in (original, altered))
        # A row that ties with the last neighbour, such as its duplicate, is as good as that neighbour.
        least = before.topk(count).values[:, -1:] - 1e-6
        kept.append(before.gather(1, after.topk(count).indices) >= least)
    return float(torch.cat(kept).float().mean())
