"""Where tokens stand, and what each sees in block diffusion (Arriola et al., 2025)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .configuration import SSMMDLMConfig


def token_positions(like: Tensor, real: Tensor | None) -> Tensor:
    """Each token's number among the real ones of its row: [batch, length], or [1, length] without padding."""
    if real is None:
        return torch.arange(like.shape[1], device=like.device)[None]
    return (real.cumsum(-1) - 1).clamp(min=0)


def first_position(marked: Tensor, real: Tensor | None) -> Tensor:
    """How many real tokens stand before each row's first marked one."""
    before = marked.cumsum(-1) == 0
    return (before if real is None else before & real.bool()).sum(-1)


def previous_columns(like: Tensor, real: Tensor | None) -> Tensor:
    """The column of the real token before each token. The first has none, and gets its own."""
    columns = torch.arange(like.shape[1], device=like.device)[None]
    latest = columns if real is None else torch.where(real, columns, -1).cummax(-1).values
    previous = pad(latest[:, :-1], (1, 0), value=-1)
    return torch.where(previous < 0, columns, previous)


def block_numbers(positions: Tensor, prompt_length: Tensor, size: int, prompt_in_blocks: bool) -> Tensor:
    """Block 0 starts where the prompt ends, so the prompt's numbers are negative."""
    numbers = (positions - prompt_length[:, None]).div(size, rounding_mode="floor")
    return numbers if prompt_in_blocks else numbers.clamp(min=-1)


class TwoCopies(NamedTuple):
    """Each row as its clean tokens, then its noisy blocks, so that one pass trains every block.

    Attributes:
        sources: [batch, width], columns of the clean and the noisy batch side by side.
        positions: [batch, width]. Both copies of a token have the same.
        visible: [batch, width, width].
        places: [batch, length], where each token's noisy copy stands, or a prompt token's only one.
        predictors: [batch, length], where the state that predicts each token stands.
    """

    sources: Tensor
    positions: Tensor
    visible: Tensor
    places: Tensor
    predictors: Tensor


def two_copies(config: SSMMDLMConfig, ids: Tensor, real: Tensor | None, prompt_length: Tensor) -> TwoCopies:
    """A noisy token sees its own noisy block and the clean ones before it; a clean one, clean blocks up to its own."""
    assert config.block_size is not None
    real, length = torch.ones_like(ids, dtype=torch.bool) if real is None else real, ids.shape[1]
    positions = token_positions(ids, real)
    blocks = block_numbers(positions, prompt_length, config.block_size, config.prompt_in_blocks)
    # The prompt has no noisy copy, and nothing reads a clean copy of the last block.
    kept = torch.cat([real & (blocks < blocks[:, -1:].clamp(min=0)), real & (blocks >= 0)], 1)
    sources = (~kept).argsort(dim=-1, stable=True)[:, : int(kept.sum(-1).max())]
    is_real, is_noisy, numbers = kept.gather(1, sources), sources >= length, blocks.gather(1, sources % length)

    own, other = numbers[:, :, None], numbers[:, None]
    visible = torch.where(
        is_noisy[:, None], is_noisy[:, :, None] & (other == own), other <= own - is_noisy[:, :, None].long()
    )
    itself = torch.eye(sources.shape[1], dtype=torch.bool, device=ids.device)
    clean_places, noisy_places = (kept.cumsum(-1) - 1).clamp(min=0).chunk(2, 1)
    places = predictors = torch.where(blocks >= 0, noisy_places, clean_places)
    if config.right_shift_logits:
        previous = previous_columns(ids, real)
        in_same_block = blocks.gather(1, previous) == blocks
        predictors = torch.where(in_same_block, places.gather(1, previous), clean_places.gather(1, previous))
    visible = visible & is_real[:, None] | itself
    return TwoCopies(sources, positions.gather(1, sources % length), visible, places, predictors)
