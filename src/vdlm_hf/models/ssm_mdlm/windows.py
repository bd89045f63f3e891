"""Texts that outgrow one canvas or the context: masks are appended and filled in turn, until each row ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from ..batching import pad_ids
from .choices import TokenChooser
from .configuration import SSMMDLMConfig
from .denoising import KNOWN, Denoiser
from .settings import SSMMDLMGenerationConfig


@dataclass
class Row:
    """One text that is being written.

    Attributes:
        tokens: The input's real tokens, then the new ones.
        budget: How many more may be appended.
        end_id: The token that ends a continuation. -1 for infilling and free samples, which run to their length.
        has_blanks: Whether the input has masks that must become text.
    """

    tokens: list[int]
    budget: int
    end_id: int
    has_blanks: bool
    passes: int = 0
    given: int = field(init=False)

    def __post_init__(self) -> None:
        self.given = len(self.tokens)
        self.reveal_steps, self.log_probs = [KNOWN] * self.given, [0.0] * self.given

    def text_span(self, tokens: Sequence[int]) -> slice:
        """Where the text stands in `tokens`: a continuation up to and with its end, or else the whole row."""
        if self.end_id < 0:
            return slice(None)
        new = tokens[self.given :]
        return slice(self.given, self.given + new.index(self.end_id) + 1 if self.end_id in new else None)

    def next_canvas(self, config: SSMMDLMConfig, settings: SSMMDLMGenerationConfig) -> int:
        """How many masks to append now."""
        context = config.max_position_embeddings
        room = context - len(self.tokens)
        if room <= 0 and config.mask_token_id not in self.tokens[-context:]:
            room = settings.stride or max(1, context // 2)
        # Only a model that sees masks beyond its block is misled by more of them than it was trained with.
        is_limited = settings.canvas_length and not config.block_size and self.end_id >= 0
        return min(self.budget, room, settings.canvas_length if is_limited else room)  # type: ignore[type-var, return-value]


def write(chooser: TokenChooser, rows: Sequence[Row], show: Callable[[list[int]], None] | None = None) -> None:
    """Finish `rows` in place. After each block, `show` gets the first row's tokens as far as they are settled."""
    config, padding_id, cpu = chooser.model.config, chooser.model.padding_id, torch.device("cpu")
    step = 0
    while rows := [row for row in rows if row.budget or config.mask_token_id in row.tokens]:
        for row in rows:
            count = row.next_canvas(config, chooser.settings)
            row.tokens += [config.mask_token_id] * count
            row.budget -= count
        offsets = [max(0, len(row.tokens) - config.max_position_embeddings) for row in rows]
        ids, real = pad_ids([row.tokens[offset:] for row, offset in zip(rows, offsets, strict=True)], padding_id, cpu)
        blanks_end = torch.tensor([row.has_blanks * row.given for row in rows]) - torch.tensor(offsets)
        is_blank = torch.arange(ids.shape[1]) < blanks_end[:, None]
        denoiser = Denoiser(chooser, ids, real.sum(-1), torch.tensor([row.end_id for row in rows]), is_blank)
        for _ in denoiser.run():
            if show is not None:
                tokens = [*rows[0].tokens[: offsets[0]], *denoiser.ids[0, : denoiser.lengths[0]].tolist()]
                show(tokens[: [*tokens, config.mask_token_id].index(config.mask_token_id)])
        for index, (row, offset) in enumerate(zip(rows, offsets, strict=True)):
            _copy_back(denoiser, index, row, offset, step)
        step += denoiser.step


def _copy_back(denoiser: Denoiser, index: int, row: Row, offset: int, first_step: int) -> None:
    length = int(denoiser.lengths[index])
    row.tokens[offset:] = denoiser.ids[index, :length].tolist()
    added = len(row.tokens) - len(row.log_probs)
    row.reveal_steps += [KNOWN] * added
    row.log_probs += [0.0] * added
    steps, log_probs = (part[index, :length].tolist() for part in (denoiser.reveal_steps, denoiser.log_probs))
    for place, (step, log_prob) in enumerate(zip(steps, log_probs, strict=True), offset):
        if step != KNOWN:
            row.reveal_steps[place], row.log_probs[place] = first_step + step, log_prob
    row.passes += int(denoiser.pass_counts[index])
    if denoiser.has_ended[index]:
        row.budget = 0
