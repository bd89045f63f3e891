"""One attention function for every backbone. It gives a key-value cache to models that have none, such as BERT."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.bert.modeling_bert import eager_attention_forward

IMPLEMENTATION = "ssm_mdlm"
MAX_UNFUSED_LENGTH = 256


class BlockCache:
    """Every layer's keys and values, by row and position. A pass overwrites the positions that it runs."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.layers: dict[nn.Module, Tensor] = {}

    def select(self, rows: Tensor, columns: Tensor, width: int) -> None:
        """The next pass runs `columns` [rows, queries] of `rows`, and attends to their first `width` positions."""
        self.rows, self.columns, self.width = rows, columns, width

    def update(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store [rows, heads, queries, head size] tensors, and return those of all the positions."""
        new = torch.stack([key.to(value.dtype), value]).permute(1, 3, 0, 2, 4)
        store = self.layers.get(layer, new.new_zeros(self.batch_size, 0, *new.shape[2:]))
        # Padding runs on past its row's end, by less than the number of queries.
        if (needed := self.width + new.shape[1]) > store.shape[1]:
            store = self.layers[layer] = pad(store, (0, 0, 0, 0, 0, 0, 0, 2 * needed - store.shape[1]))
        store[self.rows[:, None], self.columns] = new
        held = store[:, : self.width] if len(self.rows) == self.batch_size else store[self.rows, : self.width]
        keys, values = held.permute(2, 0, 3, 1, 4)
        return keys, values


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    block_cache: BlockCache | None = None,
    eager: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attention that only its mask restricts, with the signature of transformers' attention functions."""
    if block_cache is not None:
        key, value = block_cache.update(module, key, value)
    # There the fused backward pass is several times slower, and short rows' scores take little memory.
    trains_in_cpu_bf16 = query.requires_grad and query.is_cpu and value.dtype == torch.bfloat16
    if not eager and not (trains_in_cpu_bf16 and key.shape[2] <= MAX_UNFUSED_LENGTH):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs | {"is_causal": False})
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = additive(attention_mask, query.dtype)
    key, value = (repeat_kv(part, query.shape[1] // part.shape[1]) for part in (key, value))
    return eager_attention_forward(module, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
