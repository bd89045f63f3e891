"""LoRA and other PEFT adapters, with defaults for each model."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers.utils import is_peft_available

from ..models.pretrained import reading_weights, require_whole
from ..options import option

# By model type: what gets an adapter, what is small enough to train in full, and what must never be adapted.
ADAPTER_DEFAULTS: dict[str, dict[str, Any]] = {
    "vdlm": {
        "target_modules": r"planner\.(layers|prompt_reader|prompt_memories)\..*_proj",
        "modules_to_save": [
            *("latent_head", "stop_head", "separator_head", "confidence_up_head", "confidence_head"),
            *("mask_embedding", "slot_embedding", "flow", "familiarity"),
        ],
        "exclude_modules": r"(own_encoder|renderer)\..*",
    },
    "vec2text_corrector": {
        "target_modules": r"(hypothesizer|corrector)\.t5\..*\.(q|k|v|o|wi|wi_0|wi_1|wo)",
        "modules_to_save": [
            *("hypothesizer.target", "hypothesizer.context"),
            *("corrector.target", "corrector.hypothesis", "corrector.difference"),
        ],
        "exclude_modules": r"encoder\..*|.*\.lm_head",
    },
    # Its trainer takes the targets from the backbone.
    "ssm_mdlm": {"modules_to_save": ["lambda_head"]},
}


@dataclass
class AdapterOptions:
    use_peft: bool = option(False, "Train a LoRA adapter, and the model's small heads, instead of every weight.")
    lora_r: int = option(16, "The adapter's rank.")
    lora_alpha: int = option(32, "The adapter's scale.")
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.")
    lora_target_modules: list[str] | None = option(None, "Default: every attention and feed-forward layer.")

    def peft_config(self) -> Any:
        if not self.use_peft:
            return None
        return _peft().LoraConfig(
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules="all-linear" if self.lora_target_modules == ["all-linear"] else self.lora_target_modules,
        )


def _peft() -> Any:
    if not is_peft_available():
        raise ValueError('Adapters need peft. In the clone of vdlm_hf, run: pip install ".[peft]"')
    import peft

    return peft


def with_adapter(model: Any, peft_config: Any) -> Any:
    if peft_config is None:
        return model
    defaults = ADAPTER_DEFAULTS[model.config.model_type]
    # What must never be adapted is not the user's to choose, and TRL's default task type is for causal models.
    settings = {name: getattr(peft_config, name) or defaults[name] for name in ("target_modules", "modules_to_save")}
    if excluded := defaults.get("exclude_modules"):
        own = peft_config.exclude_modules
        patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{name}" for name in own or ()]
        settings["exclude_modules"] = "|".join([excluded, *patterns])
    adapted = _peft().get_peft_model(model, replace(peft_config, task_type=None, **settings))
    if model.name_or_path and Path(model.name_or_path).is_dir():
        # So that the adapter finds its base from any working directory.
        adapted.active_peft_config.base_model_name_or_path = str(Path(model.name_or_path).resolve())
    return adapted


def merged_copy(adapted: Any) -> Any:
    """A plain model with the adapter folded in. It shares the frozen encoder with the original."""
    encoder = adapted.get_base_model().encoder
    return copy.deepcopy(adapted, {id(encoder): encoder}).merge_and_unload()


def load_merged(adapter: str, load_base: Any) -> Any:
    """The adapter's base, loaded by `load_base(name)`, with the adapter folded in and every weight trainable."""
    base = load_base(_peft().PeftConfig.from_pretrained(adapter).base_model_name_or_path)
    with reading_weights(adapter):
        adapted, saved = _peft().PeftModel.from_pretrained(base, adapter), _peft().load_peft_weights(adapter, "cpu")
    # PEFT only warns of weights that the adapter lacks.
    missing = _peft().get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - saved.keys()
    require_whole({"missing_keys": missing, "mismatched_keys": ()}, adapter, "PEFT adapter")
    model = adapted.merge_and_unload().requires_grad_(True)
    model.encoder.requires_grad_(False)
    model.name_or_path = ""
    return model
