"""Logging and resuming, the same for every trainer."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, sort_checkpoints

from ..hub.training import SharingTrainer

REFUSED_KEYWORDS = {
    "compute_loss_func": "Override `compute_loss` in a subclass.",
    "model_init": "Make a new trainer for each model.",
}


def last_finished_checkpoint(output_dir: str | Path) -> str | None:
    """The newest checkpoint that was written to its end. The trainer's state is the last file written."""
    for folder in reversed(sort_checkpoints(str(output_dir))):
        try:
            TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME)))
        except (OSError, ValueError):
            continue
        return str(folder)
    return None


class StageTrainer(SharingTrainer):
    """A `Trainer` whose `compute_loss` returns a mean over its batch and may `record` further figures."""

    loss_is_scaled_for_ga = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name, remedy in REFUSED_KEYWORDS.items():
            if kwargs.get(name) is not None:
                raise ValueError(f"{type(self).__name__} would not use `{name}`. {remedy}")
        self._recorded: dict[bool, dict[str, list[torch.Tensor]]] = defaultdict(lambda: defaultdict(list))
        # A scalar that is recorded in evaluation counts once for each of its batch's rows.
        self.rows_in_batch = 1
        super().__init__(*args, **kwargs)

    def record(self, **figures: torch.Tensor) -> None:
        """Keep values whose means go into the next log line, without waiting for the device. NaN is left out."""
        for name, figure in figures.items():
            values = figure.expand(self.rows_in_batch) if figure.ndim == 0 and not self.model.training else figure
            self._recorded[self.model.training][name].append(values.detach().float().flatten())

    def _recorded_means(self, training: bool) -> dict[str, float]:
        means = {}
        for name, figures in self._recorded.pop(training, {}).items():
            values = torch.cat(figures).to(self.args.device)
            total, count = self.accelerator.reduce(torch.stack([values.nansum(), (~values.isnan()).sum()]), "sum")
            means[name] = float(total / count)
        return means

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs or "train_runtime" in logs:
            logs |= self._recorded_means(training=True)
        super().log(logs, start_time)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        self._recorded.pop(False, None)
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        for name, mean in self._recorded_means(training=False).items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", mean)
        return output

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_finished_checkpoint(self.args.output_dir)
            if resume_from_checkpoint is None:
                raise ValueError(f"{self.args.output_dir} holds no finished checkpoint. Train without resuming.")
        return super().train(resume_from_checkpoint, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed at its last step, the stock loop would take one more before it noticed.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._save_checkpoint(*args, **kwargs)
        except (OSError, RuntimeError, SafetensorError) as error:
            # Each writer has its own error for a full disk, and torch's does not say so.
            raise OSError(
                f"Could not write a checkpoint in {self.args.output_dir} ({error}). Free some space if the disk is "
                "full, then resume: earlier checkpoints are intact."
            ) from error

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        # The stock estimate is wrong for these models, and counts every parameter at every step.
        return 0
