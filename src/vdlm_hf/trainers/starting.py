"""The model that a run starts from: a checkpoint, or new parts sized for the data."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel
from transformers.utils import find_adapter_config_file

from ..data.cache import CachedRows, Encoding
from ..data.examples import Example
from ..models.encoder import DEFAULT_ENCODER, SpanEncoder
from ..models.loading import load_config
from ..models.vdlm import VDLMConfig
from ..models.vec2text import Vec2TextConfig
from ..options import given
from .adapters import load_merged
from .options import EncoderOptions

FIT_CHUNK = 8192
# What training may change in a config, besides the vocabulary.
GROWING_SETTINGS = (
    *("model_type", "num_slots", "separators", "max_prompt_tokens", "flow_head"),
    *("max_text_tokens", "corrector_is_trained", "reads_context"),
)


def load_if_ours(model: Any, options: EncoderOptions) -> Any:
    """A model of ours for its name or folder. Anything else, such as a pretrained part's name, is returned as is."""
    if not isinstance(model, str | Path):
        return model
    if find_adapter_config_file(str(model)):
        return load_merged(str(model), partial(load_if_ours, options=options))
    if not isinstance(load_config(str(model)), VDLMConfig | Vec2TextConfig):
        return str(model)
    placement = {"encoder_dtype": options.encoder_dtype, "encoder_device": options.encoder_device}
    return AutoModel.from_pretrained(model, dtype="float32", **placement)


def is_as_saved(model: Any) -> bool:
    """Whether the model came from a checkpoint whose tensors have its shapes and whose settings it still has."""
    if not model.name_or_path:
        return False
    saved = AutoConfig.from_pretrained(model.name_or_path, trust_remote_code=False)
    sizes = [getattr(getattr(c, "corrector_config", None), "vocab_size", None) for c in (saved, model.config)]
    same = (getattr(saved, name, None) == getattr(model.config, name, None) for name in GROWING_SETTINGS)
    has_same_space = saved.encoder_config.fingerprint == model.encoder.config.fingerprint
    return sizes[0] == sizes[1] and has_same_space and all(same)


def new_encoder(options: EncoderOptions, source: str | None = None) -> SpanEncoder:
    if source and options.encoder not in (None, source):
        raise ValueError(f"Two encoders were named, {source} and {options.encoder}. Name one.")
    return SpanEncoder.from_backbone(
        source or options.encoder or DEFAULT_ENCODER,
        pooling=options.pooling,
        revision=options.encoder_revision,
        stored=options.store_encoder,
        dtype=options.encoder_dtype,
        device=options.encoder_device,
    )


def refuse_conflicts(options: object, actual: dict[str, Any]) -> None:
    """An option that shapes a new model cannot change an existing one, and must not be ignored."""
    for name, value in given(options, *actual).items():
        if value != actual[name]:
            raise ValueError(
                f"`{name}` is {value!r}, but the model to continue from has {actual[name]!r}. "
                "Leave the option out, or start a new model."
            )


def refuse_another_encoder(options: EncoderOptions, encoder: SpanEncoder) -> None:
    config = encoder.config
    fitted = {"latent_size": config.latent_size or 0} if config.fingerprint else {}
    refuse_conflicts(options, {"pooling": config.pooling, "store_encoder": config.stored, **fitted})
    source = options.encoder or config.source
    named_another = source != config.source or options.encoder_revision not in (None, config.revision)
    if named_another and new_encoder(options, source).config.backbone_fingerprint != config.backbone_fingerprint:
        raise ValueError(
            f"The model to continue from was made for another encoder ({config.source or 'a local one'}) than "
            f"{source}. Leave `encoder` and `encoder_revision` out, or start a new model."
        )


def span_bounds(options: EncoderOptions, config: Any) -> tuple[int, int]:
    """The options' bounds, or else those with which a planner was trained."""
    config = config if isinstance(config, VDLMConfig) else VDLMConfig
    return options.min_span_chars or config.min_span_chars, options.max_span_chars or config.max_span_chars


def damped_occurrences(examples: Iterable[Example]) -> list[int]:
    """Indices into the distinct spans, each repeated by the square root of its count.

    Common spans, such as answers, then count for more without drowning the rare ones.
    """
    counts = Counter(span for example in examples for span in example.target.spans)
    return [index for index, count in enumerate(counts.values()) for _ in range(math.isqrt(count))]


def fit_latent_space(encoder: SpanEncoder, embeddings: CachedRows, occurrences: list[int], size: int | None) -> None:
    chunks = (embeddings.stack(occurrences[i : i + FIT_CHUNK]) for i in range(0, len(occurrences), FIT_CHUNK))
    encoder.fit_projection(chunks, size or None)


def make_room_for(spans: list[str], encoder: SpanEncoder, cache: Encoding) -> None:
    if encoder.projection is not None:
        encoder.make_room(cache.spans(spans).stack(range(0, len(spans), len(spans) // FIT_CHUNK + 1)))
