"""Time and peak memory of a call, and the time of its matrix products alone."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from statistics import mean
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCT = re.compile(r"(add|b|badd)?mm\b|_linear_pointwise|_scaled_dot_product|convolution")


def now() -> float:
    """The clock, once the device has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Seconds(float):
    """Returned by work that times its own steady state. It counts in place of the whole call's time."""


class Meter:
    """Collects seconds and peak MiB by name. The peak is the allocator's on CUDA, and Linux's resident size on CPU."""

    def __init__(self, device: torch.device) -> None:
        self.on_cuda = device.type == "cuda"
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.peak_mib: dict[str, float] = defaultdict(float)

    def measure(self, name: str, work: Callable[..., object], *args: object) -> None:
        if self.on_cuda:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        start = now()
        result = work(*args)
        self.seconds[name].append(result if isinstance(result, Seconds) else now() - start)
        self.peak_mib[name] = max(self.peak_mib[name], self._peak_mib())

    def _peak_mib(self) -> float:
        if self.on_cuda:
            return torch.cuda.max_memory_allocated() / 2**20
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10

    def compare(self, ours: str, baseline: str) -> dict[str, float]:
        seconds, baseline_seconds = mean(self.seconds[ours]), mean(self.seconds[baseline])
        return {
            "seconds": seconds,
            "baseline_seconds": baseline_seconds,
            "speed_up": baseline_seconds / seconds,
            "peak_mib": self.peak_mib[ours],
            "baseline_peak_mib": self.peak_mib[baseline],
            "memory_ratio": self.peak_mib[ours] / self.peak_mib[baseline],
        }


@contextmanager
def call_times(method: tuple[object, str] | None) -> Iterator[list[float]]:
    """Gathers the seconds of each call of an object's method."""
    times = []

    def timed(call, *args, **kwargs):
        start, result = now(), call(*args, **kwargs)
        times.append(now() - start)
        return result

    with mock.patch.object(*method, partial(timed, getattr(*method))) if method else nullcontext():
        yield times


@cache
def _is_product(operator: Callable[..., object]) -> bool:
    return bool(PRODUCT.match(operator.__name__))


class ProductClock(TorchDispatchMode):
    """While it is entered, `read` advances only in matrix products, attention and convolutions."""

    seconds = 0.0

    def read(self) -> float:
        return self.seconds

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        start = now() if _is_product(operator) else None
        result = operator(*args, **kwargs or {})
        if start is not None:
            self.seconds += now() - start
        return result
