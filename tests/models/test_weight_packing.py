import pytest
import torch
from torch.nn import functional as F

from vdlm_hf.models.encoder import packing

CHANGES = {
    "all rows but the first": lambda weight: weight.data[1:].zero_(),
    "one value": lambda weight: weight.data[200, 100].add_(0.01),
    "two rows swapped": lambda weight: weight.data[7:9].copy_(weight.data[7:9].flip(0)),
    "two columns swapped": lambda weight: weight.data[:, 20:22].copy_(weight.data[:, 20:22].flip(1)),
    "through NumPy": lambda weight: weight.detach().numpy()[-1].fill(1),
}


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(packing, "CPU_SIZE_FACTOR", 1)
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 300)
    packing.use_frozen_linears(layer)
    with torch.no_grad():
        yield layer


def assert_is_plain(layer):
    inputs = torch.randn(5, 256)
    torch.testing.assert_close(layer(inputs), F.linear(inputs, layer.weight, layer.bias))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_weights_shows_in_the_next_product(layer, change):
    assert_is_plain(layer)
    CHANGES[change](layer.weight)
    assert_is_plain(layer)


def test_unchanged_weights_are_packed_once(layer):
    if not packing.cpu_can_pack(torch.float32):
        pytest.skip("This CPU does not pack weights.")
    assert packing.packed_product([layer], torch.float32) is packing.packed_product([layer], torch.float32)


@pytest.mark.parametrize("operator", [None, lambda weight: (2 * weight).to_mkldnn()])
def test_a_torch_whose_operator_is_gone_or_changed_multiplies_plainly(layer, monkeypatch, operator):
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", operator, raising=False)
    monkeypatch.setattr(packing, "cpu_can_pack", packing.cpu_can_pack.__wrapped__)
    assert not packing.gains_from_packing([layer], torch.float32)
    assert_is_plain(layer)
