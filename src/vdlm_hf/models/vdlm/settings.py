"""How a planner generates."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..generation import SamplingSettings
from ..vec2text.generation import MAX_BEAM_WIDTH
from .sampling import ORDERS

MOST_REVISIONS, MOST_SAMPLES = 256, 100_000


@dataclass(eq=False, repr=False, kw_only=True)
class VDLMGenerationConfig(SamplingSettings):
    """
    Args:
        num_steps: The most denoising steps in a pass. `None` fills at least one slot a step.
        order: Which slots come first: "confidence", "left_to_right" or "random".
        threshold: In confidence order, a step commits every span whose probability under the renderer is above this,
            and at least one.
        num_revisions: Further passes, each of which masks the least certain spans and fills them again.
        revision_fraction: The share of spans that such a pass masks.
        do_sample: True samples, at `temperature` or at 1 if that is 0. False never samples. `None` leaves it to
            `temperature`.
        temperature: 0 gives the likeliest text. Above 0, a renderer that reads its context samples its tokens, and a
            flow head samples each latent from noise of this scale.
        top_p, top_k: Sample only among the renderer's likeliest tokens: this share of the probability, or this many.
        max_new_tokens: The most renderer tokens in a whole text.
        num_return_sequences: Samples for each prompt. They are consecutive in the output.
        best_of: Where a text is doubtful, sample others, up to this many in all, and keep the one that is likeliest
            both forwards and backwards. It needs a renderer that reads its context, and does not apply while sampling.
        anchor: Render each span as it is committed, and show the planner that text's latent.
        render: If false, the renderer is never called and only latents come back.
        num_corrections: The most corrections of a span, by a renderer of latents alone.
        sequence_beam_width: Texts that the renderer tries for a span. One that reads its context keeps the likeliest,
            unless it samples; any other keeps the closest to the latent.
        seed: Fixes the samples and the random order. `None` draws from torch's global generator.
        batch_size: Prompts planned together, which bounds memory.
        output_trace: Return what happened at each step.
    """

    num_steps: int | None = None
    order: str = "confidence"
    threshold: float = 0.9
    num_revisions: int = 0
    revision_fraction: float = 0.25
    max_new_tokens: int | None = None
    num_return_sequences: int = 1
    best_of: int = 1
    anchor: bool = True
    render: bool = True
    num_corrections: int = 10
    sequence_beam_width: int = 1
    seed: int | None = None
    batch_size: int = 256
    output_trace: bool = False

    @property
    def is_random(self) -> bool:
        return self.sampling_temperature > 0 or self.order == "random"

    @property
    def rendering(self) -> dict[str, Any]:
        """Options of the renderer's `invert`. A predicted latent may have any norm."""
        return {
            "num_steps": self.num_corrections,
            "sequence_beam_width": self.sequence_beam_width,
            "check_scale": False,
        }

    def validate(self, *args: Any, **kwargs: Any) -> None:
        super().validate()
        self.require_sampling_for_filters()
        for name in ("num_steps", "max_new_tokens"):
            if getattr(self, name) is not None:
                self.require_integer(name, minimum=1)
        self.require_integer("num_revisions", 0, MOST_REVISIONS)
        self.require_integer("num_corrections", minimum=0)
        self.require_integer("sequence_beam_width", 0, MAX_BEAM_WIDTH)
        self.require_integer("best_of", 1, MAX_BEAM_WIDTH)
        self.require_integer("batch_size", minimum=1)
        self.require_integer("num_return_sequences", 1, MOST_SAMPLES)
        if not isinstance(self.threshold, Real) or not 0 <= self.threshold <= 1:
            raise ValueError(f"`threshold` is a probability, so it must be in 0..1, but is {self.threshold!r}.")
        if self.order not in ORDERS:
            raise ValueError(f"Unknown order {self.order!r}. Choose from: {', '.join(ORDERS)}.")
        if not 0 < self.revision_fraction <= 1:
            raise ValueError(f"`revision_fraction` must be above 0 and at most 1, but is {self.revision_fraction}.")
