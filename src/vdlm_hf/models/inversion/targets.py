"""Stored vectors as targets: the floats to aim at, and whether an embedding would be stored the same."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from ..encoder import SpanEncoder
from .checks import Vectors, as_rows, checked_vectors, embedder_name, holds_codes
from .oracle import Oracle
from .quantization import LEVELS, grid, quantize, ranges_of, sign_bits, unsigned

# In 1 - cosine. Nothing is closer than this, short of rounding error.
EXACT_GAP = 1e-6
# To estimate int8's ranges from: rows whose texts must be found too, and rows whose texts are known.
FEWEST_ROWS_FOR_RANGES, FEWEST_KNOWN_ROWS = 16, 4
LEAST_SHARE_NEARER = 0.8
TYPICAL_TEXTS, TYPICAL_TOKENS = 256, 10


class Moments(NamedTuple):
    """Each dimension's mean and standard deviation over an encoder's embeddings."""

    mean: torch.Tensor
    spread: torch.Tensor

    @classmethod
    def of(cls, encoder: SpanEncoder) -> "Moments":
        """Those of the data that a full projection was fitted on, or else of random texts."""
        if encoder.projection is not None and encoder.config.latent_size == encoder.config.embedding_size:
            matrix = encoder.projection.matrix.cpu().double()
            return cls(encoder.projection.mean.cpu().float(), torch.linalg.inv(matrix).norm(dim=0).float())
        if encoder.config.api:
            raise ValueError("Restoring these vectors takes a local encoder. Give floats, or int8 with its `ranges`.")
        oracle = Oracle(encoder)
        length, rng = min(TYPICAL_TOKENS, oracle.capacity), np.random.default_rng(0)
        spread, mean = torch.std_mean(oracle(oracle.vocabulary.random_texts(TYPICAL_TEXTS, length, rng)), 0)
        return cls(mean, spread)

    def given_signs(self, bits: torch.Tensor) -> torch.Tensor:
        """The mean of a normal distribution that is cut at 0."""
        signs, spread = 2.0 * bits - 1, self.spread.clamp(min=1e-12)
        margins = (signs * self.mean / spread).clamp(-6, 6)
        ratios = (-margins.square() / 2 - torch.special.log_ndtr(margins)).exp() / (2 * torch.pi) ** 0.5
        return self.mean + signs * spread * ratios


class Targets:
    """Vectors of floats, on the CPU. A match is a matter of direction, to within `gap` of a cosine of 1."""

    is_quantized = False

    def __init__(self, vectors: torch.Tensor, gap: float = EXACT_GAP) -> None:
        self.vectors, self.gap = vectors, gap

    def __len__(self) -> int:
        return len(self.vectors)

    def matches(self, rows: Sequence[int], embeddings: torch.Tensor) -> torch.Tensor:
        """Whether each embedding is that of its row."""
        return (F.normalize(embeddings) - F.normalize(self.vectors[rows])).square().sum(1) <= 2 * self.gap

    def learn(self, rows: Sequence[int], embeddings: torch.Tensor) -> None:
        """Take note of the best `embeddings` that have been found for `rows`. `vectors` may change."""


class SignTargets(Targets):
    is_quantized = True

    def __init__(self, bits: torch.Tensor, moments: Moments) -> None:
        super().__init__(moments.given_signs(bits))
        self.bits = bits

    def matches(self, rows: Sequence[int], embeddings: torch.Tensor) -> torch.Tensor:
        # Rounding decides the sign of a number that is all but zero.
        is_tiny = embeddings.abs() < 1e-4 * embeddings.abs().mean(1, keepdim=True)
        return (((embeddings > 0) == self.bits[rows]) | is_tiny).all(1)


class ByteTargets(Targets):
    """`levels` run from 0 to 255, over known `ranges`."""

    is_quantized = True

    def __init__(self, levels: torch.Tensor, ranges: torch.Tensor) -> None:
        self.levels, (self.low, self.step) = levels, grid(ranges)
        super().__init__(self.low + (levels + 0.5) * self.step)

    def matches(self, rows: Sequence[int], embeddings: torch.Tensor) -> torch.Tensor:
        levels = self.levels[rows].float()
        errors = ((embeddings - self.low) / self.step).clamp(0, LEVELS + 1) - levels - 0.5
        # Before version 6, sentence-transformers rounded int8 toward zero instead of down.
        older = (errors + (levels < 128) + 0.5 * (levels == 128)).abs() - 0.5 * (levels == 128)
        return (errors.abs().amax(1) < 0.55) | (older.amax(1) < 0.55)


class UncalibratedTargets(Targets):
    """Levels whose ranges were not kept. Those are fitted to the embeddings of the texts found so far.

    Each row is restored by a fit to the other rows, so that no text can make itself match.
    """

    is_quantized = True
    # In levels squared. Rounding alone gives 1/12.
    MOST_ERROR = 0.4

    def __init__(self, levels: torch.Tensor, moments: Moments) -> None:
        self.levels = levels.float()
        spread, mean = torch.std_mean(self.levels, 0)
        self.step = moments.spread / spread.clamp(min=1)
        super().__init__(moments.mean + (self.levels - mean) * self.step)
        self._found: dict[int, torch.Tensor] = {}

    def matches(self, rows: Sequence[int], embeddings: torch.Tensor) -> torch.Tensor:
        return self._errors(rows, embeddings) < self.MOST_ERROR

    def _errors(self, rows: Sequence[int], embeddings: torch.Tensor) -> torch.Tensor:
        # The outermost levels also hold what lay beyond the ranges.
        inside = (self.levels[rows] > 0) & (self.levels[rows] < LEVELS)
        squares = ((embeddings - self.vectors[rows]) / self.step.clamp(min=1e-12)).square()
        return (squares * inside).sum(1).div(inside.sum(1)).nan_to_num(torch.inf)

    def learn(self, rows: Sequence[int], embeddings: torch.Tensor) -> None:
        self._found.update(zip(rows, embeddings, strict=True))
        if len(known := list(self._found)) < min(FEWEST_ROWS_FOR_RANGES, len(self)):
            return
        found = torch.stack(list(self._found.values()))
        errors = self._errors(known, found).clamp(0.1, 1e12)
        x, y = self.levels[known].double(), found.double()
        weights = errors.double().reciprocal()[:, None] * torch.where((x > 0) & (x < LEVELS), 1.0, 1e-6)
        terms = weights * torch.stack([torch.ones_like(x), x, y, x * x, y * y])
        self.step, mean = _line(terms.sum(1))
        self.vectors = mean + self.step * self.levels
        steps, means = _line(terms.sum(1, keepdim=True) - terms)
        self.vectors[known] = means + steps * self.levels[known]
        # The closest rows decide the fit, so others are forgotten and a round's cost stays flat.
        self._found = {known[i]: found[i] for i in errors.argsort()[:512].tolist()}


def _line(sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The slope and intercept that match y's mean and variance, from weighted sums of 1, x, y, x² and y².

    Least squares would flatten the slope while the texts are still poor.
    """
    x, y, xx, yy = sums[1:] / sums[0]
    slope = ((yy - y * y).clamp(min=0) / (xx - x * x).clamp(min=1e-2)).sqrt()
    return slope.float(), (y - slope * x).float()


def stored_targets(
    vectors: Vectors,
    encoder: SpanEncoder,
    ranges: Vectors | None,
    latents: bool = False,
    fewest: int = FEWEST_ROWS_FOR_RANGES,
) -> Targets:
    """Floats, int8 or uint8, or packed sign bits. The type and the width tell which."""
    size = encoder.config.output_size if latents else encoder.config.embedding_size
    rows = as_rows(vectors, size).detach().cpu()
    if holds_codes(rows):
        rows = _as_bytes(rows, size)
    elif not rows.numel():
        rows = rows.float()
    is_packed = not rows.is_floating_point() and rows.shape[1:] == (-(-size // 8),)
    if ranges is not None and (rows.is_floating_point() or is_packed):
        raise ValueError("`ranges` are for int8 and uint8 vectors, and these are not. Leave them out.")
    if rows.is_floating_point():
        return Targets(checked_vectors(rows, encoder, size=size).cpu(), _gap(rows.dtype, encoder))
    if is_packed:
        return SignTargets(sign_bits(rows, size), Moments.of(encoder))
    if rows.shape[1:] != (size,):
        raise ValueError(
            f"Expected {size} int8 numbers or {-(-size // 8)} bytes of sign bits a row, as {embedder_name(encoder)} "
            f"gives, but got shape {tuple(rows.shape)}."
        )
    if ranges is not None:
        return ByteTargets(unsigned(rows), ranges_of(_checked_calibration(ranges, encoder, size)))
    if len(rows.unique(dim=0)) < fewest:
        raise ValueError(
            f"int8 vectors do not hold their own scale, and estimating it takes {fewest} distinct "
            "rows that were quantised together. Give more rows, or the `ranges` that they were quantised with."
        )
    return UncalibratedTargets(unsigned(rows), Moments.of(encoder))


def targets_of_texts(
    vectors: Vectors, embeddings: torch.Tensor, encoder: SpanEncoder, ranges: Vectors | None = None
) -> Targets:
    """`stored_targets` for texts whose own `embeddings` are known. Vectors that are not those texts' are refused."""
    targets = stored_targets(vectors, encoder, ranges, fewest=FEWEST_KNOWN_ROWS)
    if len(targets) != len(embeddings):
        raise ValueError(f"There are {len(targets)} vectors for {len(embeddings)} texts. Give one each, in order.")
    stored, own = (F.normalize(rows) for rows in (targets.vectors, embeddings.cpu()))
    others = own.roll(len(own) // 2, 0)
    margins = torch.linalg.vecdot(stored, own - others)[(own - others).norm(dim=1) > 1e-3]
    if len(margins) >= FEWEST_KNOWN_ROWS and (margins > 0).float().mean() < LEAST_SHARE_NEARER:
        raise ValueError(
            f"The stored vectors are hardly nearer to their own texts than to others, by {embedder_name(encoder)}. "
            "Name the encoder that made them with --encoder, and keep the vectors in the order of the texts."
        )
    targets.learn(range(len(targets)), embeddings.cpu())
    return targets


def _gap(dtype: torch.dtype, encoder: SpanEncoder) -> float:
    """Wider where the vectors were stored in bfloat16, or where the encoder computes in half precision."""
    computed = torch.finfo(torch.float32 if encoder.config.api else encoder.backbone.dtype).eps
    return max(EXACT_GAP, 0.1 * torch.finfo(dtype).eps ** 2, 2 * computed**2)


def _as_bytes(rows: torch.Tensor, size: int) -> torch.Tensor:
    """JSON and vector stores lose the type, which the range of the numbers then shows."""
    low, high = map(int, rows.float().aminmax())
    if -1 <= low <= high <= 1 and rows.shape[1:] == (size,):
        return quantize(rows.float(), "binary")
    if rows.dtype in (torch.int8, torch.uint8):
        return rows
    if -128 <= low < 0 and high <= 127:
        return rows.to(torch.int8)
    if low >= 0 and 127 < high <= 255:
        return rows.to(torch.uint8)
    raise ValueError(f"The embeddings are whole numbers from {low} to {high}. Give floats, int8, uint8 or sign bits.")


def _checked_calibration(ranges: Vectors, encoder: SpanEncoder, size: int) -> torch.Tensor:
    if len(rows := checked_vectors(ranges, encoder, "range", size).cpu()) < 2:
        raise ValueError("`ranges` must be two rows, the lowest and highest values, or the calibration embeddings.")
    return rows
