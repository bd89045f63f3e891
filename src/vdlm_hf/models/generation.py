"""Saved generation settings for models that do not generate left to right."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from transformers import GenerationConfig
from transformers import __version__ as transformers_version

HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
# Keywords of transformers' `generate` that mean nothing here: the option that does the job, if the model has it, and
# what to do otherwise.
FOREIGN_OPTIONS: dict[tuple[str, ...], tuple[str | None, str]] = {
    ("num_beams", "num_beam_groups", "diversity_penalty"): (
        "sequence_beam_width",
        "This model has no beam search. Draw several samples, and keep the one with the highest of `.scores`.",
    ),
    ("max_length",): ("max_new_tokens", "The model's configuration limits the length, so leave it out."),
    ("min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"): ("top_p", "Leave it out."),
    ("output_scores", "output_logits"): (None, "`generate` always returns `.scores`, one a text, so leave it out."),
    ("return_dict_in_generate",): (None, "The output is always an object with `.texts`, so leave it out."),
    ("output_attentions", "output_hidden_states"): (None, "Ask for the trace to see each step."),
    ("min_new_tokens", "min_length", "length_penalty", "early_stopping", "exponential_decay_length_penalty"): (
        None,
        "The model chooses each text's length, so leave it out, and filter the texts by length.",
    ),
    ("repetition_penalty", "no_repeat_ngram_size", "encoder_repetition_penalty", "penalty_alpha"): (
        None,
        "Text is not written left to right. For more varied text, pass do_sample=True or a higher `temperature`.",
    ),
    ("stopping_criteria", "stop_strings", "max_time"): (
        None,
        "Text is not written left to right. Limit it with `max_new_tokens`, or cut the finished text.",
    ),
    (
        "logits_processor",
        "prefix_allowed_tokens_fn",
        "bad_words_ids",
        "force_words_ids",
        "suppress_tokens",
        "sequence_bias",
    ): (None, "Text is not written left to right. Fix a part of it by infilling, or filter several samples."),
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_eos_token_id"): (
        None,
        "The model pads and ends its texts with the tokens that it was trained with, so leave it out.",
    ),
    ("use_cache", "cache_implementation", "past_key_values"): (None, "The model manages its caches, so leave it out."),
    ("assistant_model", "prompt_lookup_num_tokens"): (None, "There is no assisted decoding. Lower `num_steps`."),
    ("truncation", "handle_long_generation"): (None, "A prompt is never cut. Shorten one that is over the limit."),
    ("return_tensors", "return_text", "return_type"): (None, "A pipeline gives text; `generate` also gives tensors."),
}


@dataclass(eq=False, repr=False, kw_only=True)
class GenerationSettings(GenerationConfig):
    """A `generation_config.json` that holds a subclass's dataclass fields and nothing else.

    Subclasses repeat this decorator, declare their fields and check them in `validate`.
    """

    def __post_init__(self) -> None:
        self.validate()

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Raise `ValueError` for a setting that cannot work."""

    def require_integer(self, name: str, minimum: int, maximum: float = math.inf) -> None:
        value = getattr(self, name)
        if not isinstance(value, Integral) or value < minimum:
            raise ValueError(f"`{name}` must be a whole number of at least {minimum}, but is {value!r}.")
        if int(value) > maximum:
            raise ValueError(f"`{name}` is {value}, which is over the limit of {maximum}. Lower it.")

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
            advice = "".join(_advice(name, known) for name in unknown)
            options = f"The options are: {', '.join(known)}."
            raise ValueError(f"Unknown generation option {', '.join(unknown)}. {advice}{options}")
        return replace(self, **overrides)


def _advice(name: str, known: list[str]) -> str:
    for names, (counterpart, otherwise) in FOREIGN_OPTIONS.items():
        if name in names:
            remedy = f"Use `{counterpart}`." if counterpart in known else otherwise
            return f"transformers' `{name}` has no meaning here. {remedy} "
    return ""


@dataclass(eq=False, repr=False, kw_only=True)
class SamplingSettings(GenerationSettings):
    """The settings for drawing tokens, under transformers' names."""

    do_sample: bool | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def sampling_temperature(self) -> float:
        """The temperature to draw tokens at. 0 takes the likeliest."""
        return _sampling_temperature(self.do_sample, self.temperature)

    def validate(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self.do_sample, bool | None):
            raise ValueError(f"`do_sample` must be True, False or None, but is {self.do_sample!r}.")
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"`temperature` must be a finite number of at least 0, but is {self.temperature!r}.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be above 0 and at most 1, but is {self.top_p!r}.")
        if self.top_k is not None:
            self.require_integer("top_k", minimum=1)

    def require_sampling_for_filters(self) -> None:
        if not self.sampling_temperature and (self.top_p < 1 or self.top_k is not None):
            name = "top_p" if self.top_p < 1 else "top_k"
            raise ValueError(f"`{name}` only applies when sampling. Pass do_sample=True, or leave `{name}` out.")

    def overridden(self, **overrides: Any) -> Self:
        """As in the base class, except that saved settings give way to a call that turns sampling on or off."""
        implied: dict[str, Any] = {"do_sample": None} if "temperature" in overrides else {}
        wanted = asdict(self) | implied | overrides
        if not _sampling_temperature(wanted["do_sample"], wanted["temperature"]):
            implied |= {"top_p": 1.0, "top_k": None}
        return super().overridden(**implied | overrides)


def _sampling_temperature(do_sample: bool | None, temperature: float) -> float:
    if do_sample is None:
        return temperature
    return (temperature or 1.0) if do_sample else 0.0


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
