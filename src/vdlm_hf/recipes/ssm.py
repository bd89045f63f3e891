"""`vdlm train --model_type ssm_mdlm`: from rows to a token diffusion model, with its sampler."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel, set_seed

from ..data.notices import notify
from ..data.packing import read_texts
from ..evaluation.scoring import score_rows
from ..models.ssm_mdlm import SSMMDLM
from ..trainers.ssm.preparation import tokenized
from .base import Predictions, Recipe
from .ssm_defaults import SSMOptions, starting_model, training_arguments
from .ssm_stage import RecipeTrainer, evenly_spaced

GREEDY = {"order": "confidence", "temperature": 0.0, "threshold": None, "remasking": 0.0, "num_return_sequences": 1}
SAMPLERS: tuple[dict[str, Any], ...] = (
    {"threshold": 0.5},
    {"threshold": 0.7},
    {"threshold": 0.9},
    {},
    {"order": "margin"},
)
# A faster sampler wins if its score is within this share of the best.
TOLERANCE = 0.005
# As in the public samples.
FREE_TEXT = {"order": "ancestral", "temperature": 1.0, "top_p": 0.9, "max_new_tokens": None, "canvas_length": None}
SAMPLING_BLOCK = 4
# Each is generated once for every sampler, which a pretrained model on a CPU feels.
MOST_PROMPTS, MOST_PROMPTS_IF_SLOW = 300, 100
MOST_LIKELIHOOD_ROWS_IF_SLOW = 256
LIKELIHOOD_SCORES = ("ppl", "ppl_stderr", "nll", "nll_stderr")


class SSMRecipe(Recipe[SSMOptions]):
    def check_rows(self, rows: Dataset) -> None:
        if not any(target.strip() for _, target in list(read_texts(rows))):
            raise ValueError("Every text is blank. Give at least one row that is not.")

    def prepare(self) -> None:
        options, rows = self.options, self.rows
        set_seed(options.seed)
        texts = list(read_texts(rows.train))
        model = starting_model(options, texts)
        args = training_arguments(options, model, texts, self.stage_folder("denoiser"))
        try:
            self.trainer = RecipeTrainer(model, args, rows.train, peft_config=options.peft_config())
            self.evaluation_ids = self.trainer.tokenized(rows.evaluation)
            development_ids = rows.development and self.trainer.tokenized(rows.development)
        except ValueError:
            # If a row is too long, this finds it under its number in the user's file.
            tokenized(model, rows.given, args)
            raise
        is_slow = args.device.type == "cpu" and model.config.is_pretrained
        self.prompted = rows.development and _some_prompts(
            rows.development, MOST_PROMPTS_IF_SLOW if is_slow else MOST_PROMPTS
        )
        if is_slow:
            self.evaluation_ids = evenly_spaced(self.evaluation_ids, MOST_LIKELIHOOD_ROWS_IF_SLOW)
        self.facts["likelihood_rows"] = len(self.evaluation_ids)
        if all(prompt is None for prompt, _ in texts):
            settings = FREE_TEXT | {"block_size": None, "threshold": None}
        else:
            settings = GREEDY | {"block_size": None if model.config.block_size else SAMPLING_BLOCK}
        model.generation_config = model.generation_config.overridden(**settings)
        self.trainer.plan(development_ids if options.max_steps is None else None, self.prompted)

    def train(self) -> PreTrainedModel:
        self.run_trainer("denoiser", self.trainer)
        # While any adapter is still in place.
        self.likelihood = self.trainer.likelihood(self.evaluation_ids)
        model = self.trainer.model.merge_and_unload() if self.options.use_peft else self.trainer.denoiser
        if self.prompted:
            notify("Choosing the sampler on held-out training rows")
            model.generation_config = model.generation_config.overridden(**best_sampler(model, self.prompted))
        return model

    def evaluate(self, model: PreTrainedModel) -> tuple[dict[str, float], Predictions]:
        speeds: list[float] = []
        scores, predictions = score_rows(self.rows.evaluation, _writer(model, speeds))
        if speeds:
            self.facts["tokens_per_forward"] = sum(speeds) / len(speeds)
        return scores | {name: self.likelihood[name] for name in LIKELIHOOD_SCORES}, predictions


def best_sampler(model: SSMMDLM, rows: Dataset) -> dict[str, Any]:
    """The settings that need the fewest passes, among those that score about as well as any."""
    results = []
    for settings in SAMPLERS:
        speeds: list[float] = []
        scores = score_rows(rows, _writer(model, speeds, **settings))[0]
        results.append((next(iter(scores.values())), sum(speeds), settings))
    enough = (1 - TOLERANCE) * max(score for score, _, _ in results)
    return max((result for result in results if result[0] >= enough), key=lambda result: result[1])[2]


def _writer(model: Any, speeds: list[float], **settings: Any) -> Callable[[list[str]], list[str]]:
    def write(prompts: list[str]) -> list[str]:
        output = model.generate(prompts, **settings)
        speeds.extend(output.tokens_per_forward.tolist())
        return output.texts

    return write


def _some_prompts(rows: Dataset, most: int) -> Dataset | None:
    """The rows of up to `most` evenly spaced prompts, each with all its references."""
    prompts = [prompt for prompt, _ in read_texts(rows)]
    distinct = [prompt for prompt in dict.fromkeys(prompts) if prompt is not None]
    chosen = {distinct[index * len(distinct) // most] for index in range(most)} if distinct else set()
    return rows.select([index for index, prompt in enumerate(prompts) if prompt in chosen]) if chosen else None
