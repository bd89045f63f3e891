"""The search against the encoder, as `invert`'s last stage."""

import torch

from ..encoder import SpanEncoder
from ..inversion.search import MAX_TEXT_TOKENS, Found, SearchConfig, Searcher
from ..inversion.targets import Targets

DEFAULT_CALLS = 1000
# An encoder's weights outside its token table, times its vocabulary: the work of reading that vocabulary once.
# all-MiniLM-L6-v2 has 3e11, which takes a CPU core half a minute.
MOST_CPU_WORK, MOST_ACCELERATOR_WORK = 1e12, 1e14
SPARE_TOKENS = 16
# Among many edits, some fit a noisy target a little better than its true text does.
LEAST_GAIN = 0.1


def search_budget(asked: int | None, encoder: SpanEncoder, has_embedder: bool) -> int:
    """The encoder calls for each inexact row. By default there are none, unless the encoder is local and small."""
    if encoder.config.api or has_embedder:
        if asked:
            raise ValueError("The search runs the model's own local encoder. Leave `max_encoder_calls` out.")
        return 0
    if asked is not None:
        return asked
    table = encoder.backbone.get_input_embeddings().weight
    work = (encoder.backbone.num_parameters() - table.numel()) * len(table)
    return DEFAULT_CALLS if work <= (MOST_CPU_WORK if table.is_cpu else MOST_ACCELERATOR_WORK) else 0


def improved_by_search(
    searcher: Searcher, targets: Targets, found: list[Found], starts: list[list[str]], budget: int, batch_size: int
) -> list[Found]:
    """Search from the `starts` of each inexact row. Its text is replaced only by a clearly closer one."""
    inexact = [row for row, own in enumerate(found) if not targets.matches([row], own.vector[None])]
    lengths = map(len, searcher.oracle.encode([found[row].text for row in inexact]))
    settings = SearchConfig(
        max_encoder_calls=budget,
        max_new_tokens=min(MAX_TEXT_TOKENS, max([SearchConfig.max_new_tokens, *(n + SPARE_TOKENS for n in lengths)])),
        batch_size=min(batch_size, SearchConfig.batch_size),
    )
    improved = list(found)
    for row, new in searcher.run(targets, {row: starts[row] for row in inexact}, settings).items():
        before, after = torch.cosine_similarity(torch.stack([found[row].vector, new.vector]), targets.vectors[[row]])
        is_other = searcher.oracle.encode([new.text]) != searcher.oracle.encode([found[row].text])
        is_closer = after - before > LEAST_GAIN * (1 - before)
        is_better = is_other and (is_closer or targets.matches([row], new.vector[None]))
        improved[row] = new if is_better else found[row]._replace(calls=new.calls)
    return improved
