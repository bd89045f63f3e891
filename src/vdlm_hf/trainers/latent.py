"""What the trainers that work on an encoder's latents have in common."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import get_scheduler

from ..data.cache import Encoding, LiveEncoding
from ..data.ordering import Visits, VisitSampler, collate_visits
from ..data.streaming import StreamedVisits, is_stream
from ..models.generation import evaluation_mode
from ..models.loading import without_wrapper
from .adapters import merged_copy, with_adapter
from .base import StageTrainer
from .muon import MuonWithAdamW, parameter_groups
from .parts import only_trainable
from .starting import is_as_saved
from .stopping import Check, StopAtPlateau

# A stage is measured about this often, within these bounds on the steps between two measurements.
CHECKS_PER_RUN, LEAST_INTERVAL, MOST_INTERVAL = 40, 25, 500
# These keep measuring to under a tenth of the time.
MOST_HELD_OUT_EXAMPLES, STEPS_PER_HELD_OUT_BATCH = 320, 8
# Many tasks begin with a plateau, so none counts within this share of the most steps.
LEAST_STEP_SHARE = 0.15


class LatentTrainer(StageTrainer):
    """Trains one part of a model on rows that it encodes once."""

    args: Any
    held_out: Any = None
    plateau: StopAtPlateau | None = None
    # The held-out error from which lowering the rate does the rest, and the relative gain that is worth going on for.
    solved_error, least_gain = 0.02, 0.02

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
        if (tokenizer := kwargs.pop("processing_class", None)) is not None:
            own = [owner.tokenizer.get_vocab() for owner in model.tokenizer_owners().values() if owner.tokenizer]
            if tokenizer.get_vocab() not in own:
                raise ValueError("This model reads text with its own tokenizers. Leave `processing_class` out.")
        kwargs["data_collator"] = kwargs.get("data_collator") or collate_visits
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

    def predictions(self, model: nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """A batch's predictions and labels, for `compute_metrics` and `predict`."""
        raise NotImplementedError

    def development_figures(self, batch: dict[str, Any]) -> torch.Tensor:
        """A held-out batch's summed loss, summed error and number of spans."""
        raise NotImplementedError

    def learn_from_held_out(self, rows: Any) -> None:
        """Take rows that no stage trains on. A run of default length and schedule ends once they stop improving."""
        self.held_out = self.encode_splits(rows)
        args = self.args
        has_default_schedule = args.lr_scheduler_type == "warmup_stable_decay" and not args.lr_scheduler_kwargs
        if args.has_default_length and has_default_schedule and self.can_stop_early():
            self._stop_at_plateau(self.held_out)

    def batches_of(self, data: Visits, most: int) -> list[dict[str, Any]]:
        """Up to `most` evenly spaced examples, collated by length."""
        rows = sorted(range(0, len(data), -(-len(data) // most)), key=data.lengths.__getitem__)
        size = self.args.per_device_train_batch_size
        return [self.collate(data, rows[start : start + size]) for start in range(0, len(rows), size)]

    def collate(self, data: Visits, visits: list[int]) -> dict[str, Any]:
        return self.data_collator([data[visit] for visit in visits])

    def can_stop_early(self) -> bool:
        return True

    def _stop_at_plateau(self, data: Visits) -> None:
        args = self.args
        batches = self.batches_of(data, MOST_HELD_OUT_EXAMPLES)

        @torch.no_grad()
        def measure() -> Check:
            with evaluation_mode(self.model), self.accelerator.autocast():
                figures = [self.development_figures(self._prepare_input(batch)) for batch in batches]
            loss, error, spans = torch.stack(figures).sum(0).tolist()
            return Check(loss / spans, error / spans)

        steps = args.max_steps
        interval = min(
            max(steps // CHECKS_PER_RUN, LEAST_INTERVAL, STEPS_PER_HELD_OUT_BATCH * len(batches)), MOST_INTERVAL
        )
        # A share of the most steps would be too long for a run that ends early.
        warmup = min(args.get_warmup_steps(steps), interval if args.warmup_steps < 1 else steps // 2)
        self.plateau = StopAtPlateau(
            measure, interval, round(LEAST_STEP_SHARE * steps), steps, warmup, self.solved_error, self.least_gain
        )
        self.add_callback(self.plateau)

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
        return super().predict(self.encode_splits(test_dataset), *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        return super().get_eval_dataloader(self.encode_splits(eval_dataset))

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(inputs, Mapping) or "visits" not in inputs:
            raise ValueError(
                "`data_collator` must return a batch as `vdlm_hf.data.ordering.collate_visits` makes it. "
                "Call that function on the features, and change its result."
            )
        return super()._prepare_inputs(inputs)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        batch = self._prepare_inputs(inputs)
        self.rows_in_batch = len(batch["visits"])
        loss = self.compute_loss(model, batch).mean()
        return (loss, None, None) if prediction_loss_only else (loss, *self.predictions(model, batch))

    def _get_train_sampler(self, train_dataset: Any = None) -> VisitSampler:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return VisitSampler(self.train_dataset.lengths, self.args.global_batch_size, seed)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args = self.args
        if self.optimizer is None and args.use_muon and not self.optimizer_cls_and_kwargs:  # type: ignore[has-type]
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
            optimizer, plateau = optimizer or self.optimizer, self.plateau
            self.lr_scheduler = (
                LambdaLR(optimizer, plateau.rate) if plateau else self.schedule(optimizer, num_training_steps)
            )
            self._created_lr_scheduler = True
        return self.lr_scheduler

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with only_trainable(self.base_model, self.trained_parts()):
            output = super().train(*args, **kwargs)
        if not all(parameter.isfinite().all() for part in self.trained_parts() for parameter in part.parameters()):
            raise ValueError("Training diverged: some weights are NaN or infinite. Lower the learning rate.")
        return output
