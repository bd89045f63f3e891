"""What the per-stage scripts in `examples/` share."""

import sys
import traceback
from collections.abc import Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from datasets import Dataset

from vdlm_command import TRACEBACK_FLAG

from ..data.sources import DataOptions
from ..data.streaming import is_stream
from ..evaluation.overlap import TrainingRecord, prompt_and_text
from ..hub import require_private
from ..options import option, refuse_unused
from ..trainers.adapters import AdapterOptions
from ..trainers.base import last_finished_checkpoint
from .parsing import parse_options

# Every process would read a larger corpus from end to end before it could start.
MOST_RECORDED_ROWS = 1_000_000


@dataclass
class ScriptOptions(AdapterOptions, DataOptions):
    model_name_or_path: str | None = option(None, "A model to continue from, or a pretrained part to start from.")
    dataset_streaming: bool = option(False, "Read the training rows as they are needed. Needs --max_steps.")

    def __post_init__(self) -> None:
        if not self.use_peft:
            refuse_unused(self, (own.name for own in fields(AdapterOptions)), "--use_peft is not given")
        self.trained_on = TrainingRecord.of_model(self.model_name_or_path)
        self.eval_rows: Dataset | None = None

    def datasets(self, optional: Collection[str] = ()) -> tuple[Any, Dataset | None]:
        train_rows, self.eval_rows = self.load(self.dataset_streaming, optional)
        self.note_training_on(train_rows)
        return train_rows, self.eval_rows

    def note_training_on(self, rows: Any) -> None:
        is_unknown = is_stream(rows) or len(rows) > MOST_RECORDED_ROWS
        self.trained_on |= TrainingRecord(is_complete=False) if is_unknown else TrainingRecord.of_rows(rows)


def parse_script_options(*classes: type) -> tuple[Any, ...]:
    """The last class is the training arguments. Its output folder and repository are checked before any work."""
    if TRACEBACK_FLAG not in sys.argv:
        sys.excepthook = _report_briefly
    options = parse_options(list(classes), [word for word in sys.argv[1:] if word != TRACEBACK_FLAG])
    args = options[-1]
    folder = Path(args.output_dir)
    refuse_unused(args, ["do_predict"], "the scripts only train and evaluate")
    if not args.push_to_hub:
        refuse_unused(args, ["hub_model_id", "hub_private_repo", "hub_revision"], "--push_to_hub is not given")
    elif args.hub_private_repo:
        require_private(args.hub_model_id or folder.absolute().name, args.hub_token)
    checkpoint = last_finished_checkpoint(folder)
    if str(args.resume_from_checkpoint).lower() in ("true", "last"):
        # With no checkpoint yet, the run starts over. So one command serves a job that may be pre-empted.
        args.resume_from_checkpoint = checkpoint
    if (checkpoint or any(folder.glob("*config.json"))) and not args.resume_from_checkpoint:
        raise ValueError(f"{folder} already holds a run. Pass --resume_from_checkpoint last, or another --output_dir.")
    return options


def _report_briefly(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """This package's own errors, and the system's, name their cause. Any other keeps its traceback."""
    if isinstance(error, BrokenPipeError):
        return
    is_ours = "vdlm_hf" in Path(traceback.extract_tb(trace)[-1].filename).parts
    if isinstance(error, OSError) or (isinstance(error, ValueError) and is_ours):
        print(f"{Path(sys.argv[0]).name}: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)


def train_and_save(trainer: Any, script: ScriptOptions) -> None:
    """The model is saved before it is evaluated, so that a failed evaluation loses nothing."""
    args = trainer.args
    if args.do_eval and script.eval_rows is None:
        raise ValueError("There are no rows to evaluate on. Name them with --eval_dataset_name.")
    trainer.dataset_name, trainer.eval_dataset_name = script.dataset_name, script.eval_dataset_name
    overlap = script.trained_on.overlap(map(prompt_and_text, script.eval_rows or ()))
    trainer.overlapping_prompts = overlap["overlapping_prompts"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    if args.should_save:
        script.trained_on.save(args.output_dir)
    if script.eval_rows is not None:
        metrics = trainer.evaluate() | {name: value for name, value in overlap.items() if value is not None}
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
        if args.push_to_hub:
            trainer.push_to_hub("Add the scores")
        else:
            trainer.create_model_card()
    # A rank that exits with its group's threads still running can abort, and the launcher then kills the one saving.
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.end_training()
