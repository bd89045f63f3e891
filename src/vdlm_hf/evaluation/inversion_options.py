"""What `--task inversion` can be asked besides the options of every task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..models.inversion.quantization import QUANTIZATIONS
from ..options import option, refuse_unused

SWEEP_NOISE_LEVELS, SWEEP_QUANTIZATIONS = (0.1, 0.3, 1.0), ("int8", "binary")


class Defence(NamedTuple):
    noise: float = 0.0
    quantization: str | None = None

    @property
    def name(self) -> str:
        return self.quantization or f"noise {self.noise:g}"


@dataclass(kw_only=True)
class InversionOptions:
    encoder: str | Path | None = option(None, "Invert by search alone, against this encoder, in place of a model.")
    prefix: str = option("", "With --encoder: what was put before each text, such as 'query: '.")
    pooling: str | None = option(None, "With --encoder: mean, cls, lasttoken, ... Default: the encoder's own.")
    embeddings: str | Path | None = option(None, "A file of the rows' stored vectors. Default: an `embedding` column.")
    tensor: str | None = option(None, "Which tensor or column of that file, if it has several.")
    ranges: str | Path | None = option(None, "For int8 vectors: a file with their ranges or calibration embeddings.")
    sweep: bool = option(False, "Also invert after noise of 0.1, 0.3 and 1, and after int8 and binary quantisation.")
    noise_levels: str | Sequence[float] | None = option(None, "Other noise lengths, as in 0.05,0.2. 1 is a vector's.")
    quantizations: str | Sequence[str] | None = option(None, f"Other precisions, of {','.join(QUANTIZATIONS)}.")

    def __post_init__(self) -> None:
        if self.encoder is None:
            refuse_unused(self, ["prefix", "pooling"], "a model has its own encoder")
        if self.embeddings is None:
            refuse_unused(self, ["tensor"], "--embeddings is not given")
        self.defences()

    def defences(self) -> list[Defence]:
        levels = _items(self.noise_levels, SWEEP_NOISE_LEVELS if self.sweep else ())
        names = _items(self.quantizations, SWEEP_QUANTIZATIONS if self.sweep else ())
        if unknown := [name for name in names if name not in QUANTIZATIONS]:
            raise ValueError(f"Unknown quantization {unknown[0]!r}. Choose from: {', '.join(QUANTIZATIONS)}.")
        noisy = [Defence(level) for level in sorted(set(map(_noise_level, levels)))]
        return noisy + [Defence(quantization=name) for name in QUANTIZATIONS if name in names]


def _items(given: str | Sequence[object] | None, default: Sequence[object]) -> list[str]:
    items = given.split(",") if isinstance(given, str) else default if given is None else given
    return [text for item in items if (text := str(item).strip())]


def _noise_level(text: str) -> float:
    try:
        level = float(text)
    except ValueError:
        level = math.nan
    if not 0 <= level < math.inf:
        raise ValueError(f"`noise_levels` must be numbers of at least 0, as in 0.05,0.2, but one is {text!r}.")
    return level
