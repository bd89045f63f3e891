"""What the three models' configs and classes have in common."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

FORMAT_VERSION = 1


class VersionedConfig(PreTrainedConfig):
    """A config that records its checkpoint format, and refuses a format from a later release."""

    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This checkpoint has format version {self.format_version}, but this vdlm_hf reads versions up to "
                f"{FORMAT_VERSION}. Upgrade vdlm_hf."
            )
        super().__post_init__(**kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy our source files into every checkpoint."""


class LibraryModel(PreTrainedModel):
    """A model whose code lives in the installed package, never in a checkpoint."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy our source files into every checkpoint."""
