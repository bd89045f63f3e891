"""What `SSMMDLM.generate` can be asked, saved as `generation_config.json`."""

from dataclasses import dataclass
from typing import Any

from ..generation import SamplingSettings

ORDERS = ("ancestral", "confidence")


@dataclass(eq=False, repr=False, kw_only=True)
class SSMMDLMGenerationConfig(SamplingSettings):
    """
    Args:
        num_steps: Denoising steps for each window.
        order: "ancestral" reveals positions at random, as the model was trained; "confidence", the surest first.
        do_sample: False takes the likeliest tokens, and gives the same text at every call. True samples, at
            `temperature` or at 1 if that is 0. `None` leaves it to `temperature`.
        temperature: 0 takes the likeliest token.
        top_p: The token that takes the running total past it is dropped, unless it is the likeliest.
        top_k: Sample only among this many likeliest tokens.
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
    max_new_tokens: int | None = None
    stride: int | None = None
    num_return_sequences: int = 1
    seed: int | None = None
    batch_size: int = 32
    return_trace: bool = False

    def validate(self, *args: Any, **kwargs: Any) -> None:
        super().validate()
        # Format 1 checkpoints may have saved a `top_p` beside a temperature of 0.
        if self.do_sample is not None or self.top_k is not None:
            self.require_sampling_for_filters()
        self.require_integer("num_steps", 1)
        self.require_integer("batch_size", 1)
        self.require_integer("num_return_sequences", 1)
        for name, minimum in {"stride": 1, "max_new_tokens": 0, "seed": 0}.items():
            if getattr(self, name) is not None:
                self.require_integer(name, minimum)
        if self.order not in ORDERS:
            raise ValueError(f"Unknown order {self.order!r}. Choose from: {', '.join(ORDERS)}.")
