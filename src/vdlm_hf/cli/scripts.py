"""What the per-stage scripts in `examples/` share."""

import sys
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.sources import DataOptions
from ..options import option
from ..trainers.adapters import AdapterOptions
from ..trainers.base import last_finished_checkpoint
from .parsing import parse_options


@dataclass
class ScriptOptions(AdapterOptions, DataOptions):
    model_name_or_path: str | None = option(None, "A model to continue from, or a pretrained part to start from.")
    dataset_streaming: bool = option(False, "Read the training rows as they are needed. Needs --max_steps.")

    def datasets(self, optional: Collection[str] = ()) -> tuple[Any, Any]:
        return self.load(self.dataset_streaming, optional)


def parse_script_options(*classes: type) -> tuple[Any, ...]:
    """The last class is the training arguments. Its output folder is checked before any work is done."""
    sys.excepthook = _report_briefly
    options = parse_options(list(classes), sys.argv[1:])
    args = options[-1]
    folder = Path(args.output_dir)
    checkpoint = last_finished_checkpoint(folder)
    if str(args.resume_from_checkpoint).lower() in ("true", "last"):
        # With no checkpoint yet, the run starts over. So one command serves a job that may be pre-empted.
        args.resume_from_checkpoint = checkpoint
    if (checkpoint or any(folder.glob("*config.json"))) and not args.resume_from_checkpoint:
        raise ValueError(f"{folder} already holds a run. Pass --resume_from_checkpoint last, or another --output_dir.")
    return options


def _report_briefly(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """This package's own errors name their cause and remedy. Any other keeps its traceback."""
    if isinstance(error, ValueError) and "vdlm_hf" in Path(traceback.extract_tb(trace)[-1].filename).parts:
        print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


def train_and_save(trainer: Any, script: ScriptOptions) -> None:
    trainer.dataset_name, trainer.eval_dataset_name = script.dataset_name, script.eval_dataset_name
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    if trainer.eval_dataset is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    trainer.save_model()
    # A rank that exits with its group's threads still running can abort, and the launcher then kills the one saving.
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()
