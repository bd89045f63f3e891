"""`vdlm train --model_type vec2text_corrector`: an inverter for whole rows."""

from dataclasses import dataclass
from statistics import fmean

import torch
from datasets import Dataset
from transformers import PreTrainedModel

from ..data.whole_rows import embedding_column, has_embeddings, read_whole_rows, texts_of
from ..evaluation.recovery import recovery
from ..models.inversion.quantization import as_stored
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vec2text.generation import InversionConfig
from ..options import given, option, refuse_unused
from ..trainers.options import EncoderOptions, RendererOptions
from ..trainers.renderer import RendererTrainer
from ..trainers.renderer_arguments import RendererTrainingArguments
from ..trainers.starting import load_if_ours
from ..trainers.stored_embeddings import StorageOptions
from .base import Predictions, Recipe
from .options import RecipeOptions

# Splices make up the texts to this number, at most so many for each row.
ENOUGH_TEXTS, SPLICES_PER_ROW = 60_000, 10
# The search may take seconds for each.
MOST_SCORED_ROWS = 64
# More than any encoder has, so that all are kept.
ALL_DIRECTIONS = 1 << 20


@dataclass(kw_only=True)
class InverterOptions(StorageOptions, RendererOptions, EncoderOptions, RecipeOptions):
    model_name_or_path: str | None = option(None, "An inverter to continue from.")
    latent_size: int | None = option(None, "Whitened directions kept inside the model; 0 for none. Default: all.")
    noise_level: float = option(0.0, "The highest noise on the whitened latents, in their standard deviations.")
    corrector_share: float | None = option(0.3, "The share of steps, at the end, that train the corrector.")
    spliced_spans: int | None = option(  # type: ignore[assignment]
        None, "Further texts, each one row's start and another's end. Default: some, unless rows have an `embedding`."
    )
    max_encoder_calls: int | None = option(None, "The saved budget of the search that follows the corrector.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_known_storage()
        InversionConfig(max_encoder_calls=self.max_encoder_calls)
        refuse_unused(self, ["min_span_chars", "max_span_chars"], "rows are not split")
        of_planners = ["renderer_context", "guess_share", "renamed_share", "max_cache_gb"]
        refuse_unused(self, of_planners, "an inverter reads no prompt and has no planner")


class InverterRecipe(Recipe[InverterOptions]):
    answers_prompts = False

    def read_rows(self) -> tuple[Dataset, Dataset | None]:
        train, evaluation = super().read_rows()
        return _texts_alone(train), evaluation and _texts_alone(evaluation)

    def check_rows(self, rows: Dataset) -> None:
        read_whole_rows(rows)

    def prepare(self) -> None:
        options, rows = self.options, self.rows.train
        start = load_if_ours(options.model_name_or_path, options)
        if isinstance(start, VDLMForLatentDiffusion):
            raise ValueError(f"{options.model_name_or_path} is a planner. Continue it without --model_type.")
        splices = 0 if has_embeddings(rows) else max(0, min(SPLICES_PER_ROW * len(rows), ENOUGH_TEXTS - len(rows)))
        own = {"spliced_spans": splices, "latent_size": ALL_DIRECTIONS if isinstance(start, str | None) else None}
        own |= given(options, *own)
        args = options.for_stage(RendererTrainingArguments, self.stage_folder("inverter"), whole_rows=True, **own)
        self.trainer = RendererTrainer(start, args, rows)
        # So that a fault in them is found now.
        self.trainer.encode_splits(self.rows.evaluation)

    def train(self) -> PreTrainedModel:
        self.run_trainer("inverter", self.trainer)
        model = self.trainer.base_model
        model.generation_config = model.generation_config.overridden(**given(self.options, "max_encoder_calls"))
        return model

    def evaluate(self, model: PreTrainedModel) -> tuple[dict[str, float], Predictions]:
        options, data = self.options, self.trainer.encode_splits(self.rows.evaluation)
        every = [example.target.spans[0] for example in read_whole_rows(self.rows.evaluation)]
        # As `data` lists them.
        texts = every if has_embeddings(self.rows.evaluation) else list(dict.fromkeys(every))
        chosen = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))[:MOST_SCORED_ROWS].tolist()
        stored, ranges = as_stored(
            data.embeddings.stack(range(len(texts))), options.embedding_noise, options.quantization
        )
        references, settings = [texts[row] for row in chosen], {"ranges": ranges, "check_scale": False}
        written, alone = (
            model.invert(stored[chosen], **settings, **search).texts for search in ({}, {"max_encoder_calls": 0})
        )
        recovered, f1 = recovery(model.encoder, references, written)
        scores = {"recovered": fmean(recovered), "token_f1": fmean(f1)}
        scores["recovered_without_search"] = fmean(recovery(model.encoder, references, alone)[0])
        predictions = [{"prompt": r, "reference": r, "text": t} for r, t in zip(references, written, strict=True)]
        return scores | {"eval_rows": len(chosen)}, predictions


def _texts_alone(rows: Dataset) -> Dataset:
    """Without prompts, so that rows are held out by their texts."""
    read_whole_rows(rows)
    alone, column = Dataset.from_dict({"text": texts_of(rows)}), embedding_column(rows.column_names)
    return alone.add_column("embedding", rows.with_format("arrow")[:][column]) if column else alone
