"""What the three models' configs and classes have in common."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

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
        config_class = CONFIG_MAPPING[self.model_type]
        names = {"AutoConfig": config_class.__name__, "AutoModel": MODEL_MAPPING[config_class].__name__}
        self.auto_map = {auto_class: f"{SHIM_MODULE}.{name}" for auto_class, name in names.items()}
        super().save_pretrained(save_directory, *args, **kwargs)
        Path(save_directory, SHIM_NAME).write_text(SHIM.format(*names.values()), encoding="utf-8")

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy our source files into every checkpoint."""


class LibraryModel(PreTrainedModel):
    """A model whose code lives in the installed package, never in a checkpoint."""

    # Supplied by `vdlm_hf.hub`, which builds on the models and so cannot be imported here.
    uploader: ClassVar[Callable[..., Any]]

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        # On a GPU host transformers would fetch and run kernels from the Hub, and so fail offline.
        return super().from_pretrained(*args, **{"use_kernels": False} | kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the weights, the tokenizers and a card. `options` are those of `vdlm_hf.hub.push_folder`."""
        return LibraryModel.uploader(self, repo_id, **options)

    def save_pretrained(self, save_directory: str | PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        # The stock push would upload a blank card, and whatever else is new in the folder.
        push_to_hub, repo_id = kwargs.pop("push_to_hub", False), kwargs.pop("repo_id", Path(save_directory).name)
        options = {name: kwargs.pop(name) for name in PUSH_OPTIONS if name in kwargs}
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
        if push_to_hub and is_main_process:
            self.push_to_hub(repo_id, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy our source files into every checkpoint."""
