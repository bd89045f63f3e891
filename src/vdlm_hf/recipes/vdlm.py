"""Every stage in turn, from rows to a scored model."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import mean
from typing import Any

from datasets import Dataset
from transformers import ProgressCallback

from ..claiming import digest
from ..data.examples import as_dataset, prompt_and_completion, read_examples
from ..data.sources import hold_out
from ..evaluation.scoring import best_sampler, scorable, score
from ..hub.cards import write_card
from ..models.loading import renderer_of
from ..models.vdlm import VDLMForLatentDiffusion
from ..options import given
from ..report import write_training_report
from ..trainers.base import last_finished_checkpoint
from ..trainers.latent import LatentTrainer
from ..trainers.planner import PlannerTrainer, PlannerTrainingArguments
from ..trainers.progress import StageProgress
from ..trainers.renderer import RendererTrainer
from ..trainers.renderer_arguments import RendererTrainingArguments
from ..trainers.starting import load_if_ours, span_bounds
from .options import RecipeOptions
from .rl_stage import RLStage
from .run_folder import REPORT, RunFolder

# Shares of the distinct prompts, and their caps. Development rows choose settings; evaluation rows never do.
EVALUATION_SHARE, MOST_EVALUATION_PROMPTS = 0.1, 1000
DEVELOPMENT_SHARE, MOST_DEVELOPMENT_PROMPTS = 0.04, 300
# Where things are kept and shown has no bearing on which run this is. The data counts by its content.
INCIDENTAL_OPTIONS = {"output_dir", "cache_dir", "dataset_name", "eval_dataset_name", "save_steps", "disable_tqdm"}
NEW_RENDERER_OPTIONS = (
    *("renderer_context", "renderer_backbone", "repeat_tokens"),
    *("renderer_hidden_size", "renderer_num_layers", "renderer_vocab_size"),
)
CARD_SETTINGS = ("learning_rate", "per_device_train_batch_size", "use_muon", "bf16", "seed")


class TrainingRecipe:
    def __init__(self, options: RecipeOptions) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError("`vdlm train` runs as one process. For several, launch the scripts in examples/.")
        self.options = options
        self.histories: dict[str, list[dict[str, Any]]] = {}
        self.settings: dict[str, dict[str, Any]] = {}
        train, evaluation = options.load()
        train = as_dataset(train)
        self.folder = RunFolder(options.output_dir, self._identity(train, evaluation))
        # Read whole, so that an error gives a row's number in the user's file.
        self.given_rows = train
        for name, rows in [("training", train)] + [("evaluation", evaluation)] * (evaluation is not None):
            try:
                read_examples(rows, *span_bounds(options, None))
            except ValueError as error:
                raise ValueError(f"In the {name} data: {error}") from error
        if evaluation is None:
            train, evaluation = self._hold_out(train, EVALUATION_SHARE, MOST_EVALUATION_PROMPTS)
        if evaluation is None:
            raise ValueError("Too few distinct prompts to hold a tenth out. Give ten or more, or --eval_dataset_name.")
        self.evaluation_rows = evaluation
        self.train_rows, self.development_rows = self._hold_out(train, DEVELOPMENT_SHARE, MOST_DEVELOPMENT_PROMPTS)

    def _identity(self, train: Dataset, evaluation: Dataset | None) -> dict[str, Any]:
        identity = {k: v for k, v in asdict(self.options).items() if k not in INCIDENTAL_OPTIONS and v is not None}
        # This file travels with the model, so a local path stands in it as a hash.
        for name in {"encoder", "renderer_backbone", "model_name_or_path", "renderer_name_or_path"} & set(identity):
            if Path(identity[name]).exists():
                identity[name] = digest(str(Path(identity[name]).resolve()))
        return identity | {"data": digest([rows and rows.to_dict() for rows in (train, evaluation)])}

    def _hold_out(self, rows: Dataset, share: float, most: int) -> tuple[Dataset, Dataset | None]:
        pairs = (prompt_and_completion(row, number) for number, row in enumerate(rows.to_list(), 1))
        keys = [prompt or str(target or number) for number, (prompt, target) in enumerate(pairs)]
        kept, held = hold_out(keys, share, most, self.options.seed)
        return _select(rows, kept), _select(rows, held) if held else None

    def run(self) -> tuple[dict[str, Any], list[dict[str, str]]]:
        """The metrics, and a prediction for every evaluation row that has a score."""
        if results := self.folder.results():
            _say(f"{self.folder.path} already holds this run, finished.")
            return results
        start = self._starting_model()
        bounds = span_bounds(self.options, getattr(start, "config", None))
        # Making training arguments resets accelerate's state, so every stage's are made before any trainer.
        rl_stage = RLStage(self.options, self.given_rows, bounds, str(self.folder.work / "tracerl"))
        stages = self._prepare_stages(start)
        model = stages["planner"].model if "planner" in stages else start
        evaluation, development = (
            scorable(read_examples(rows, *bounds), model.config.num_slots) if rows else []
            for rows in (self.evaluation_rows, self.development_rows)
        )
        model.prompt_ids([example.prompt for example in evaluation + development])

        with self.folder.claim.held():
            for name, trainer in stages.items():
                self._train(name, trainer)
            if development:
                _say("Choosing the sampler on held-out training rows")
                model.generation_config = model.generation_config.overridden(**best_sampler(model, development))
            _say("Latent RL " + (rl_outcome := rl_stage.run(model, self.train_rows, development, self._train)))
            _say(f"Generating for {len(evaluation)} of {len(self.evaluation_rows)} evaluation rows")
            scores, predictions = score(model, evaluation)
            if (task := self.options.generated_task) and task.verify and not self.options.eval_dataset_name:
                scores["verified"] = mean(task.verify(row["prompt"], row["text"]) for row in predictions)
            facts = {"train_rows": len(self.train_rows)}
            if "planner" in stages:
                facts["indistinguishable_spans"] = stages["planner"].indistinguishable
            metrics = {**scores, "eval_rows": len(evaluation), **facts, "rl_stage": rl_outcome}
            self._save(model, scores | {"eval_rows": len(evaluation)}, facts | {"rl_stage": rl_outcome}, predictions)
            self.folder.finish(metrics, predictions)
        return metrics, predictions

    def _save(self, model: Any, scores: dict[str, float], facts: dict[str, Any], predictions: list[Any]) -> None:
        options, path = self.options, self.folder.path
        model.save_pretrained(path)
        settings = facts | given(options, "model_name_or_path", "eval_dataset_name") | self.settings
        write_card(model, path, dataset_name=options.dataset_name, metrics=scores, settings=settings)
        write_training_report(path / REPORT, histories=self.histories, metrics=scores, predictions=predictions)

    def _prepare_stages(self, start: Any) -> dict[str, Any]:
        """Every trainer is built before any trains, so that bad input costs no training time."""
        options, work = self.options, self.folder.work
        planner_args = options.for_stage(PlannerTrainingArguments, str(work / "planner"), options.planner_steps)
        renderer_args = options.for_stage(
            RendererTrainingArguments,
            str(work / "renderer"),
            options.renderer_steps,
            learning_rate=options.renderer_learning_rate,
        )
        stages: dict[str, LatentTrainer] = {}
        model = start
        if options.planner_steps != 0:
            stages["planner"] = PlannerTrainer(start, planner_args, self.train_rows)
            model = stages["planner"].model
        elif not isinstance(start, VDLMForLatentDiffusion):
            raise ValueError("--planner_steps 0 needs a trained planner. Name one with --model_name_or_path.")
        elif given(options, *NEW_RENDERER_OPTIONS) and not options.renderer_name_or_path:
            _say("Training a new renderer, since options describe one")
            model.detach_renderer()
        if options.renderer_steps != 0:
            stages["renderer"] = RendererTrainer(model, renderer_args, self.train_rows)
        elif model.renderer is None:
            raise ValueError("--renderer_steps 0 needs a trained renderer. Name one with --renderer_name_or_path.")
        for trainer in stages.values() if self.development_rows else ():
            trainer.learn_from_held_out(self.development_rows)
        return stages

    def _starting_model(self) -> Any:
        start = load_if_ours(self.options.model_name_or_path, self.options)
        if (name := self.options.renderer_name_or_path) is None:
            return start
        if (renderer := renderer_of(load_if_ours(name, self.options))) is None:
            raise ValueError(f"{name} is not a trained renderer. To start one from a T5, use --renderer_backbone.")
        if start is None:
            return renderer
        if not isinstance(start, VDLMForLatentDiffusion):
            raise ValueError("With --renderer_name_or_path, --model_name_or_path must be a planner or be left out.")
        start.attach_renderer(renderer)
        return start

    def _train(self, name: str, trainer: Any) -> None:
        if trainer.pop_callback(ProgressCallback):
            trainer.add_callback(StageProgress(f"Training the {name}"))
        if checkpoint := last_finished_checkpoint(trainer.args.output_dir):
            _say(f"Continuing the {name} from {Path(checkpoint).name}")
        trainer.train(resume_from_checkpoint=checkpoint)
        # Scores are those of the model as it will load: without the trainer's mixed precision.
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
        self.histories[name] = trainer.state.log_history
        self.settings[name] = {"steps": trainer.state.global_step} | given(trainer.args, *CARD_SETTINGS)


def _select(rows: Dataset, indices: list[int]) -> Dataset:
    return Dataset(rows.with_format("arrow")[indices])


def _say(message: str) -> None:
    print(message, file=sys.stderr)
