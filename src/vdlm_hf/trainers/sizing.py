"""Default sizes and run lengths, from the amount of data and the hardware.

None depends on a clock, so a run gives the same model on a busy machine, or when resumed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..data.examples import Example
from ..models.attention import HEAD_SIZE
from ..options import given
from .options import PlannerOptions, RendererOptions

MAX_DEFAULT_SLOTS = 32
# Spans that are merged to fit the slots should stay about this short, well within an encoder's window.
MERGED_SPAN_CHARS = 240
REFERENCE_BATCH_SIZE = 64
MOST_CPU_STEPS = 3500
# For a renderer that reads its context. On a CPU, short rows get more steps, up to this many characters in all.
LEAST_CONTEXT_STEPS, CPU_CONTEXT_STEPS, CPU_CONTEXT_CHARACTERS = 1400, 4000, 2e7


class Size(NamedTuple):
    up_to: float
    width: int
    layers: int


# By distinct spans: how much there is to say. A CPU stops at the second size.
PLANNER_SIZES = (Size(5e3, 192, 3), Size(2e5, 256, 3), Size(2e6, 512, 6), Size(math.inf, 1024, 12))
RENDERER_SIZES = (Size(5e3, 128, 2), Size(2e5, 256, 2), Size(2e6, 512, 4), Size(math.inf, 768, 8))


def _size(sizes: tuple[Size, ...], spans: int, device: torch.device) -> Size:
    allowed = sizes[:2] if device.type == "cpu" else sizes
    return next((size for size in allowed if spans <= size.up_to), allowed[-1])


def planner_shape(options: PlannerOptions, spans: int, device: torch.device) -> dict[str, Any]:
    size = _size(PLANNER_SIZES, spans, device)
    width = options.hidden_size or size.width
    heads = options.num_attention_heads or max(1, width // HEAD_SIZE)
    return {
        "hidden_size": width,
        "num_hidden_layers": size.layers,
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": next(count for count in range(math.ceil(heads / 4), heads + 1) if heads % count == 0),
    } | given(options, *PLANNER_SHAPE_OPTIONS)


PLANNER_SHAPE_OPTIONS = (
    "hidden_size",
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_prompt_layers",
)


def renderer_shape(options: RendererOptions, spans: int, device: torch.device, in_context: bool) -> dict[str, int]:
    # A span that is copied or computed is new without being more to learn, and on a CPU more steps beat more width.
    size = RENDERER_SIZES[0] if in_context and device.type == "cpu" else _size(RENDERER_SIZES, spans, device)
    return {
        "hidden_size": options.renderer_hidden_size or size.width,
        "num_layers": options.renderer_num_layers or size.layers,
        "vocab_size": options.renderer_vocab_size or size.width**2 // 32 + 512,
    }


def slots_for(examples: Sequence[Example]) -> int:
    """Enough for every target, or for 99% of them when a few are far longer: every slot costs time in every row."""
    counts = sorted(len(example.target.spans) for example in examples)
    usual = counts[math.ceil(0.99 * len(counts)) - 1]
    longest = max((len(str(example.target)) for example in examples if example.prompt is not None), default=0)
    enough = counts[-1] if counts[-1] <= max(8, 1.5 * usual) else max(usual, 2 + longest // MERGED_SPAN_CHARS)
    return min(enough, counts[-1], MAX_DEFAULT_SLOTS)


def default_steps(examples: int, global_batch_size: int, device: torch.device) -> int:
    """Many epochs for little data and few for much, but never less than two."""
    steps = 30 * math.sqrt(examples * REFERENCE_BATCH_SIZE / global_batch_size)
    steps = min(steps, MOST_CPU_STEPS) if device.type == "cpu" else steps
    return round(max(steps, 400, 2 * examples / global_batch_size))


def context_steps(
    rows: int, mean_characters: float, global_batch_size: int, device: torch.device, is_pretrained: bool
) -> int:
    """As `default_steps`, for a renderer that reads its context. A pretrained one is slower, and has less to learn."""
    steps, epoch = 30 * math.sqrt(rows * REFERENCE_BATCH_SIZE / global_batch_size), rows / global_batch_size
    if device.type == "cpu" and is_pretrained:
        return round(max(epoch, 400))
    if device.type == "cpu":
        steps = min(steps, max(CPU_CONTEXT_STEPS, CPU_CONTEXT_CHARACTERS / mean_characters / global_batch_size))
    return round(max(steps, LEAST_CONTEXT_STEPS, 2 * epoch))
