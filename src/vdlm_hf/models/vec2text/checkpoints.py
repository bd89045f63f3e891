"""Read vec2text's checkpoints as data: JSON and tensors, never code or pickled objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from transformers.utils import cached_file

from ..generation import hub_options
from ..pretrained import UnreadableError, find_file, first_line, load_tokenizer, read_json, read_tensors

DEFAULT_SETTINGS = {
    "model_name_or_path": "t5-base",
    "embedder_model_name": "gtr_base",
    "embedder_model_api": None,
    "max_seq_length": 128,
    "embeddings_from_layer_n": None,
    "corrector_ignore_hypothesis_embedding": False,
}
UNSUPPORTED_SETTINGS = ("use_lora", "embedder_fake_with_zeros")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def reading(what: str, remedy: str) -> Iterator[None]:
    """Report a missing or damaged file as bad input."""
    try:
        yield
    except (OSError, UnreadableError) as error:
        raise ValueError(f"Cannot read {what}: {first_line(error)}. {remedy}") from error


def read_weights(source: str, **options: Any) -> dict[str, torch.Tensor]:
    """A folder's or a Hub repository's tensors, whole or sharded."""
    with reading(f"the weights of {source}", "Copy or download them again."):
        for name in WEIGHT_FILES:
            if path := find_file(source, name, **options):
                return read_tensors(path)
            if index := find_file(source, f"{name}.index.json", **options):
                shards = sorted(set(read_json(index)["weight_map"].values()))
                paths = [cached_file(source, shard, **options) for shard in shards]
                return {key: tensor for path in paths for key, tensor in read_tensors(path).items()}
    raise ValueError(f"{source} holds neither {' nor '.join(WEIGHT_FILES)}, whole or sharded. Copy it again.")


def read_tokenizer(source: str, subfolder: str = "") -> Any:
    """The tokenizer as transformers 4.44 loads it: unless told otherwise, decoding turns "it 's" into "it's"."""
    path = find_file(source, "tokenizer_config.json", subfolder=subfolder)
    clean_up = (read_json(path) if path else {}).get("clean_up_tokenization_spaces", True)
    return load_tokenizer(source, subfolder=subfolder, clean_up_tokenization_spaces=clean_up)


def under(prefix: str, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


@dataclass
class Checkpoint:
    """Half of a pair. Its weights are read when the pair is converted, and changes to `config` count until then."""

    role: ClassVar[str]

    source: str
    config: SimpleNamespace
    hub_options: dict[str, Any]

    @classmethod
    def from_pretrained(cls, source: str | Path, **kwargs: Any) -> Self:
        """As in transformers, keywords say where files come from, or override the config."""
        source, options = str(source), hub_options(kwargs)
        with reading(f"the {cls.role} {source}", "Give its folder or Hub id."):
            if (path := cached_file(source, "config.json", **options)) is None:
                raise FileNotFoundError("It has no config.json.")
            settings = DEFAULT_SETTINGS | read_json(path) | {k: v for k, v in kwargs.items() if k not in options}
        if (found := settings.get("architectures") or [cls.__name__]) != [cls.__name__]:
            raise ValueError(
                f"{source} holds a {found[0]}, but the {cls.role} must be a {cls.__name__}. Give vec2text's "
                "hypothesizer first and its corrector second. A converted model loads with from_pretrained."
            )
        if unsupported := [name for name in UNSUPPORTED_SETTINGS if settings.get(name)]:
            raise ValueError(f"{source} was trained with {unsupported[0]}, which cannot be converted. Use another.")
        return cls(source, SimpleNamespace(**settings), options)

    def resolve(self, reference: str) -> str:
        """The folder that `reference` names inside or beside this checkpoint, if there is one."""
        folder = Path(self.source).absolute()
        places = (folder / reference, folder.parent / reference) if folder.is_dir() else ()
        return next((str(place) for place in places if place.is_dir()), reference)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Accepted from code written for vec2text. `load_corrector` places the model, in evaluation mode."""
        return self

    eval = cuda = cpu = to


class InversionModel(Checkpoint):
    role = "hypothesizer"


class CorrectorEncoderModel(Checkpoint):
    role = "corrector"
