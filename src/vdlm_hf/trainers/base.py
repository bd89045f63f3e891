"""Logging and resuming, the same for every trainer."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from ..hub.training import SharingTrainer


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
        self._recorded: dict[bool, dict[str, list[torch.Tensor]]] = defaultdict(lambda: defaultdict(list))
        super().__init__(*args, **kwargs)

    def record(self, **figures: torch.Tensor) -> None:
        """Keep scalars whose means go into the next log line, without waiting for the device."""
        for name, figure in figures.items():
            self._recorded[self.model.training][name].append(figure.detach().float())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # `evaluate` returns this same dict, so it reports the recorded figures too.
        prefix = next((key.removesuffix("runtime") for key in logs if key.endswith("_runtime")), "train_")
        training = prefix == "train_"
        for name, figures in self._recorded.pop(training, {}).items():
            mean = self.accelerator.reduce(torch.stack(figures).mean().to(self.args.device), "mean").item()
            logs[name if training else prefix + name] = mean
        super().log(logs, start_time)

    def prediction_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, None, None]:
        with torch.no_grad():
            return self.compute_loss(model, self._prepare_inputs(inputs)).mean(), None, None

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
