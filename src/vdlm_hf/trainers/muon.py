"""Muon for hidden matrices and AdamW for the rest, as one optimizer."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.adam import adam

from ..models.hardware import has_fast_bf16

# The quintic iteration of Jordan et al. (2024), "Muon: an optimizer for hidden layers in neural networks".
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2
MAX_STACKED_VALUES = 1 << 25


def orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Move the singular values of [count, rows, columns] matrices, no taller than wide, close to 1."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    if has_fast_bf16(x.device):
        x = x.bfloat16()
    elif x.shape[2] >= 2 * x.shape[1]:
        return _through_gram_matrices(x)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _through_gram_matrices(x: torch.Tensor) -> torch.Tensor:
    """The same iteration on small square matrices alone, which takes a third less work but needs fp32."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram, product = x @ x.mT, None
    for steps_left in reversed(range(NEWTON_SCHULZ_STEPS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        gram = factor @ gram @ factor if steps_left else gram
    return x if product is None else product @ x


class MuonWithAdamW(torch.optim.Optimizer):
    """Parameter groups with `muon=True` take orthogonalised steps of AdamW's size, so one rate serves both kinds.

    `torch.optim.Muon` accepts matrices alone and treats them one by one; a Trainer needs a single optimizer, and
    small models need equal shapes stacked.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float) -> None:
        defaults = {"weight_decay": 0.0, "muon": False, "rate_factor": 1.0}
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps} | defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                group = group | {"lr": group["lr"] * group["rate_factor"]}
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                (self._muon_step if group["muon"] else self._adam_step)(parameters, group)

    def _buffers(self, parameters: list[Any], name: str) -> list[torch.Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros(()) if name == "step" else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _adam_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        averages, squares, steps = (self._buffers(parameters, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        beta1, beta2 = group["betas"]
        adam(
            *(parameters, [parameter.grad for parameter in parameters], averages, squares, [], steps),
            **{"beta1": beta1, "beta2": beta2, "lr": group["lr"], "eps": group["eps"], "weight_decay": 0.0},
            amsgrad=False,
            maximize=False,
        )

    def _muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for parameter, momentum in zip(parameters, self._buffers(parameters, "momentum"), strict=True):
            update = parameter.grad.lerp(momentum.lerp_(parameter.grad, 1 - MOMENTUM), MOMENTUM)
            tall = parameter.shape[0] > parameter.shape[1]
            by_shape[tuple(sorted(parameter.shape))].append((parameter.T, update.T) if tall else (parameter, update))
        for (rows, columns), pairs in by_shape.items():
            count = max(1, MAX_STACKED_VALUES // (rows * columns))
            for start in range(0, len(pairs), count):
                targets, updates = zip(*pairs[start : start + count], strict=True)
                for target, update in zip(targets, orthogonalize(torch.stack(updates)), strict=True):
                    target.add_(update, alpha=-group["lr"] * ADAMW_UPDATE_RMS * columns**0.5)


def parameter_groups(
    model: nn.Module, weight_decay: float, rate_factors: dict[str, float] | None = None
) -> list[dict[str, Any]]:
    """Linear layers' weights for Muon, with decay. Embeddings, output heads, norms and biases for AdamW, without.

    `rate_factors` multiply the rate of parameters whose names hold a pattern.
    """
    hidden = {
        id(module.weight)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and "_head" not in name and "lora_" not in name
    }
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factors = (factor for pattern, factor in (rate_factors or {}).items() if re.search(pattern, name))
            groups[id(parameter) in hidden, next(factors, 1.0)].append(parameter)
    return [
        {"params": parameters, "muon": muon, "weight_decay": muon * weight_decay, "rate_factor": factor}
        for (muon, factor), parameters in groups.items()
    ]
