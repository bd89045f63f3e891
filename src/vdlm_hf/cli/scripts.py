"""What the per-stage scripts in `examples/` share."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.sources import DataOptions
from ..trainers.base import last_finished_checkpoint
from ..trainers.options import option
from .parsing import parse_options


@dataclass
class ScriptOptions(DataOptions):
    model_name_or_path: str | None = option(None, "A model to continue from, or a pretrained part to start from.")


def parse_script_options(*classes: type) -> tuple[Any, ...]:
    """The last class is the training arguments. Its output folder is checked before any work is done."""
    options = parse_options(list(classes), sys.argv[1:])
    args = options[-1]
    folder = Path(args.output_dir)
    if str(args.resume_from_checkpoint).lower() in ("true", "last"):
        args.resume_from_checkpoint = True
    holds_a_run = folder.is_dir() and ((folder / "config.json").exists() or last_finished_checkpoint(folder))
    if holds_a_run and not args.resume_from_checkpoint:
        raise ValueError(f"{folder} already holds a run. Pass --resume_from_checkpoint last, or another --output_dir.")
    return options


def train_and_save(trainer: Any) -> None:
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    if trainer.eval_dataset is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    trainer.save_model()
