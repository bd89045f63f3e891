"""What `SSMMDLM.generate` can be asked, saved as `generation_config.json`."""

from dataclasses import dataclass
from typing import Any

from ..generation import GenerationSettings

ORDERS = ("ancestral", "confidence")


@dataclass(eq=False, repr=False, kw_only=True)
class SSMMDLMGenerationConfig(GenerationSettings):
    """
    Args:
        num_steps: Denoising steps for each window.
        order: "ancestral" reveals positions at random, as the model was trained; "confidence", the surest first.
        temperature: 0 takes the likeliest token.
        top_p: The token that takes the running total past it is dropped, unless it is the likeliest.
        max_new_tokens: How many tokens continue a prompt. Default for text: as many as fit the context.
        stride: New tokens in each further window, for output beyond the context. Default: half the context.
        num_return_sequences: Samples for each input row.
        seed: Makes the call repeatable without touching the global random state.
        batch_size: The most rows denoised together, which bounds memory.
        return_trace: Also return the batch after every step.
    """

    num_steps: int = 256
    order: str = "ancestral"
    temperature: float = 1.0
    top_p: float = 1.0
    max_new_tokens: int | None = None
    stride: int | None = None
    num_return_sequences: int = 1
    seed: int | None = None
    batch_size: int = 32
    return_trace: bool = False

    def validate(self, *args: Any, **kwargs: Any) -> None:
        self.require_integer("num_steps", 1)
        self.require_integer("batch_size", 1)
        self.require_integer("num_return_sequences", 1)
        for name, minimum in {"stride": 1, "max_new_tokens": 0, "seed": 0}.items():
            if getattr(self, name) is not None:
                self.require_integer(name, minimum)
        if self.order not in ORDERS:
            raise ValueError(f"Unknown order {self.order!r}. Choose from: {', '.join(ORDERS)}.")
        if not 0 <= self.temperature < float("inf"):
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
