"""The latent of each token on its own. A token's state in a long prompt says surprisingly little about which it is."""

from collections.abc import Callable, Sequence

import torch

from ..batching import pad_ids


class TokenLatents:
    """A table that is filled as tokens are met."""

    def __init__(self) -> None:
        self.places: dict[int, int] = {}
        self.table = torch.empty(0, device="cpu")

    def __call__(
        self, rows: Sequence[Sequence[int]], encode: Callable[[list[list[int]]], torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        """[rows, tokens, size], right-padded. `encode` gives the latents of rows of ids."""
        self.table = self.table.to(device)
        if new := sorted({token for row in rows for token in row} - self.places.keys()):
            # In full precision, so that a token's latent does not depend on who asked first.
            with torch.autocast(device.type, enabled=False):
                self.table = torch.cat([self.table, encode([[token] for token in new])])
            self.places |= {token: place for place, token in enumerate(new, len(self.places))}
        return self.table[pad_ids([[self.places[token] for token in row] for row in rows], 0, device)[0]]
