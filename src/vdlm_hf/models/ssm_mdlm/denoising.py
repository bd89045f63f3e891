"""The reverse process: fill the masks of a batch that fits the context, block by block."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest

import torch
from torch import Tensor

from ..batching import length_mask, lowest
from .blocks import first_position
from .choices import TokenChooser
from .configuration import SSMMDLMConfig
from .feedback import Prediction
from .passes import Passes, States
from .sampling import choose_by_rank
from .schedules import (
    FINAL_TIME,
    MOST_STEPS,
    Pass,
    ancestral_schedule,
    draw_reveal_steps,
    even_schedule,
    remasking_schedule,
)

KNOWN = -1
NO_PASS = Pass(-1.0, 0)


class Block:
    """The masks that are being filled: those from `starts` to `stops`, in a view of the columns that a pass reads."""

    def __init__(
        self,
        config: SSMMDLMConfig,
        ids: Tensor,
        is_blank: Tensor,
        masked: Tensor,
        all_masks: Tensor,
        starts: Tensor,
        stops: Tensor,
    ) -> None:
        self.config, self.starts, self.stops = config, starts, stops
        width = int(stops.max()) if self.config.block_size else masked.shape[1]
        self.ids, self.is_blank = ids[:, :width], is_blank[:, :width]
        self.is_open = masked[:, :width] & length_mask(stops, width)
        self.sizes, self.all_masks = self.is_open.sum(-1), all_masks.clamp(min=1)
        self.later_masks = masked.sum(-1) - self.sizes
        self.turns = torch.zeros(self.is_open.shape)
        self.prediction: Prediction | None = None

    def masked(self) -> Tensor:
        return self.is_open & (self.ids == self.config.mask_token_id)

    def row_time(self, time: Tensor) -> Tensor:
        """The time as training knew it: a block's own, or else that of the whole row."""
        if self.config.block_size:
            return time
        return torch.where(self.sizes == self.all_masks, time, (self.later_masks + time * self.sizes) / self.all_masks)

    def feedback_for(self, where: Tensor) -> Prediction | None:
        """The part of the last pass's prediction that lies at `where`."""
        if self.prediction is None:
            return None
        kept = where.flatten()[self.prediction.positions].nonzero()[:, 0]
        return self.prediction.select(kept) if len(kept) else None


class Denoiser:
    """One run of the sampler over right-padded rows. Without blocks, all of a row's masks are one block.

    Each row follows a schedule of its own, so its text does not depend on the rest of the batch.

    Attributes:
        ids: The batch so far, on the CPU like all of these.
        lengths: Each row's tokens. With block diffusion, a row that ends loses the blocks that it never began.
        end_ids: For each row, the token that ends it, or -1 if none does.
        is_blank: The masks that must become text.
        reveal_steps: The step at which each position was last revealed, or `KNOWN`.
        log_probs: The model's log-probability of each token when it was revealed, or 0 for a known one.
        pass_counts: How many passes each row took part in.
    """

    def __init__(self, chooser: TokenChooser, ids: Tensor, lengths: Tensor, end_ids: Tensor, is_blank: Tensor) -> None:
        self.chooser, self.settings, self.config = chooser, chooser.settings, chooser.model.config
        self.ids, self.lengths, self.end_ids, self.is_blank = ids.clone(), lengths.clone(), end_ids, is_blank
        self.reveal_steps = torch.full_like(ids, KNOWN)
        self.log_probs = torch.zeros(ids.shape)
        self.pass_counts, self.step = torch.zeros_like(lengths), 0
        self.has_ended = torch.zeros_like(lengths, dtype=torch.bool)

        self.block_size = min(self.settings.block_size or self.config.block_size or ids.shape[1], ids.shape[1])
        self.has_blocks = bool(self.settings.block_size or self.config.block_size)
        self.is_ranked = self.settings.order != "ancestral" or self.settings.threshold is not None
        masked = self.masked()
        self.mask_counts, self.prompt_length = masked.sum(-1), first_position(masked, None)
        self.passes = Passes(chooser.model, self.prompt_length, self.block_size, self.settings.use_cache)

    def masked(self) -> Tensor:
        return (self.ids == self.config.mask_token_id) & length_mask(self.lengths, self.ids.shape[1])

    def run(self) -> Iterator[None]:
        """Yields after each block."""
        while self.masked().any():
            self._fill(self.next_block())
            yield

    def next_block(self) -> Block:
        """Each row's first block that has a mask."""
        masked = self.masked()
        settled = first_position(masked, None)
        starts = settled - (settled - self.prompt_length) % self.block_size
        stops = torch.where(masked.any(-1), torch.minimum(starts + self.block_size, self.lengths), 0)
        return Block(self.config, self.ids, self.is_blank, masked, self.mask_counts, starts, stops)

    def _fill(self, block: Block) -> None:
        schedules = self._schedules(block)
        table = torch.tensor([*zip_longest(*schedules, fillvalue=NO_PASS), [NO_PASS] * len(schedules)])
        for now, following in pairwise(table):
            is_due = now[:, 0] >= 0
            rows = (is_due if self.settings.remasking else is_due & block.masked().any(-1)).nonzero()[:, 0]
            if not len(rows):
                break
            self.advance(block, rows, now, following[:, 0])
        self._end_finished_rows(block)

    def _schedules(self, block: Block) -> list[list[Pass]]:
        settings, generator = self.settings, self.chooser.generator
        counts = block.sizes.tolist()
        if settings.remasking:
            return [remasking_schedule(count, settings.num_steps, settings.remasking, generator) for count in counts]
        if self.is_ranked:
            return [even_schedule(count, settings.num_steps) for count in counts]
        num_steps = min(settings.num_steps, MOST_STEPS)
        steps = draw_reveal_steps(sum(counts), MOST_STEPS if self.has_blocks else num_steps, generator)
        block.turns[block.is_open] = steps.argsort(stable=True).argsort().float()
        if self.has_blocks:
            return [even_schedule(count, num_steps) for count in counts]
        return [ancestral_schedule(own.tolist(), num_steps, self.config.feeds_back_at) for own in steps.split(counts)]

    def advance(self, block: Block, rows: Tensor, now: Tensor, next_time: Tensor) -> None:
        """One pass over `rows`. `now` holds each row's `Pass`."""
        settings, config, masked = self.settings, self.config, block.masked()
        time, reveals, remasks = now[:, 0], now[:, 1].long(), now[:, 2].long()
        if settings.threshold is not None:
            time = masked.sum(-1) / block.sizes.clamp(min=1)
        masked &= torch.zeros_like(self.has_ended).index_fill_(0, rows, True)[:, None]
        feedback = block.feedback_for(masked & config.feeds_back_at(block.row_time(time))[:, None])
        lengths = block.stops if config.block_size else self.lengths
        states = self.passes.run(block.ids, rows, block.starts, lengths, block.row_time(time), feedback)
        if settings.remasking:
            block.turns = torch.rand(masked.shape, generator=self.chooser.generator)
        remasked = lowest(block.turns, block.is_open & ~masked, remasks) if settings.remasking else None

        if self.is_ranked:
            self._reveal_surest(block, states, masked, reveals)
        else:
            chosen = lowest(block.turns, masked, reveals)
            feeds_next = config.feeds_back_at(block.row_time(next_time)) & (next_time >= 0)
            block.prediction = self._predict(states, masked & ~chosen & feeds_next[:, None])
            self._draw(block, states, chosen, is_greedy=time <= FINAL_TIME)
        if remasked is None:
            self._end_finished_rows(block)
        else:
            block.ids[remasked] = config.mask_token_id
        self.pass_counts[rows] += 1
        self.step += 1

    def _predict(self, states: States, where: Tensor) -> Prediction | None:
        if not where.any():
            return None
        prediction = self.chooser.model.predict(states.hidden, states.predicting(*where.nonzero().T))
        return prediction._replace(positions=where.flatten().nonzero()[:, 0])

    def _reveal_surest(self, block: Block, states: States, masked: Tensor, reveals: Tensor) -> None:
        settings = self.settings
        if not masked.any():
            block.prediction = None
            return
        survey, block.prediction = self.chooser.survey(states, block.ids, block.is_blank, masked)
        scores = survey.margin if settings.order == "margin" else survey.confidence
        if self.config.block_size and self.config.right_shift_logits:
            # A block's first token is predicted from the block before, so waiting would teach it nothing.
            scores = scores.masked_fill(torch.arange(masked.shape[1]) == block.starts[:, None], 2)
        is_sure = survey.confidence >= (settings.threshold or torch.inf)
        chosen = choose_by_rank(scores, masked, reveals, is_sure, survey.tokens == self.end_ids[:, None])
        if settings.sampling_temperature:
            self._draw(block, states, chosen, is_greedy=torch.zeros_like(self.has_ended))
        else:
            self._reveal(block, chosen, survey.tokens[chosen], survey.log_probs[chosen])

    def _draw(self, block: Block, states: States, chosen: Tensor, is_greedy: Tensor) -> None:
        if chosen.any():
            self._reveal(block, chosen, *self.chooser.draw(states, block.ids, block.is_blank, chosen, is_greedy))

    def _reveal(self, block: Block, chosen: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
        width = chosen.shape[1]
        block.ids[chosen], self.log_probs[:, :width][chosen] = tokens, log_probs
        self.reveal_steps[:, :width][chosen] = self.step

    def _end_finished_rows(self, block: Block) -> None:
        """A row has ended once it has an end token with no mask before it. Its other masks become that token."""
        is_end = block.is_open & (block.ids == self.end_ids[:, None])
        ends = (is_end & (block.masked().cumsum(-1) == 0)).any(-1) & ~self.has_ended
        if not ends.any():
            return
        self.has_ended |= ends
        if self.config.block_size:
            self.lengths = torch.where(ends, block.stops, self.lengths)
        rest = self.masked() & ends[:, None]
        self.ids[rest] = self.end_ids[:, None].expand_as(rest)[rest]
        self.reveal_steps[rest] = self.reveal_steps.amax(-1, keepdim=True).expand_as(rest)[rest]
