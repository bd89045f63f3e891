"""The arguments of the trainers that work on an encoder's latents."""

import copy
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from ..data.cache import EncodingCache
from ..data.streaming import is_stream
from ..models.encoder import SpanEncoder
from ..models.hardware import available_device
from ..options import given, option, require_at_least
from .arguments import StageArguments
from .options import EncoderOptions
from .sizing import default_steps

ENCODER_DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass
class LatentArguments(EncoderOptions, StageArguments):
    """Defaults that suit small models trained from scratch."""

    use_muon: bool | None = option(
        None, "Muon for hidden matrices. Default: unless `optim` is set or weights are sharded."
    )
    learning_rate: float | None = option(None, "The peak rate. Default: from the model's size and origin.")
    num_train_epochs: float | None = option(None, "Default, unless `max_steps` is set: from the amount of data.")
    per_device_train_batch_size: int = option(64, "Examples in a training batch.")
    per_device_eval_batch_size: int = option(256, "Examples in an evaluation batch.")
    lr_scheduler_type: str = option("warmup_stable_decay", "By default: flat, then down to zero in the second half.")
    warmup_steps: float = option(0.03, "Steps of warm-up, or a share of all steps.")
    weight_decay: float = option(0.05, "Weight decay on hidden matrices.")
    adam_beta2: float = option(0.98, "AdamW's second-moment decay.")
    logging_steps: float = option(0.02, "Steps between log lines, or a share of all steps.")
    save_total_limit: int | None = field(default=2, metadata={"help": "Checkpoints kept."})

    has_default_length = False

    def __post_init__(self) -> None:
        # Batches are always of similar length, and an epoch's last one is filled up.
        self.refuse("train_sampling_strategy", "dataloader_drop_last", "remove_unused_columns")
        if "inputs" in self.include_for_metrics:
            raise ValueError("A batch has no single tensor of inputs. Take `inputs` out of `include_for_metrics`.")
        may_choose = self.optim == TrainingArguments.optim and not self.shards_weights
        self.has_default_optimizer = self.use_muon is None and may_choose
        if self.use_muon is None:
            self.use_muon = may_choose
        if self.encoder_dtype not in ENCODER_DTYPES:
            raise ValueError(
                f"`encoder_dtype` must be one of {', '.join(ENCODER_DTYPES)}, not {self.encoder_dtype!r}."
            )
        if self.encoder_device:
            available_device(self.encoder_device)
        self.require_at_least(0, "latent_size", "max_cache_gb", "learning_rate")
        self.require_at_least(1, "min_span_chars", "max_span_chars", "per_device_train_batch_size")
        super().__post_init__()

    def require_at_least(self, minimum: float, *names: str) -> None:
        require_at_least(self, **dict.fromkeys(names, minimum))

    def require_share(self, *names: str) -> None:
        for name, value in given(self, *names).items():
            if not 0 <= value <= 1:
                raise ValueError(f"`{name}` must be between 0 and 1, but is {value}.")

    def cache_for(self, encoder: SpanEncoder) -> EncodingCache:
        return EncodingCache(
            encoder, self.cache_dir, bool(self.bf16), self.max_cache_gb * 1e9, progress=not self.disable_tqdm
        )

    def completed(
        self, rows: Any, examples: int, learning_rate: float, step_share: float = 1.0, steps: int | None = None
    ) -> Any:
        """A copy in which the run's length and rate are set. `steps` replaces the usual default length."""
        if is_stream(rows) and (self.max_steps < 1 or self.dataloader_num_workers):
            raise ValueError("A stream needs `max_steps`, and is encoded by the trainer: use no dataloader workers.")
        args = copy.copy(self)
        args.learning_rate = learning_rate if self.learning_rate is None else self.learning_rate
        args.has_default_length = self.num_train_epochs is None and self.max_steps < 1
        if self.num_train_epochs is None:
            args.num_train_epochs = 1.0
            steps = steps or round(step_share * default_steps(examples, self.global_batch_size, self.device))
            args.max_steps = self.max_steps if self.max_steps > 0 else steps
        return args
