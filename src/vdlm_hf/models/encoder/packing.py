"""Copies of linear layers' weights in the layout and precision that the device multiplies fastest.

On an x86 CPU that is oneDNN's blocked layout. `F.linear` rearranges the weight in every call instead, and on AMD
processors also picks a slower kernel.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional as F

# Below this many weights, calling oneDNN costs more than it saves.
MIN_PACKED_WEIGHTS = 1 << 16
MAX_ROW_STEP = 128
CPU_CAN_PACK = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class PackedProduct:
    """Several layers that read the same input, as one product with no gradient."""

    def __init__(self, layers: Sequence[nn.Linear], dtype: torch.dtype) -> None:
        self.stamp, self.dtype = _stamp(layers, dtype), dtype
        weight = torch.cat([layer.weight.detach() for layer in layers]).to(dtype)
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


# Kept beside the modules and not in them, so that saving or copying a model never meets a packed tensor.
_PRODUCTS: WeakKeyDictionary[nn.Module, PackedProduct] = WeakKeyDictionary()


def _stamp(layers: Sequence[nn.Linear], dtype: torch.dtype) -> list[Any]:
    """Changes when the weights do. Writes through `.data`, as in a LoRA merge, show in the values alone."""
    weights = [layer.weight for layer in layers]
    return [dtype, *((w.data_ptr(), w.is_inference() or w._version, w[0, :8].tolist()) for w in weights)]


def gains_from_packing(layers: Sequence[Any], dtype: torch.dtype) -> bool:
    # A layer with an adapter computes something other than a product with its `weight`.
    if any(type(layer) not in (nn.Linear, FrozenLinear) for layer in layers):
        return False
    weight = layers[0].weight
    if weight.numel() < MIN_PACKED_WEIGHTS or torch.is_autocast_enabled(weight.device.type):
        return False
    return CPU_CAN_PACK if weight.is_cpu else weight.dtype != dtype


def packed_product(layers: Sequence[nn.Linear], dtype: torch.dtype) -> PackedProduct:
    """The layers' product, packed again only if their weights have changed."""
    product = _PRODUCTS.get(layers[0])
    if product is None or product.stamp != _stamp(layers, dtype):
        product = _PRODUCTS[layers[0]] = PackedProduct(layers, dtype)
    return product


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
