"""VDLM's stages: the planner, the renderer, the choice of sampler, and latent RL."""

from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel

from ..data.examples import read_examples
from ..data.notices import notify
from ..evaluation.scoring import scorable, score
from ..models.loading import renderer_of
from ..models.vdlm import VDLMForLatentDiffusion
from ..options import given
from ..trainers.blindness import require_visible_text
from ..trainers.latent import LatentTrainer
from ..trainers.planner import PlannerTrainer, PlannerTrainingArguments, read_plans
from ..trainers.renderer import RendererTrainer
from ..trainers.renderer_arguments import RendererTrainingArguments
from ..trainers.renderer_init import refuse_another_shape
from ..trainers.starting import load_if_ours, refuse_another_encoder, refuse_conflicts, span_bounds
from .base import Predictions, Recipe
from .rl_stage import RLStage
from .sampler import best_sampler
from .vdlm_options import NEW_RENDERER_OPTIONS, VDLMOptions


class VDLMRecipe(Recipe[VDLMOptions]):
    def check_rows(self, rows: Dataset) -> None:
        read_examples(rows, *span_bounds(self.options, None))

    def prepare(self) -> None:
        if self.options.rl_steps and not self.rows.development:
            raise ValueError("Too few distinct prompts to judge RL on held-out ones. Give more, or pass --rl_steps 0.")
        start = self._starting_model()
        bounds = span_bounds(self.options, getattr(start, "config", None))
        # Making training arguments resets accelerate's state, so every stage's are made before any trainer.
        self.rl_stage = RLStage(self.options, self.rows.given, bounds, self.stage_folder("tracerl"))
        self.stages = self._prepare_stages(start)
        self.model: Any = self.stages["planner"].model if "planner" in self.stages else start
        self.evaluation, self.development = (
            scorable(rows, bounds, self.model) if rows else []
            for rows in (self.rows.evaluation, self.rows.development)
        )
        self.model.prompt_ids([problem.prompt for problem in self.evaluation + self.development])

    def train(self) -> PreTrainedModel:
        model = self.model
        for name, trainer in self.stages.items():
            self.run_trainer(name, trainer)
            if isinstance(trainer, PlannerTrainer):
                self.facts["indistinguishable_spans"] = trainer.indistinguishable
        if self.development:
            notify("Choosing the sampler on held-out training rows")
            model.generation_config = model.generation_config.overridden(**best_sampler(model, self.development))
        self.facts["rl_stage"] = self.rl_stage.run(model, self.rows.train, self.development, self.run_trainer)
        notify(f"Latent RL {self.facts['rl_stage']}")
        return model

    def evaluate(self, model: PreTrainedModel) -> tuple[dict[str, float], Predictions]:
        scores, predictions = score(model, self.evaluation)
        return scores | {"eval_rows": len(self.evaluation)}, predictions

    def _prepare_stages(self, start: Any) -> dict[str, LatentTrainer]:
        """Every trainer is built before any trains, so that bad input costs no training time."""
        options = self.options
        planner_args = options.for_stage(PlannerTrainingArguments, self.stage_folder("planner"), options.planner_steps)
        renderer_args = options.for_stage(
            RendererTrainingArguments,
            self.stage_folder("renderer"),
            options.renderer_steps,
            learning_rate=options.renderer_learning_rate,
        )
        stages: dict[str, LatentTrainer] = {}
        model = start
        if options.planner_steps != 0:
            stages["planner"] = PlannerTrainer(start, planner_args, self.rows.train)
            model = stages["planner"].model
        elif not isinstance(start, VDLMForLatentDiffusion):
            raise ValueError("--planner_steps 0 needs a trained planner. Name one with --model_name_or_path.")
        if options.renderer_steps == 0:
            self._check_kept_renderer(model, renderer_args)
        else:
            is_described = given(options, *NEW_RENDERER_OPTIONS) and not options.renderer_name_or_path
            if is_described and options.planner_steps == 0:
                notify("Training a new renderer, since options describe one")
                model.detach_renderer()
            stages["renderer"] = RendererTrainer(model, renderer_args, self.rows.train)
        for trainer in stages.values() if self.rows.development else ():
            trainer.learn_from_held_out(self.rows.development)
        return stages

    def _check_kept_renderer(self, model: Any, args: RendererTrainingArguments) -> None:
        """What its trainer would check, if it had one."""
        if model.renderer is None:
            raise ValueError("--renderer_steps 0 needs a trained renderer. Name one with --renderer_name_or_path.")
        refuse_another_encoder(args, model.encoder)
        refuse_another_shape(model.renderer, args)
        refuse_conflicts(args, {"renderer_context": model.renders_in_context})
        if not model.renders_in_context:
            require_visible_text(read_plans(self.rows.train, model, args.seed), model.encoder)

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
