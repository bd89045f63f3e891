"""The sampler's passes through the network: over whole rows, or with blocks over what the cache lacks."""

from typing import NamedTuple

import torch
from torch import Tensor

from .backbones import Layout
from .backbones.attention import BlockCache
from .blocks import block_numbers
from .feedback import Prediction
from .network import DenoisingNetwork


class States(NamedTuple):
    """A pass's flattened hidden states. Column c of row r was run at `origins[r] + c`."""

    hidden: Tensor
    origins: Tensor
    shift: int

    def predicting(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The places in `hidden` that predict these tokens."""
        return (self.origins[rows] + (columns - self.shift).clamp(min=0)).to(self.hidden.device)


class Passes:
    """Runs one batch of right-padded rows again and again. All its bookkeeping is on the CPU."""

    def __init__(self, model: DenoisingNetwork, prompt_length: Tensor, block_size: int, use_cache: bool) -> None:
        self.model, self.prompt_length, self.block_size = model, prompt_length, block_size
        self.in_blocks = model.config.block_size is not None
        self.cache = (
            BlockCache(len(prompt_length)) if self.in_blocks and use_cache and model.backbone.can_cache else None
        )
        # Each row's number of tokens whose cached keys and values are final.
        self.cached = torch.zeros_like(prompt_length)

    def run(
        self, ids: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor, time: Tensor, feedback: Prediction | None
    ) -> States:
        """One pass over the first `lengths` tokens of `rows`, whose open blocks begin at `starts`.

        The positions of `feedback` index the flattened `ids`.
        """
        model, device, shift = self.model, self.model.device, int(self.model.config.right_shift_logits)
        starts, lengths = starts[rows], lengths[rows]
        # A finished block is cached by the next block's first pass, which saves it a pass of its own.
        needs_previous = shift * (ids[rows, starts] == model.config.mask_token_id)
        first = torch.minimum(self.cached[rows], starts - needs_previous).clamp(min=0)
        columns = first[:, None] + torch.arange(int((lengths - first).max()))
        positions = torch.minimum(columns, lengths[:, None] - 1)
        origins = torch.zeros_like(self.cached).index_copy_(
            0, rows, torch.arange(len(rows)) * columns.shape[1] - first
        )

        keys = torch.arange(int(lengths.max()))[None]
        real = keys < lengths[:, None]
        layout = Layout(positions.to(device), None if real.all() else real.to(device))
        if self.in_blocks:
            own, other = (
                block_numbers(part, self.prompt_length[rows], self.block_size, model.config.prompt_in_blocks)
                for part in (positions, keys)
            )
            visible = real[:, None] & (other[:, None] <= own[:, :, None])
            layout = Layout(layout.positions, None, visible.to(device), keys.to(device), self.cache)
        if self.cache is not None:
            self.cache.select(rows.to(device), columns.to(device), keys.shape[1])
            self.cached[rows] = starts
        if feedback is not None:
            places = origins[feedback.positions // ids.shape[1]] + feedback.positions % ids.shape[1]
            feedback = feedback._replace(positions=places.to(device))
        embeddings = model.embed(ids[rows].gather(1, positions).to(device), feedback).embeddings
        return States(model.encode(embeddings, layout, time[rows].to(device)).flatten(0, 1), origins, shift)
