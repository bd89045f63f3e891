"""Training arguments that every trainer shares."""

import os
from dataclasses import dataclass, field

import torch
from transformers import TrainingArguments

from ..models.hardware import default_device, has_fast_bf16
from ..options import refuse_unused

# Arguments that only the stock loss or a stock language model gives an effect to.
WITHOUT_EFFECT = ("label_smoothing_factor", "neftune_noise_alpha", "use_liger_kernel", "label_names")


@dataclass
class StageArguments(TrainingArguments):
    """`TrainingArguments` whose device and precision follow the hardware."""

    bf16: bool | None = field(default=None, metadata={"help": "Mixed precision. Default: on where it is fast."})
    remove_unused_columns: bool = field(default=False, metadata={"help": "The trainers read raw rows themselves."})

    stream_sample_rows: int = field(
        default=20_000, metadata={"help": "The first rows of a stream, from which sizes and statistics are taken."}
    )

    def refuse(self, *names: str) -> None:
        refuse_unused(self, names, "this model's training does not use it")

    def __post_init__(self) -> None:
        self.refuse(*WITHOUT_EFFECT)
        device = torch.device("cpu") if self.use_cpu else default_device()  # type: ignore[has-type]
        # Without use_cpu, processes launched on a CPU-only host each believe that they are alone.
        self.use_cpu = device.type == "cpu"
        if self.bf16 is None:
            self.bf16 = not self.fp16 and has_fast_bf16(device)
        super().__post_init__()
        # Every process reads a stream itself. Dispatching from one cannot send lists, or batches of unequal width.
        self.accelerator_config.dispatch_batches = False

    @property
    def shards_weights(self) -> bool:
        launched = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
        return bool(self.fsdp or self.deepspeed or any(launched))

    @property
    def global_batch_size(self) -> int:
        return int(self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size)

    @property
    def n_gpu(self) -> int:
        # One process drives one GPU. The stock fallback, DataParallel, cannot split these models' batches.
        return min(super().n_gpu, 1)
