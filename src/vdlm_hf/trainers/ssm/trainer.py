"""Trains `SSMMDLM`: masked diffusion, with a first pass that feeds the second."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput

from ...data.ordering import VisitSampler
from ...data.packing import collate_rows
from ...data.streaming import is_stream
from ...models.draws import RowDraws
from ...models.pretrained import read_tensors
from ...models.ssm_mdlm import SSMMDLM
from ...models.ssm_mdlm.network import SSMMDLMOutput
from ...models.ssm_mdlm.objective import add_noise, stratified_times, token_losses
from ...writing import match_config_mode
from ..adapters import with_adapter
from ..base import StageTrainer
from ..ema import WeightAverage
from ..muon import MuonWithAdamW, parameter_groups
from .arguments import SSMMDLMTrainingArguments
from .collation import TargetCollator
from .preparation import tokenized, training_rows
from .validation import row_sums, validation_metrics, with_fixed_noise

BASE_FOLDER = "base"
RAW_WEIGHTS_NAME = "raw_weights.safetensors"


class RowSampler(VisitSampler):
    def __iter__(self) -> Iterator[int]:
        return (visit % len(self.lengths) for visit in super().__iter__())


class SSMMDLMTrainer(StageTrainer):
    """Rows hold `text`, which is packed; `prompt` and `completion` or `messages`; or `input_ids`.

    Validation, every saved model and the model after `train` have the averaged weights. A checkpoint keeps the raw
    ones beside its optimiser, for resuming. `compute_metrics` and `predict` get the logits of the noised rows,
    and labels that are -100 wherever nothing was masked.
    """

    args: SSMMDLMTrainingArguments
    optimizer: Any
    data_collator: Any
    # Whether a model that was never saved is written to `BASE_FOLDER`, so that its adapter can be loaded.
    stores_base = True

    def __init__(
        self,
        model: Any,
        args: SSMMDLMTrainingArguments | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: Any = None,
        **kwargs: Any,
    ) -> None:
        self.args = args or SSMMDLMTrainingArguments()
        self.denoiser: SSMMDLM = SSMMDLM.from_pretrained(model) if isinstance(model, str | Path) else model
        if processing_class is not None:
            self.denoiser.use_tokenizer(processing_class)
        if self.args.lambda_follows_loss and self.denoiser.lambda_head is None:
            raise ValueError("lambda_follows_loss needs a learned λ, and this model has none. Leave it out.")
        self.average = WeightAverage(self.args.ema_decay)

        is_saved = bool(self.denoiser.name_or_path)
        with self.args.main_process_first():
            if train_dataset is not None:
                may_grow = peft_config is None or not is_saved or not self.stores_base
                train_dataset = training_rows(self.denoiser, train_dataset, self.args, may_grow)
            if isinstance(eval_dataset, dict):
                eval_dataset = {name: self.tokenized(rows) for name, rows in eval_dataset.items()}
            elif eval_dataset is not None:
                eval_dataset = self.tokenized(eval_dataset)
        if peft_config is not None and not is_saved and self.stores_base:
            self.denoiser.name_or_path = str(Path(self.args.output_dir, BASE_FOLDER).resolve())
            if self.args.should_save:
                self.denoiser.save_pretrained(self.denoiser.name_or_path)
        if self.args.disable_dropout:
            for module in self.denoiser.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.0
        collate = kwargs.pop("data_collator", None) or partial(collate_rows, padding_id=self.denoiser.padding_id)
        super().__init__(
            model=with_adapter(self.denoiser, self._with_targets_named(peft_config)),
            args=self.args,
            data_collator=collate,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=self.denoiser.tokenizer,
            **kwargs,
        )
        self.add_callback(self.average)

    def _with_targets_named(self, peft_config: Any) -> Any:
        if peft_config is None or peft_config.target_modules:
            return peft_config
        return replace(peft_config, target_modules=self.denoiser.backbone.adapter_targets())

    def tokenized(self, rows: Dataset) -> Dataset:
        return tokenized(self.denoiser, rows, self.args)

    @property
    def with_targets(self) -> TargetCollator:
        return TargetCollator(self.data_collator, self.denoiser.config.keeps_first_token)

    def _get_dataloader(self, dataset: Dataset, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        if not is_training:
            if is_stream(dataset):
                raise ValueError("Evaluation spreads its noise over all its rows, so pass a Dataset, not a stream.")
            dataset = with_fixed_noise(self.tokenized(dataset), self.args.eval_seed)
        collate, self.data_collator = self.data_collator, self.with_targets
        try:
            return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        finally:
            self.data_collator = collate

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        rows, args = self.train_dataset if train_dataset is None else train_dataset, self.args
        if args.train_sampling_strategy != "group_by_length" or is_stream(rows):
            return super()._get_train_sampler(train_dataset)
        # The stock sampler runs from long rows to short ones again and again, and the model drifts with them.
        lengths = [len(ids) for batch in rows.iter(1024) for ids in batch["input_ids"]]
        return RowSampler(lengths, args.global_batch_size, args.seed if args.data_seed is None else args.data_seed)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            # `Trainer.train` expects to find them here.
            setattr(self.denoiser.generation_config, name, getattr(self.denoiser.tokenizer, name, None))
        return super().train(*args, **kwargs)

    def gate_is_open(self, step: int) -> bool:
        """Whether an optimiser step has feedback. Every rank gets the same answer."""
        return random.Random(f"gate {self.args.seed} {step}").random() < self.args.feedback_probability

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[dict[str, Any]], None]:
        """One optimiser step's batches, with noise and weights that do not depend on how the step is split."""
        batches, _ = super().get_batch_samples(*args, **kwargs)
        if not batches:
            return batches, None
        options, step = self.args, self.state.global_step
        generator = torch.Generator().manual_seed(random.Random(f"time {options.seed} {step}").getrandbits(62))
        times = stratified_times(options.global_batch_size, generator)
        targets = torch.stack([batch["is_target"].sum() for batch in batches]).sum().to(options.device).float()
        mean_targets = self.accelerator.reduce(targets, "mean") / len(batches)
        for number, batch in enumerate(batches):
            is_target = batch["is_target"]
            first = (number * options.world_size + options.process_index) * options.per_device_train_batch_size
            places = torch.arange(first, first + len(is_target))
            uniform = RowDraws(options.seed, step * len(times) + places.numpy()).uniform(is_target.shape[1])
            batch.update(time=times[places], uniform=uniform, mean_targets=mean_targets)
        return batches, None

    def _denoise(
        self, model: nn.Module, batch: dict[str, Tensor], with_feedback: bool, return_logits: bool = False
    ) -> tuple[Tensor, SSMMDLMOutput, Tensor]:
        """Each token's term in the bound, the model's output and the labels."""
        config, real = self.denoiser.config, batch.get("attention_mask")
        noise = add_noise(config, batch["is_target"], real, batch["time"], batch["uniform"])
        inputs = noise.model_inputs(config, batch["input_ids"], with_feedback)
        types = batch.get("token_type_ids")
        output = model(**inputs, attention_mask=real, token_type_ids=types, return_logits=return_logits)
        return token_losses(output.token_nll, noise.time), output, inputs["labels"]

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, **kwargs: Any
    ) -> Any:
        losses, output, _ = self._denoise(model, inputs, self.gate_is_open(self.state.global_step))
        if self.args.lambda_follows_loss and self.denoiser.lambda_head is not None:
            self.denoiser.lambda_head.track(losses.sum() / inputs["is_target"].sum())
        loss = losses.sum() / inputs["mean_targets"]
        return (loss, output) if return_outputs else loss

    def validate_batch(
        self, model: nn.Module, batch: dict[str, Tensor], return_logits: bool = False
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The loss, `row_sums`, the logits and the labels."""
        losses, output, labels = self._denoise(model, batch, with_feedback=True, return_logits=return_logits)
        sums = row_sums(output, losses, batch["is_target"], batch["time"])
        return losses.sum() / batch["is_target"].sum(), sums, output.logits, labels

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        loss, sums, logits, labels = self.validate_batch(model, self._prepare_inputs(inputs), not prediction_loss_only)
        self._row_sums.append(self.accelerator.gather_for_metrics(sums).cpu())
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        self._row_sums: list[Tensor] = []
        with self.average.applied():
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        for name, figure in validation_metrics(torch.cat(self._row_sums)).items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", figure)
        return output

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        args, is_ours = self.args, self.optimizer is None
        if is_ours and args.use_muon:
            groups, betas = parameter_groups(self.denoiser, args.weight_decay), (args.adam_beta1, args.adam_beta2)
            self.optimizer = MuonWithAdamW(groups, args.learning_rate, betas, args.adam_epsilon)
        optimizer = super().create_optimizer(model)
        head = self._trained_parameters(of_head=True).values()
        if is_ours and head:
            for group in optimizer.param_groups:
                group["params"] = [parameter for parameter in group["params"] if parameter not in set(head)]
            optimizer.add_param_group({"params": list(head), "lr": args.lambda_learning_rate, "weight_decay": 0})
        return optimizer

    def _trained_parameters(self, of_head: bool) -> dict[str, nn.Parameter]:
        parameters = self.denoiser.named_parameters()
        return {
            name: value for name, value in parameters if value.requires_grad and ("lambda_head" in name) == of_head
        }

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        # A resumed model holds the average at this point.
        self.average.track(self._trained_parameters(of_head=False) if self.args.ema_decay else {})
        if resume_from_checkpoint and (raw := Path(resume_from_checkpoint, RAW_WEIGHTS_NAME)).exists():
            weights = read_tensors(raw)
            if weights.keys() != self._trained_parameters(of_head=False).keys():
                raise ValueError(f"{raw} holds other weights than this run trains. Resume with the same settings.")
            self.denoiser.load_state_dict(weights, strict=False)
        return prepared

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save and self.average.parameters:
            raw = {name: parameter.detach() for name, parameter in self.average.parameters.items()}
            save_file(raw, Path(output_dir, RAW_WEIGHTS_NAME))
            match_config_mode(output_dir)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.average.assign(self.average.averages)
        self.average.track({})
        return super()._finalize_training(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if self.model is not self.denoiser:
            # PEFT saves the adapter alone, and these settings were fitted to its rows.
            self.denoiser.generation_config.save_pretrained(output_dir or self.args.output_dir)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self.average.applied():
            super().save_model(*args, **kwargs)
