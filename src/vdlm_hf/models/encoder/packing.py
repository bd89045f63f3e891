"""Copies of linear layers' weights in the layout and precision that the device multiplies fastest.

On an x86 CPU that is oneDNN's blocked layout. `F.linear` rearranges the weight in every call instead, and on AMD
processors also picks a slower kernel. torch has no public call for that layout, so the operators behind its compiler
are used if they prove to work, and `F.linear` otherwise.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional as F

# Below this many weights, calling oneDNN costs more than it saves.
MIN_PACKED_WEIGHTS = 1 << 16
# Without AVX-512 its kernels are no faster, and only much larger weights gain from not being rearranged.
CPU_SIZE_FACTOR = 1 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16
MAX_ROW_STEP = 128


class PackedProduct:
    """The weights of layers that read the same input, as one product with no gradient."""

    def __init__(self, weights: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        weight = torch.cat([weight.detach() for weight in weights]).to(dtype)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight) if weight.is_cpu else weight

    def __call__(self, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        inputs = inputs.to(self.dtype)
        if not inputs.is_cpu:
            return F.linear(inputs, self.weight, bias)
        count = inputs.numel() // inputs.shape[-1]
        if not (missing := -count % _row_step(count)):
            return self._multiply(inputs, bias)
        padded = torch.cat([inputs.reshape(count, -1), inputs.new_zeros(missing, inputs.shape[-1])])
        return self._multiply(padded, bias)[:count].view(*inputs.shape[:-1], -1)

    def _multiply(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.weight, bias, "none", [], "")


def _row_step(count: int) -> int:
    """oneDNN compiles and keeps about half a MiB of kernels for each number of rows, so few numbers are used."""
    return min(MAX_ROW_STEP, 1 << max(0, count.bit_length() - 3))


@cache
def cpu_can_pack(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    # Small whole numbers, whose products are exact in every dtype.
    weight, inputs = ((torch.arange(rows * 8, device="cpu").view(rows, 8) % 5).to(dtype) for rows in (6, 3))
    try:
        return torch.equal(
            PackedProduct([weight], dtype)(inputs, weight[:, 0].clone()), inputs @ weight.T + weight[:, 0]
        )
    except (AttributeError, RuntimeError, TypeError):
        return False


# Kept beside the modules and not in them, so that saving or copying a model never meets a packed tensor.
_PRODUCTS: WeakKeyDictionary[nn.Module, tuple[torch.Tensor, PackedProduct]] = WeakKeyDictionary()


@cache
def _random_direction(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu").uniform_(
        1, 2, generator=torch.Generator().manual_seed(0)
    )


def _checksums(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """One number for each row, which every value in the row moves (Freivalds' check).

    Writes through `.data` or NumPy, as in a LoRA merge, leave a tensor's version as it was.
    """
    return torch.cat([torch.mv(weight.detach().float(), _random_direction(weight.shape[1])) for weight in weights])


def gains_from_packing(layers: Sequence[Any], dtype: torch.dtype) -> bool:
    # A layer with an adapter computes something other than a product with its `weight`.
    if any(type(layer) not in (nn.Linear, FrozenLinear) for layer in layers):
        return False
    weight = layers[0].weight
    if weight.numel() < MIN_PACKED_WEIGHTS or torch.is_autocast_enabled(weight.device.type):
        return False
    if not weight.is_cpu:
        return weight.dtype != dtype
    return weight.numel() >= CPU_SIZE_FACTOR * MIN_PACKED_WEIGHTS and cpu_can_pack(dtype)


def packed_product(layers: Sequence[nn.Linear], dtype: torch.dtype) -> PackedProduct:
    """The layers' product, packed again only if their weights have changed."""
    weights = [layer.weight for layer in layers]
    if not weights[0].is_cpu:
        # There packing is a cast, which costs no more than a check and does not make the host wait.
        return PackedProduct(weights, dtype)
    checksums, known = _checksums(weights), _PRODUCTS.get(layers[0])
    if known is None or known[1].dtype != dtype or not torch.equal(known[0], checksums):
        known = _PRODUCTS[layers[0]] = checksums, PackedProduct(weights, dtype)
    return known[1]


class FrozenLinear(nn.Linear):
    """A linear layer that uses a packed weight whenever it runs in fp32 without gradients."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        plain_fp32 = inputs.dtype == self.weight.dtype == torch.float32 and not torch.is_grad_enabled()
        if plain_fp32 and gains_from_packing([self], torch.float32):
            return packed_product([self], torch.float32)(inputs, self.bias)
        return super().forward(inputs)


def use_frozen_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= MIN_PACKED_WEIGHTS:
            module.__class__ = FrozenLinear
