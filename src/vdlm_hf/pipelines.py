"""`transformers.pipeline` tasks for generation, infilling and inversion. Importing this registers them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers.pipelines
from transformers import AutoModel, AutoModelForCausalLM, Pipeline, PreTrainedConfig, PreTrainedModel
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.pipelines import get_task as task_on_the_hub

from .hub import push_model
from .models.conversations import prompt_text
from .models.generation import seed_of_part
from .models.inversion.checks import as_rows
from .models.loading import renderer_of, without_wrapper
from .models.ssm_mdlm import SSMMDLM
from .models.vdlm import VDLMForLatentDiffusion
from .models.vec2text import Vec2TextCorrector

STOCK_TEXT_GENERATION = "transformers.pipelines.text_generation.TextGenerationPipeline"
DEFAULT_TASKS = {"vdlm": "text-generation", "ssm_mdlm": "text-generation", "vec2text_corrector": "embedding-inversion"}


class BatchPipeline(Pipeline):
    """Hands the model raw inputs. The models tokenize, batch and pad for themselves."""

    _load_tokenizer = _load_processor = _load_feature_extractor = False
    _load_image_processor = _load_video_processor = False

    model: Any
    network: Any
    model_classes: tuple[type[PreTrainedModel], ...]
    default_column: str

    def __init__(self, model: Any, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.network = without_wrapper(model)
        if not isinstance(self.network, self.model_classes):
            names = " or ".join(model_class.__name__ for model_class in self.model_classes)
            raise ValueError(f"{type(self).__name__} needs a {names}, but got a {type(self.network).__name__}.")
        if kwargs.get("num_workers"):
            raise ValueError("The model reads its inputs itself, so `num_workers` would have no effect. Leave it out.")
        given, own = kwargs.get("tokenizer"), self.network.tokenizer
        # The "text-generation" task loads the checkpoint's tokenizer unasked.
        is_checkpoints = model.name_or_path and getattr(given, "name_or_path", None) == model.name_or_path
        if given is None or is_checkpoints:
            return
        if own is None or isinstance(given, str) or given.get_vocab() != own.get_vocab():
            raise ValueError("The model uses its own tokenizer. Pass `model.tokenizer`, or leave `tokenizer` out.")

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {"column": options.pop("column")} if "column" in options else {}, options, {}

    def __call__(self, inputs: Any, *, batch_size: int | None = None, **options: Any) -> Any:
        """One result for one input, a list for a list or an array, and an iterator for a data set or a generator.

        `column` names the column to read from rows. Other options go to the model's `generate`.
        """
        reading, generating, _ = self._sanitize_parameters(**options)
        reading, generating = self._preprocess_params | reading, self._forward_params | generating
        if (size := self._batch_size if batch_size is None else batch_size) is not None:
            generating["batch_size"] = size
        if (size := self.setting("batch_size", generating)) < 1:
            raise ValueError(f"`batch_size` must be at least 1, but is {size}.")
        if self.is_single(inputs):
            return next(self._results(iter([inputs]), 1, reading, generating))
        if isinstance(inputs, list | tuple | np.ndarray | torch.Tensor):
            return list(self._results(iter(inputs), len(inputs), reading, generating))
        if per_input := sorted(generating.keys() & {"fixed_spans", "latents", "span_mask"}):
            raise ValueError(f"`{per_input[0]}` has an entry for each input, so pass the inputs as a list.")
        return self._results(iter(inputs), size, reading, generating)

    def setting(self, name: str, options: dict[str, Any]) -> Any:
        """A generation setting as the model will take it, given a call's options."""
        return options.get(name, getattr(options.get("generation_config") or self.network.generation_config, name))

    def is_single(self, inputs: Any) -> bool:
        is_collection = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        return isinstance(inputs, str | Mapping) or not is_collection

    def _results(self, rows: Iterator[Any], size: int, reading: dict, generating: dict) -> Iterator[Any]:
        for number in count():
            if not (batch := [self.preprocess(row, **reading) for row in islice(rows, size)]):
                return
            yield from self.postprocess(self.forward(batch, batch_number=number, **generating))

    def preprocess(self, row: Any, column: str | None = None) -> Any:
        return _cell(row, column or self.default_column) if isinstance(row, Mapping) else row

    def postprocess(self, results: list[Any]) -> list[Any]:
        return results

    def save_pretrained(self, save_directory: str | PathLike, **kwargs: Any) -> None:
        # The stock method would copy this file into the checkpoint, which then needs `trust_remote_code`.
        self.model.save_pretrained(save_directory, **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        return push_model(self.model, repo_id, **options)


class DiffusionGenerationPipeline(BatchPipeline):
    """From a prompt or a conversation to samples with `generated_text`, `score`, and from a planner `steps`."""

    model_classes = (VDLMForLatentDiffusion, SSMMDLM)
    default_column = "prompt"

    def is_single(self, inputs: Any) -> bool:
        # A list of dicts is one conversation if they are turns, and otherwise several rows.
        if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping):
            return inputs[0].keys() >= {"role", "content"} and self.default_column not in inputs[0]
        return super().is_single(inputs)

    def preprocess(self, row: Any, column: str | None = None) -> Any:
        if column is None and isinstance(row, Mapping) and "messages" in row and self.default_column not in row:
            column = "messages"
        return super().preprocess(row, column)

    def _forward(self, prompts: list[Any], batch_number: int, **options: Any) -> list[list[dict[str, Any]]]:
        options["seed"] = seed_of_part(self.setting("seed", options), batch_number)
        texts = [prompt_text(prompt) for prompt in prompts]
        if isinstance(self.network, VDLMForLatentDiffusion) and not options.setdefault("render", True):
            raise ValueError("A pipeline gives text. For latents alone, call `model.generate` with render=False.")
        output = self.network.generate(texts, **options)
        columns = {"generated_text": output.texts, "steps": output.get("steps"), "score": output.scores.tolist()}
        # S-SM's trace has its steps first, and its samples second.
        trace = output.get("trace")
        columns["trace"] = trace.transpose(0, 1).tolist() if isinstance(trace, torch.Tensor) else _plain(trace)
        samples = _rows(columns)
        each = len(samples) // len(prompts)
        return [samples[start : start + each] for start in range(0, len(samples), each)]


class InfillingPipeline(DiffusionGenerationPipeline):
    """Fills blanks: mask tokens in a text for `SSMMDLM`; each `None` among a row's `steps` for a planner."""

    def preprocess(self, row: Any, column: str | None = None) -> Any:
        if isinstance(self.network, VDLMForLatentDiffusion):
            if not isinstance(row, Mapping):
                raise ValueError('A planner fills spans. Pass {"prompt": ..., "steps": ["A fixed span.", None]}.')
            return _cell(row, column or "prompt"), _cell(row, "steps")
        text, tokenizer = super().preprocess(row, column or "text"), self.network.tokenizer
        if tokenizer is not None and tokenizer.mask_token not in str(text):
            raise ValueError(f"{str(text)[:60]!r} has no blank to fill. Put {tokenizer.mask_token} at each one.")
        return text

    def _forward(self, prompts: list[Any], batch_number: int, **options: Any) -> list[list[dict[str, Any]]]:
        if isinstance(self.network, VDLMForLatentDiffusion):
            if "fixed_spans" in options:
                raise ValueError("Infilling fixes the spans of each row's `steps`. Leave `fixed_spans` out.")
            prompts, options["fixed_spans"] = map(list, zip(*prompts, strict=True))
        return super()._forward(prompts, batch_number, **options)


class InversionPipeline(BatchPipeline):
    """From an embedding to its `text`, with the `cosine` between that text's embedding and the target."""

    model_classes = (Vec2TextCorrector, VDLMForLatentDiffusion)
    default_column = "embedding"

    def __init__(self, model: Any, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.network = renderer_of(self.network)
        if self.network is None:
            raise ValueError("This planner has no renderer. Train or attach one.")

    def is_single(self, inputs: Any) -> bool:
        if isinstance(inputs, list | tuple):
            return bool(inputs) and isinstance(inputs[0], int | float | np.number)
        return inputs.ndim == 1 if isinstance(inputs, np.ndarray | torch.Tensor) else super().is_single(inputs)

    def preprocess(self, row: Any, column: str | None = None) -> torch.Tensor:
        embedding, size = super().preprocess(row, column), self.network.encoder.config.embedding_size
        if isinstance(embedding, str) or len(np.shape(embedding)) != 1:
            raise ValueError(f"Each input must be an embedding of {size} numbers, as the model's encoder makes.")
        return as_rows(embedding, size)[0]

    def _forward(self, embeddings: list[torch.Tensor], batch_number: int, **options: Any) -> list[dict[str, Any]]:
        output = self.network.invert(torch.stack(embeddings), **options)
        columns = {"text": output.texts, "cosine": output.cosines.tolist(), "exact": output.exact}
        return _rows(columns | {"truncated": output.truncated, "trace": _plain(output.get("trace"))})


def _plain(trace: Any) -> Any:
    """Lists and dicts, as a pipeline's results are."""
    if hasattr(trace, "_asdict"):
        return {name: _plain(part) for name, part in trace._asdict().items()}
    return [_plain(part) for part in trace] if isinstance(trace, list) else trace


def _rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    present = {name: cells for name, cells in columns.items() if cells is not None}
    return [dict(zip(present, cells, strict=True)) for cells in zip(*present.values(), strict=True)]


def _cell(row: Mapping[str, Any], column: str) -> Any:
    if column not in row:
        raise ValueError(f"A row has no `{column}`, only {', '.join(map(str, row))}. Rename it, or pass `column`.")
    return row[column]


def get_task(model: str, *args: Any, **kwargs: Any) -> str:
    """transformers asks the Hub for a model's task, even for a folder. A folder of ours says it in its config."""
    config = PreTrainedConfig.get_config_dict(model)[0] if Path(model).is_dir() else {}
    return DEFAULT_TASKS.get(config.get("model_type", "")) or task_on_the_hub(model, *args, **kwargs)


transformers.pipelines.get_task = get_task

TASKS = {
    "diffusion-generation": DiffusionGenerationPipeline,
    "text-infilling": InfillingPipeline,
    "embedding-inversion": InversionPipeline,
}
for task, pipeline_class in TASKS.items():
    PIPELINE_REGISTRY.register_pipeline(task, pipeline_class=pipeline_class, pt_model=AutoModel)

# The stock task keeps its default model and its loader, and `text_generation` is imported only when the task is used.
# If another library has taken the task over, it stays that library's.
for model_class in DiffusionGenerationPipeline.model_classes:
    AutoModelForCausalLM.register(model_class.config_class, model_class)
_, text_generation, _ = PIPELINE_REGISTRY.check_task("text-generation")
if text_generation["impl"] == STOCK_TEXT_GENERATION:
    text_generation["impl"] = "vdlm_hf.text_generation.TextGenerationRouter"
