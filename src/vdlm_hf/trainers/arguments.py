"""Training arguments that every trainer shares."""

from dataclasses import dataclass, field

import torch
from transformers import TrainingArguments

from ..models.hardware import default_device, has_fast_bf16


@dataclass
class StageArguments(TrainingArguments):
    """`TrainingArguments` whose device and precision follow the hardware."""

    bf16: bool | None = field(default=None, metadata={"help": "Mixed precision. Default: on where it is fast."})
    remove_unused_columns: bool = field(default=False, metadata={"help": "The trainers read raw rows themselves."})

    def __post_init__(self) -> None:
        device = torch.device("cpu") if self.use_cpu else default_device()  # type: ignore[has-type]
        # Without use_cpu, processes launched on a CPU-only host each believe that they are alone.
        self.use_cpu = device.type == "cpu"
        if self.bf16 is None:
            self.bf16 = not self.fp16 and has_fast_bf16(device)
        super().__post_init__()

    @property
    def n_gpu(self) -> int:
        # One process drives one GPU. The stock fallback, DataParallel, cannot split these models' batches.
        return min(super().n_gpu, 1)
