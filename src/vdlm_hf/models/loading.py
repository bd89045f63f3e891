"""From what the user named or passed to one of our models, without running any code that came with it."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel
from transformers.utils import find_adapter_config_file, is_peft_available

from .base import VersionedConfig
from .vec2text import Vec2TextCorrector


def load_config(name: str, revision: str | None = None, token: str | bool | None = None) -> Any:
    try:
        return AutoConfig.from_pretrained(name, revision=revision, token=token, trust_remote_code=False)
    except OSError as error:
        if Path(name).exists():
            raise
        reason = str(error).partition("\n")[0]
        raise ValueError(f"There is no folder {name}, and the Hub gave no such model ({reason})") from error


def load_model(name: str, revision: str | None = None, token: str | bool | None = None) -> Any:
    """One of the three models, or a PEFT adapter on one, from a folder or Hub id."""
    if find_adapter_config_file(name, revision=revision, token=token) is None:
        # Checked first, since a foreign model's weights may take long to download.
        _require_ours(load_config(name, revision, token), name)
    elif not is_peft_available():
        raise ValueError(f'{name} is a PEFT adapter. In the clone of vdlm_hf, run: pip install ".[peft]"')
    model = AutoModel.from_pretrained(name, revision=revision, token=token, trust_remote_code=False)
    _require_ours(model.config, name)
    refuse_nan(model, name)
    return model


def refuse_nan(model: Any, name: str) -> None:
    if broken := next((key for key, weight in model.named_parameters() if weight.isnan().any()), None):
        raise ValueError(f"In {name}, {broken} holds NaN. If training diverged, train again at a lower learning rate.")


def without_wrapper(model: Any) -> Any:
    """The model inside a `PeftModel`, adapters included. Any other is returned as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def renderer_of(model: Any) -> Vec2TextCorrector | None:
    """A renderer itself, or the one that a planner has."""
    return model if isinstance(model, Vec2TextCorrector) else getattr(model, "renderer", None)


def _require_ours(config: Any, name: str) -> None:
    if not isinstance(config, VersionedConfig):
        raise ValueError(f"{name} is a {config.model_type} model, not one of vdlm_hf's. See `vdlm convert --help`.")
