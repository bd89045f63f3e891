"""Read how a sentence-transformers model turns token states into a vector, without importing that library."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..pretrained import COPY_AGAIN, UnreadableError, find_file, read_json, read_tensors
from .pooling import ACTIVATIONS, POOLINGS

LEGACY_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
LEGACY_NORMALIZE = "sentence_transformers.models.Normalize"
CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
TOKEN_STATES = {"method": "forward", "method_output_name": "last_hidden_state"}
GENERAL_DEFAULTS = {"model_type": "SentenceTransformer", "truncate_dim": None}
TRANSFORMER_DEFAULTS = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
HEAD_DEFAULTS = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
LOADING_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
HARMLESS_LOADING_OPTIONS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation"}


@dataclass
class Recipe:
    subfolder: str = ""
    pooling: str | None = None
    head: list[Any] = field(default_factory=list)
    head_weights: dict[str, torch.Tensor] = field(default_factory=dict)
    prefix: str = ""
    lowercase: bool = False
    window: int | None = None
    layer: int | None = None


def read_recipe(source: str, revision: str | None) -> Recipe:
    """The recipe of a sentence-transformers model, or an empty one for any other model."""
    return _RecipeReader(source, revision).read()


@dataclass
class _RecipeReader:
    """Refuses every step and setting that it does not know, since any of them may change the vectors."""

    source: str
    revision: str | None
    recipe: Recipe = field(default_factory=Recipe)

    def read(self) -> Recipe:
        if not (modules := self.settings("modules.json", required=any(Path(self.source).glob("*_Pooling")))):
            return self.recipe
        general = self.settings("config_sentence_transformers.json", required=False)
        self.require_defaults(general, GENERAL_DEFAULTS, ignored=general.keys() - GENERAL_DEFAULTS.keys())
        self.recipe.prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
        steps = {"Transformer": self.transformer, "Pooling": self.pooling, "Dense": self.dense}
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        for module, kind in zip(modules, kinds, strict=True):
            is_custom = module["type"].partition(".")[0] not in ("sentence_transformers", kind)
            if is_custom or kind not in (*steps, "Normalize"):
                raise self.refusal(f"a {module['type']} module")
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
            raise self.refusal(f"the modules {', '.join(kinds)}")
        for module, kind in zip(modules, kinds, strict=True):
            if kind == "Normalize":
                self.normalize(module["path"], has_settings=module["type"] != LEGACY_NORMALIZE)
            else:
                steps[kind](module["path"])
        return self.recipe

    def transformer(self, folder: str) -> None:
        candidates = (self.settings(f"sentence_{name}_config.json", folder, required=False) for name in CONFIG_NAMES)
        settings: dict[str, Any] = next(filter(None, candidates), {})
        modalities = settings.pop("modality_config", {"text": TOKEN_STATES})
        if "message" in modalities:
            raise self.refusal("a chat template")
        if modalities.get("text") != TOKEN_STATES:
            raise self.refusal(f"modality_config={modalities}")
        for name in LOADING_OPTIONS:
            if others := sorted(set(settings.pop(name, None) or ()) - HARMLESS_LOADING_OPTIONS):
                raise self.refusal(f"{others[0]} in {name}")
        self.recipe.subfolder, self.recipe.window = folder, settings.pop("max_seq_length", None)
        self.recipe.lowercase = settings.pop("do_lower_case", False)
        # The lengths apply to `encode_query` and `encode_document` alone.
        self.require_defaults(settings, TRANSFORMER_DEFAULTS, ("unpad_inputs", "query_length", "document_length"))

    def pooling(self, folder: str) -> None:
        settings = self.settings("config.json", folder)
        if not settings.pop("include_prompt", True) and self.recipe.prefix:
            raise self.refusal("pooling that skips its prompt")
        legacy_modes = [mode for mode, key in LEGACY_POOLING_KEYS.items() if settings.pop(key, False)]
        modes = settings.pop("pooling_mode", None) or legacy_modes or "mean"
        self.recipe.pooling = modes if isinstance(modes, str) else "+".join(modes)
        if not set(self.recipe.pooling.split("+")) <= set(POOLINGS):
            raise self.refusal(f"{self.recipe.pooling} pooling")
        self.require_defaults(settings, {}, ignored=("embedding_dimension", "word_embedding_dimension"))

    def dense(self, folder: str) -> None:
        settings, head = self.settings("config.json", folder), self.recipe.head
        activation = settings.pop("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.") or activation.rpartition(".")[2] not in ACTIVATIONS:
            raise self.refusal(f"a dense layer with {activation}")
        step = {key: settings.pop(key) for key in ("in_features", "out_features")}
        step |= {"bias": settings.pop("bias", True), "activation": activation.rpartition(".")[2]}
        self.require_defaults(settings, HEAD_DEFAULTS)
        path = self.find("model.safetensors", folder) or self.find("pytorch_model.bin", folder)
        if path is None:
            raise self.lacks("model.safetensors", folder)
        self.recipe.head_weights |= {f"{len(head)}.{name}": weight for name, weight in read_tensors(path).items()}
        head.append(step)

    def normalize(self, folder: str, has_settings: bool) -> None:
        if has_settings:
            self.require_defaults(self.settings("config.json", folder, required=False), HEAD_DEFAULTS)
        self.recipe.head.append("normalize")

    def find(self, name: str, folder: str) -> str | None:
        return find_file(self.source, name, folder, revision=self.revision)

    def settings(self, name: str, folder: str = "", required: bool = True) -> Any:
        if (path := self.find(name, folder)) is None and required:
            raise self.lacks(name, folder)
        return read_json(path) if path else {}

    def require_defaults(
        self, settings: dict[str, Any], defaults: dict[str, Any], ignored: Collection[str] = ()
    ) -> None:
        for name, value in settings.items():
            if value and name not in ignored and value != defaults.get(name):
                raise self.refusal(f"{name}={value!r}")

    def lacks(self, name: str, folder: str) -> UnreadableError:
        return UnreadableError(f"The encoder {self.source} lacks {Path(folder, name)}. {COPY_AGAIN}")

    def refusal(self, what: str) -> ValueError:
        return ValueError(
            f"The encoder {self.source} uses {what}, which vdlm_hf cannot reproduce. Choose another encoder."
        )
