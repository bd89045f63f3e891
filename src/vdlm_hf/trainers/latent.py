"""What the trainers that work on an encoder's latents have in common."""

from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from ..data.cache import Encoding, LiveEncoding
from ..data.ordering import Visits, VisitSampler
from ..data.streaming import StreamedVisits, is_stream
from ..models.loading import without_wrapper
from .adapters import merged_copy, with_adapter
from .base import StageTrainer
from .muon import MuonWithAdamW, parameter_groups
from .parts import only_trainable
from .starting import is_as_saved


class LatentTrainer(StageTrainer):
    """Trains one part of a model on rows that it encodes once."""

    args: Any

    def __init__(
        self, model: Any, args: Any, train_rows: Any, examples: Any, eval_rows: Any, peft_config: Any, **kwargs: Any
    ) -> None:
        """`examples` were read from `train_rows`, or from their head if they are a stream."""
        self.model, self.args = model, args
        # Evaluation rows come first: they are fewer, so a fault in them is found sooner.
        eval_dataset = self.encode_splits(eval_rows)
        self.sample = train_dataset = self.encode(examples, args.cache_for(model.encoder))
        if is_stream(train_rows):
            train_dataset = StreamedVisits(train_rows, self.read_streamed_rows, self.encode_streamed_batch)
        # An adapter is of use alone only on a base that is saved somewhere, and that the data did not change.
        self.saves_merged = peft_config is not None and not is_as_saved(model)
        # The model's tokenizers are its own to save.
        kwargs.pop("processing_class", None)
        model = with_adapter(model, peft_config)
        super().__init__(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, **kwargs)

    def read_rows(self, rows: Any) -> Any:
        raise NotImplementedError

    def read_streamed_rows(self, rows: Any) -> Any:
        return self.read_rows(rows)

    def encode(self, examples: Any, encoding: Encoding) -> Any:
        raise NotImplementedError

    def trained_parts(self) -> list[nn.Module]:
        raise NotImplementedError

    def rate_factors(self) -> dict[str, float]:
        """Multiples of the learning rate under Muon, by a pattern in a parameter's name."""
        return {}

    def encode_streamed_batch(self, examples: list[Any]) -> dict[str, Any]:
        return self.encode(examples, LiveEncoding(self.base_model.encoder)).collate(list(range(len(examples))))

    def whole_model(self) -> Any:
        """What to save in place of `self.model` at the end, if that would not be of use alone."""
        return merged_copy(self.model) if self.saves_merged else None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        is_checkpoint = _internal_call and output_dir is not None
        self._saving_whole = not is_checkpoint
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._saving_whole and (whole := self.whole_model()) is not None:
            if state_dict is not None:
                raise ValueError(
                    "Sharded weights cannot be merged or attached here. Load the last checkpoint to do so."
                )
            whole.save_pretrained(output_dir or self.args.output_dir)
        else:
            super()._save(output_dir, state_dict)

    @property
    def base_model(self) -> Any:
        return without_wrapper(self.model)

    def encode_splits(self, rows: Any) -> Any:
        if isinstance(rows, dict):
            return {name: self.encode_splits(split) for name, split in rows.items()}
        if rows is None or isinstance(rows, str | Visits):
            return rows
        return self.encode(self.read_rows(rows), self.args.cache_for(self.base_model.encoder))

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().evaluate(self.encode_splits(eval_dataset), *args, **kwargs)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The metrics alone. For texts, call the model's `generate`."""
        return super().predict(self.encode_splits(test_dataset), *args, **kwargs)

    def _get_dataloader(self, dataset: Visits, *args: Any, **kwargs: Any) -> Any:
        self.data_collator = dataset.collate
        return super()._get_dataloader(dataset, *args, **kwargs)

    def _get_train_sampler(self, train_dataset: Any = None) -> VisitSampler:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return VisitSampler(self.train_dataset.lengths, self.args.global_batch_size, seed)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args = self.args
        if self.optimizer is None and args.use_muon:  # type: ignore[has-type]
            groups = parameter_groups(model or self.model, args.weight_decay, self.rate_factors())
            self.optimizer = MuonWithAdamW(
                groups, args.learning_rate, (args.adam_beta1, args.adam_beta2), args.adam_epsilon
            )
        return super().create_optimizer(model)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self.args.shards_weights:
            return super()._clip_grad_norm(model)
        # The stock method walks every frozen module twice, which takes a tenth of a small model's step.
        return self.accelerator.clip_grad_norm_(self.optimized_parameters(), self.args.max_grad_norm)

    def optimized_parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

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
        with only_trainable(self.base_model, self.trained_parts()):
            output = super().train(*args, **kwargs)
        if not all(parameter.isfinite().all() for part in self.trained_parts() for parameter in part.parameters()):
            raise ValueError("Training diverged: some weights are NaN or infinite. Lower the learning rate.")
        return output
