"""What `SSMMDLM.generate` can be asked, saved as `generation_config.json`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from ..generation import SamplingSettings

ORDERS = ("ancestral", "confidence", "margin")


@dataclass(eq=False, repr=False, kw_only=True)
class SSMMDLMGenerationConfig(SamplingSettings):
    """
    Args:
        num_steps: The most denoising steps for each block, or without blocks for each window.
        order: "ancestral" reveals positions at random, as the model was trained; "confidence", the surest first;
            "margin", those whose two likeliest tokens are furthest apart.
        block_size: Finish the text in blocks of this many tokens, from left to right. Default: the model's own.
        threshold: Each step also reveals every token that is at least this likely.
        remasking: The chance, at each step, that a revealed token is masked again: ReMDM's η.
        use_cache: Keep a block diffusion model's keys and values. The tokens are the same either way.
        canvas_length: The most masks appended at once. More follow only if the text has not ended.
        chat: Treat a plain prompt as a user's turn.
        do_sample: False takes the likeliest tokens, and gives the same text at every call. True samples, at
            `temperature` or at 1 if that is 0. `None` leaves it to `temperature`.
        temperature: 0 takes the likeliest token.
        top_p: The token that takes the running total past it is dropped, unless it is the likeliest.
        top_k: Sample only among this many likeliest tokens.
        max_new_tokens: The most tokens that continue a prompt. Default for text: as many as fit the context.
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
    block_size: int | None = None
    threshold: float | None = None
    remasking: float = 0.0
    use_cache: bool = True
    canvas_length: int | None = None
    chat: bool = False

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        # Format 1 saved the length that the completions were trained at under this name alone.
        return super().from_dict({"canvas_length": config_dict.get("max_new_tokens") or None} | config_dict, **kwargs)

    def validate(self, *args: Any, **kwargs: Any) -> None:
        super().validate()
        # Format 1 checkpoints may have saved a `top_p` beside a temperature of 0.
        if self.do_sample is not None or self.top_k is not None:
            self.require_sampling_for_filters()
        self.require_integer("num_steps", 1)
        self.require_integer("batch_size", 1)
        self.require_integer("num_return_sequences", 1)
        for name, minimum in {
            "stride": 1,
            "max_new_tokens": 0,
            "seed": 0,
            "block_size": 1,
            "canvas_length": 1,
        }.items():
            if getattr(self, name) is not None:
                self.require_integer(name, minimum)
        if self.order not in ORDERS:
            raise ValueError(f"Unknown order {self.order!r}. Choose from: {', '.join(ORDERS)}.")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and 0 < self.threshold <= 1):
            raise ValueError(f"`threshold` must be above 0 and at most 1, but is {self.threshold!r}.")
        if not isinstance(self.remasking, Real) or not 0 <= self.remasking < 1:
            raise ValueError(f"`remasking` must be at least 0 and below 1, but is {self.remasking!r}.")
        if self.remasking and self.threshold is not None:
            raise ValueError(
                "`remasking` follows a fixed schedule, which `threshold` would cut short. Set one of them."
            )

    def overridden(self, **overrides: Any) -> Self:
        """A saved `threshold` or `remasking` gives way to a call that asks for the other."""
        implied: dict[str, Any] = {"threshold": None} if overrides.get("remasking") else {}
        implied |= {"remasking": 0.0} if overrides.get("threshold") else {}
        return super().overridden(**implied | overrides)
