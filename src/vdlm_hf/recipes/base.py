"""What every recipe shares: from rows to a scored model in its folder, with a card and a report."""

import os
from abc import ABC, abstractmethod
from dataclasses import asdict
from functools import reduce
from operator import or_
from pathlib import Path
from statistics import mean
from typing import Any, Generic, TypeVar

from datasets import Dataset
from transformers import PreTrainedModel, ProgressCallback, Trainer

from ..claiming import digest
from ..data.examples import as_dataset
from ..data.notices import notify
from ..evaluation.overlap import TrainingRecord, prompt_and_text
from ..hub.cards import write_card
from ..hub.files import holds_whole_model
from ..hub.scores import weights_digest
from ..options import given
from ..report import write_training_report
from ..trainers.base import last_finished_checkpoint
from ..trainers.progress import StageProgress
from .options import RecipeOptions
from .run_folder import REPORT, RunFolder
from .splits import split_rows

# Where things are kept and shown has no bearing on which run this is. The data counts by its content.
INCIDENTAL_OPTIONS = {"output_dir", "cache_dir", "dataset_name", "eval_dataset_name", "save_steps", "disable_tqdm"}
SOURCE_SUFFIXES = ("encoder", "backbone", "name_or_path", "tokenizer_name")
CARD_SETTINGS = ("learning_rate", "per_device_train_batch_size", "use_muon", "bf16", "seed")

OptionsT = TypeVar("OptionsT", bound=RecipeOptions)
# Rows with `prompt`, `reference` and `text`.
Predictions = list[dict[str, str]]


class Recipe(ABC, Generic[OptionsT]):
    """`run` calls `prepare`, `train` and `evaluate` in turn, and keeps the folder.

    Attributes:
        rows: The training, development and evaluation rows.
        facts: What is not a score but belongs in `metrics.json` and the card, such as a stage's outcome.
        answers_prompts: Whether a generated task's verifier can judge the predictions.
    """

    answers_prompts = True

    def __init__(self, options: OptionsT) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError("`vdlm train` runs as one process. For several, launch the scripts in examples/.")
        self.options = options
        self._histories: dict[str, list[dict[str, Any]]] = {}
        self._stage_settings: dict[str, dict[str, Any]] = {}
        train, evaluation = self.read_rows()
        for name, rows in {"training": train, "evaluation": evaluation}.items():
            try:
                if rows is not None:
                    self.check_rows(rows)
            except ValueError as error:
                raise ValueError(f"In the {name} data: {error}") from error
        starts = (value for name, value in asdict(options).items() if name.endswith("name_or_path"))
        earlier = reduce(or_, map(TrainingRecord.of_model, starts))
        self.rows = split_rows(train, evaluation, earlier)
        self.folder = RunFolder(options.output_dir, self._identity())
        self._trained_on = earlier | TrainingRecord.of_rows(self.rows.train)
        self.facts: dict[str, Any] = {"train_rows": len(self.rows.train)}

    def read_rows(self) -> tuple[Dataset, Dataset | None]:
        """The training data, and the evaluation data if there is any apart from it."""
        train, evaluation = self.options.load()
        return as_dataset(train), evaluation

    @abstractmethod
    def check_rows(self, rows: Dataset) -> None:
        """Raise `ValueError` for a bad row. The rows are a whole file's, so their numbers are the user's."""

    @abstractmethod
    def prepare(self) -> None:
        """Build the model and the trainers, so that bad input costs no training time and leaves no files."""

    @abstractmethod
    def train(self) -> PreTrainedModel:
        """Pass each trainer to `run_trainer`, and return the model to save."""

    @abstractmethod
    def evaluate(self, model: PreTrainedModel) -> tuple[dict[str, float], Predictions]:
        """Scores on the evaluation rows, the headline first, and the predictions behind them.

        The scores hold `eval_rows` if not every row was scored.
        """

    def stage_folder(self, name: str) -> str:
        """Where a stage keeps its checkpoints until the run has finished."""
        return str(self.folder.work / name)

    def run_trainer(self, name: str, trainer: Trainer) -> None:
        """Train with one progress bar, from the last checkpoint if there is one."""
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(StageProgress(f"Training the {name}"))
        if checkpoint := last_finished_checkpoint(trainer.args.output_dir):
            notify(f"Continuing the {name} from {Path(checkpoint).name}")
        trainer.train(resume_from_checkpoint=checkpoint)
        # Scores are those of the model as it will load: without the trainer's mixed precision.
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
        self._histories[name] = trainer.state.log_history
        settings = {key: value for key in CARD_SETTINGS if (value := getattr(trainer.args, key, None)) is not None}
        self._stage_settings[name] = {"steps": trainer.state.global_step} | settings

    def run(self) -> tuple[dict[str, Any], Predictions]:
        """The metrics, and a prediction for every evaluation row that has a score."""
        if results := self.folder.results():
            notify(f"{self.folder.path} already holds this run, finished.")
            return results
        self.prepare()
        options, path = self.options, self.folder.path
        with self.folder.running():
            model = self.train()
            model.save_pretrained(path)
            self._trained_on.save(path)
            notify(f"Scoring {len(self.rows.evaluation)} evaluation rows")
            scores, predictions = self.evaluate(model)
            task = options.generated_task if self.answers_prompts and not options.eval_dataset_name else None
            if task and task.verify and predictions:
                scores = {"verified": mean(task.verify(row["prompt"], row["text"]) for row in predictions)} | scores
            scores["eval_rows"] = scores.pop("eval_rows", len(self.rows.evaluation))
            scores |= self._overlap()
            settings = self.facts | given(options, "model_name_or_path", "eval_dataset_name") | self._stage_settings
            write_card(model, path, dataset_name=options.dataset_name, metrics=scores, settings=settings)
            write_training_report(path / REPORT, histories=self._histories, metrics=scores, predictions=predictions)
            self.folder.finish(scores | self.facts, predictions)
        return scores | self.facts, predictions

    def _overlap(self) -> dict[str, Any]:
        # Development rows count too: they chose the settings.
        record = self._trained_on | TrainingRecord.of_rows(self.rows.development or ())
        overlap = record.overlap(map(prompt_and_text, self.rows.evaluation))
        if count := overlap["overlapping_prompts"]:
            notify(f"{count} of the evaluation prompts were trained on, which flatters the scores")
        return overlap

    def _identity(self) -> dict[str, Any]:
        identity = {k: v for k, v in asdict(self.options).items() if k not in INCIDENTAL_OPTIONS and v is not None}
        # This file travels with the model, so a local model stands in it as a hash: of its weights, or of its path.
        for name, value in identity.items():
            if name.endswith(SOURCE_SUFFIXES) and isinstance(value, str) and (path := Path(value)).exists():
                identity[name] = weights_digest(path) if holds_whole_model(path) else digest(str(path.resolve()))
        parts = (self.rows.train, self.rows.development, self.rows.evaluation)
        return identity | {"data": digest([[digest(batch) for batch in rows.iter(4096)] for rows in parts if rows])}
