"""What the three models' configs and classes have in common."""

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ..writing import match_config_mode
from .pretrained import reading_weights, require_whole

logger = logging.getLogger(__name__)

ADAPTER = (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME)
FORMAT_VERSION = 2
PUSH_OPTIONS = ("commit_message", "create_pr", "private", "revision", "token")
SHIM_MODULE = "load_vdlm_hf"
SHIM_NAME = f"{SHIM_MODULE}.py"
SHIM = '''"""Points `trust_remote_code=True` at the installed vdlm_hf package, which holds the model's code."""

from vdlm_hf import {}, {}
'''


class VersionedConfig(PreTrainedConfig):
    """A config that records its checkpoint format, and refuses a format from a later release."""

    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, but this vdlm_hf reads versions up to "
                f"{FORMAT_VERSION}. Upgrade vdlm_hf."
            )
        # Format 2 only adds fields, and their defaults mean what format 1 did.
        self.format_version = FORMAT_VERSION
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: str | PathLike, *args: Any, **kwargs: Any) -> None:
        """Also write a shim, with which a process that never imported this package can load the checkpoint."""
        if any(args) or kwargs.get("push_to_hub"):
            self.push_to_hub()
        config_class = CONFIG_MAPPING[self.model_type]
        names = {"AutoConfig": config_class.__name__, "AutoModel": MODEL_MAPPING[config_class].__name__}
        self.auto_map = {auto_class: f"{SHIM_MODULE}.{name}" for auto_class, name in names.items()}
        super().save_pretrained(save_directory, *args, **kwargs)
        Path(save_directory, SHIM_NAME).write_text(SHIM.format(*names.values()), encoding="utf-8")

    def push_to_hub(self, *args: Any, **kwargs: Any) -> NoReturn:
        # The stock method ignores `private` for an existing repository, and would upload an encoder's local path.
        raise ValueError("A config is uploaded with its weights. Call the model's `push_to_hub`, or run vdlm push.")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy our source files into every checkpoint."""


class LibraryModel(PreTrainedModel):
    """A model whose code lives in the installed package, never in a checkpoint."""

    # Supplied by `vdlm_hf.hub`, which builds on the models and so cannot be imported here.
    uploader: ClassVar[Callable[..., Any]]
    # Prefixes of the weights that a checkpoint may lack, or hold in excess.
    optional_weights: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, but weights that are missing, left over or damaged are an error."""
        # On a GPU host transformers would fetch and run kernels from the Hub, and so fail offline.
        kwargs = {"use_kernels": False} | kwargs
        with reading_weights(pretrained_model_name_or_path):
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def _finalize_model_loading(cls, model: Any, load_config: Any, loading_info: Any) -> Any:
        # `output_loading_info` will not do: under an adapter, it reports the adapter's weights alone.
        lenient = replace(load_config, ignore_mismatched_sizes=True)
        loading_info = super()._finalize_model_loading(model, lenient, loading_info)
        asked_for = {"mismatched_keys": ()} if load_config.ignore_mismatched_sizes else {}
        cls._require_exact(loading_info.to_dict() | asked_for, load_config.pretrained_model_name_or_path)
        return loading_info

    def load_adapter(self, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        with reading_weights(peft_model_id):
            loading_info = super().load_adapter(peft_model_id, *args, **kwargs)
        self._require_exact(loading_info.to_dict(), peft_model_id)
        return loading_info

    @classmethod
    def _require_exact(cls, report: dict[str, Any], source: str | None) -> None:
        require_whole(report, source, cls.__name__, cls.optional_weights)
        if unused := sorted(name for name in report["unexpected_keys"] if not name.startswith(cls.optional_weights)):
            raise ValueError(
                f"{source} holds {len(unused)} weights for which this {cls.__name__} has no place, such as "
                f"{unused[0]}. Check that its config and weights were saved together."
            )

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the weights, the tokenizers and a card. `options` are those of `vdlm_hf.hub.push_folder`."""
        return LibraryModel.uploader(self, repo_id, **options)

    def save_pretrained(self, save_directory: str | PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        # The stock push would upload a blank card, and whatever else is new in the folder.
        push_to_hub, repo_id = kwargs.pop("push_to_hub", False), kwargs.pop("repo_id", Path(save_directory).name)
        options = {name: kwargs.pop(name) for name in PUSH_OPTIONS if name in kwargs}
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
        if not is_main_process:
            return
        match_config_mode(save_directory)
        if not getattr(self, "peft_config", None):
            _set_adapter_aside(Path(save_directory))
        if push_to_hub:
            self.push_to_hub(repo_id, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy our source files into every checkpoint."""


def _set_adapter_aside(folder: Path) -> None:
    """Left beside a whole model, an earlier adapter would be applied to it on loading."""
    if (folder / ADAPTER_CONFIG_NAME).is_file():
        aside = next(path for number in count(1) if not (path := folder / f"adapter-{number}").exists())
        aside.mkdir()
        for path in filter(Path.is_file, (folder / name for name in ADAPTER)):
            path.replace(aside / path.name)
        logger.warning("Moved the adapter in %s to %s, since it is not part of the model saved there.", folder, aside)
