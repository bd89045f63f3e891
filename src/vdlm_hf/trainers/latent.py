"""What the trainers that work on an encoder's latents have in common."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments, get_scheduler

from ..data.cache import EncodingCache
from ..data.ordering import Visits, VisitSampler
from ..models.encoder import SpanEncoder
from .arguments import StageArguments
from .base import StageTrainer
from .muon import MuonWithAdamW, parameter_groups
from .options import EncoderOptions, option
from .sizing import default_steps, given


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
    logging_steps: float = option(100, "Steps between log lines.")
    save_total_limit: int | None = field(default=2, metadata={"help": "Checkpoints kept."})

    def __post_init__(self) -> None:
        if self.use_muon is None:
            self.use_muon = self.optim == TrainingArguments.optim and not (self.fsdp or self.deepspeed)
        self.require_at_least(0, "latent_size", "max_cache_gb", "learning_rate")
        self.require_at_least(1, "min_span_chars", "max_span_chars", "per_device_train_batch_size")
        super().__post_init__()

    def require_at_least(self, minimum: float, *names: str) -> None:
        for name, value in given(self, *names).items():
            if not value >= minimum:
                raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")

    def require_share(self, *names: str) -> None:
        for name, value in given(self, *names).items():
            if not 0 <= value <= 1:
                raise ValueError(f"`{name}` must be between 0 and 1, but is {value}.")

    @property
    def global_batch_size(self) -> int:
        return int(self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size)

    def cache_for(self, encoder: SpanEncoder) -> EncodingCache:
        return EncodingCache(encoder, self.cache_dir, bool(self.bf16), progress=not self.disable_tqdm)

    def completed(self, examples: int, learning_rate: float) -> Any:
        """A copy in which the run's length and rate are set."""
        args = copy.copy(self)
        args.learning_rate = learning_rate if self.learning_rate is None else self.learning_rate
        if self.num_train_epochs is None:
            args.num_train_epochs = 1.0
            args.max_steps = self.max_steps if self.max_steps > 0 else default_steps(examples, self.global_batch_size)
        return args


class LatentTrainer(StageTrainer):
    """Trains one part of a model on rows that it encodes once."""

    args: Any

    def __init__(self, model: nn.Module, args: Any, eval_rows: Any, examples: Any, **kwargs: Any) -> None:
        self.model, self.args = model, args
        # Evaluation rows come first: they are fewer, so a fault in them is found sooner.
        eval_dataset = self.encode_splits(eval_rows)
        super().__init__(model, args, train_dataset=self.encode(examples), eval_dataset=eval_dataset, **kwargs)

    def read_rows(self, rows: Any) -> Any:
        raise NotImplementedError

    def encode(self, examples: Any) -> Visits:
        raise NotImplementedError

    def trained_parts(self) -> list[nn.Module]:
        raise NotImplementedError

    @property
    def base_model(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def encode_splits(self, rows: Any) -> Any:
        if isinstance(rows, dict):
            return {name: self.encode_splits(split) for name, split in rows.items()}
        return rows if rows is None or isinstance(rows, str | Visits) else self.encode(self.read_rows(rows))

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().evaluate(self.encode_splits(eval_dataset), *args, **kwargs)

    def _get_dataloader(self, dataset: Visits, *args: Any, **kwargs: Any) -> Any:
        self.data_collator = dataset.collate
        return super()._get_dataloader(dataset, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> VisitSampler:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return VisitSampler(self.train_dataset.lengths, self.args.global_batch_size, seed)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args = self.args
        if self.optimizer is None and args.use_muon:  # type: ignore[has-type]
            groups = parameter_groups(model or self.model, args.weight_decay)
            self.optimizer = MuonWithAdamW(
                groups, args.learning_rate, (args.adam_beta1, args.adam_beta2), args.adam_epsilon
            )
        return super().create_optimizer(model)

    def schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        args, options = self.args, self.args.lr_scheduler_kwargs or {}
        warmup = min(args.get_warmup_steps(steps), steps // 2)
        if args.lr_scheduler_type == "warmup_stable_decay":
            options = {"num_decay_steps": steps // 2, "decay_type": "linear"} | options
        return get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, options)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None:  # type: ignore[has-type]
            self.lr_scheduler = self.schedule(optimizer or self.optimizer, num_training_steps)
            self._created_lr_scheduler = True
        return self.lr_scheduler

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with only_trainable(self.model, self.trained_parts()):
            return super().train(*args, **kwargs)


@contextmanager
def only_trainable(model: nn.Module, parts: list[nn.Module]) -> Iterator[None]:
    """Freeze everything outside `parts` for a while. What the user froze stays frozen."""
    inside = {parameter for part in parts for parameter in part.parameters()}
    outside = [parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in inside]
    for parameter in outside:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in outside:
            parameter.requires_grad_(True)
