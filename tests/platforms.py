"""The limits of platforms that the tests cannot run on."""

import inspect
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

MISSING_ON_APPLE = {"linalg_eigh", "linalg_eigvalsh", "linalg_svd", "linalg_qr"}


class AppleLimits(TorchFunctionMode):
    """Takes every tensor to be on the GPU, unless the code said that it is on the CPU or made it from such."""

    def __init__(self):
        super().__init__()
        self.on_host = WeakIdKeyDictionary()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        inputs = _tensors([*args, *kwargs.values()])
        if name == "cpu" or "cpu" in [value for value in (*args, *kwargs.values()) if isinstance(value, str)]:
            is_host = True
        elif any(isinstance(value, torch.device) for value in (*args, *kwargs.values())):
            is_host = False
        else:
            is_host = all(tensor in self.on_host for tensor in inputs)
        for tensor in _tensors([result]):
            if is_host:
                self.on_host[tensor] = True
            elif name in MISSING_ON_APPLE or (tensor.dtype == torch.float64 and name != "__get__"):
                caller = inspect.currentframe().f_back.f_code.co_filename
                assert "vdlm_hf" not in caller, f"{name} gives {tensor.dtype} on the device, in {caller}"
        return result


def _tensors(values):
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [value for group in nested for value in group if isinstance(value, torch.Tensor)]


@contextmanager
def apple_limits():
    """Fails what Apple's GPUs lack, float64 and eigendecompositions, unless it is plainly done on the CPU."""
    with AppleLimits():
        yield
