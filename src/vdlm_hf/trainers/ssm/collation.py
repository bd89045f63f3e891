"""From any collator's batch to one that says which tokens are scored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...data.packing import NOTHING_TO_SCORE
from ...models.batching import IGNORED
from ...models.ssm_mdlm.blocks import token_positions

# The columns of `with_fixed_noise`, which are none of a collator's business.
NOISE_COLUMNS = ("noise_time", "noise_seed")
READ_KEYS = {"input_ids", "attention_mask", "labels", "token_type_ids", "prompt_length", "special_tokens_mask"}


@dataclass
class TargetCollator:
    """Adds `is_target`, the tokens that may be masked and scored: neither prompt nor padding, nor labelled -100.

    Validation rows also get their `time`, and a `uniform` draw for each target.
    """

    collate: Callable[[list[dict[str, Any]]], Mapping[str, Any]]
    keeps_first_token: bool

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        given = self.collate([{name: cell for name, cell in row.items() if name not in NOISE_COLUMNS} for row in rows])
        if "input_ids" not in given or len(given["input_ids"]) != len(rows):
            raise ValueError("data_collator must return `input_ids`, with one row for each that it is given.")
        if unread := sorted(given.keys() - READ_KEYS - rows[0].keys()):
            raise ValueError(f"data_collator returns `{unread[0]}`, which this model does not read. Leave it out.")
        ids = given["input_ids"]
        real = given["attention_mask"].bool() if "attention_mask" in given else torch.ones_like(ids, dtype=torch.bool)
        prompt_length = torch.as_tensor(given.get("prompt_length", [row.get("prompt_length") or 0 for row in rows]))
        # A prompt's length counts the padding that came with its row, but none that a collator put before it.
        own_padding = torch.tensor([_padding_in_prompt(row) for row in rows])
        first = (prompt_length - own_padding).clamp(min=int(self.keeps_first_token))
        is_target = real & (token_positions(ids, real) >= first[:, None])
        if (labels := given.get("labels")) is not None:
            ids, is_target = torch.where(labels == IGNORED, ids, labels), is_target & (labels != IGNORED)
        if not is_target.any(-1).all():
            raise ValueError(f"A row {NOTHING_TO_SCORE}")

        batch = {"input_ids": ids, "is_target": is_target}
        # With no mask at all, attention takes its fastest kernel.
        batch |= {} if real.all() else {"attention_mask": real}
        batch |= {"token_type_ids": given["token_type_ids"]} if "token_type_ids" in given else {}
        if "noise_time" in rows[0]:
            batch |= {"time": torch.tensor([row["noise_time"] for row in rows]), "uniform": torch.zeros(ids.shape)}
            for row, uniform, targets in zip(rows, batch["uniform"], is_target, strict=True):
                generator = torch.Generator().manual_seed(row["noise_seed"])
                uniform[targets] = torch.rand(int(targets.sum()), generator=generator)
        return batch


def _padding_in_prompt(row: dict[str, Any]) -> int:
    return sum(not is_real for is_real in row.get("attention_mask", ())[: row.get("prompt_length") or 0])
