"""Saved generation settings for models that do not generate left to right."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral
from typing import Any, Self

from transformers import GenerationConfig
from transformers import __version__ as transformers_version

HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")


@dataclass(eq=False, repr=False, kw_only=True)
class GenerationSettings(GenerationConfig):
    """A `generation_config.json` that holds a subclass's dataclass fields and nothing else.

    Subclasses repeat this decorator, declare their fields and check them in `validate`.
    """

    def __post_init__(self) -> None:
        self.validate()

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Raise `ValueError` for a setting that cannot work."""

    def require_integer(self, name: str, minimum: int) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or value < minimum:
            raise ValueError(f"`{name}` must be a whole number of at least {minimum}, but is {value!r}.")

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "transformers_version": transformers_version}

    def to_diff_dict(self) -> dict[str, Any]:
        # Defaults are saved too, so that changing one does not change what a stored model generates.
        return self.to_dict()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        given = config_dict | kwargs
        return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})

    @classmethod
    def from_model_config(cls, model_config: Any) -> Self:
        return cls()

    def overridden(self, **overrides: Any) -> Self:
        """A validated copy with some settings changed. A misspelt name is an error."""
        known = [field.name for field in fields(self)]
        if unknown := sorted(set(overrides) - set(known)):
            raise ValueError(f"Unknown generation option {', '.join(unknown)}. The options are: {', '.join(known)}.")
        return replace(self, **overrides)


class SettingsGenerationMixin:
    """Loads a model's `GenerationSettings`.

    transformers takes a model to be generative when the name of a direct base contains "GenerationMixin".
    """

    generation_config_class: type[GenerationSettings]
    generation_config: Any

    def adjust_generation_fn(
        self, generation_config: Any, from_auto_class: bool, from_pipeline: Any, source: Any, **kwargs: Any
    ) -> None:
        """Called by `from_pretrained`, to read `generation_config.json`."""
        if generation_config is not None:
            self.generation_config = self.generation_config_class.from_dict(generation_config.to_dict())
        elif source is not None:
            self.generation_config = self.generation_config_class.from_pretrained(source, **hub_options(kwargs))


def seed_of_part(seed: int | None, number: int) -> int | None:
    """For inputs that take several calls. With one seed for them all, a repeated prompt would repeat its sample."""
    return None if seed is None else seed + number


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The `from_pretrained` keywords that say where files come from."""
    return {name: kwargs[name] for name in HUB_OPTIONS if kwargs.get(name) is not None}


@contextmanager
def evaluation_mode(model: Any) -> Iterator[None]:
    """Switch dropout off, so that a model fresh from training generates what it will after loading."""
    was_training = model.training
    if was_training:
        model.eval()
    try:
        yield
    finally:
        if was_training:
            model.train()
