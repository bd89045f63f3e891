"""Sizes and feedback settings of `SSMMDLM`."""

from typing import Any

from ..base import VersionedConfig

FEEDBACK_KINDS = ("none", "lerp", "slerp", "lerp_renorm", "slerp_euclid_mean")
SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "conditioning_size",
    "max_position_embeddings",
    "feedback_top_k",
)


class SSMMDLMConfig(VersionedConfig):
    """The defaults are the public 169M-parameter MDLM, with SLERP feedback and a learned λ.

    Args:
        vocab_size: Counts the mask token.
        mask_token_id: Defaults to the last id.
        time_conditioning: Whether the network sees the noise level. Without it, it sees a level of zero.
        feedback: How the previous prediction is mixed into a mask's embedding; one of `FEEDBACK_KINDS`.
        feedback_lambda: The prediction's fixed share of the mix. `None` learns it from the prediction's entropy.
        feedback_min_time, feedback_max_time: The band of diffusion times that get feedback.
        converted_from: The source and choice of weights, for a model made by `from_mdlm`.
    """

    model_type = "ssm_mdlm"

    vocab_size: int = 50258
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    conditioning_size: int = 128
    max_position_embeddings: int = 1024
    dropout: float | int = 0.1
    time_conditioning: bool = False
    mask_token_id: int = -1
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    feedback: str = "slerp"
    feedback_lambda: float | int | None = None
    feedback_top_k: int = 3
    karcher_iterations: int = 3
    feedback_min_time: float | int = 0.2
    feedback_max_time: float | int = 0.8
    converted_from: dict[str, Any] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.mask_token_id == -1:
            self.mask_token_id = self.vocab_size - 1
        self.check()
        super().__post_init__(**kwargs)

    def check(self) -> None:
        """Raise `ValueError` for settings that cannot work."""
        for name in SIZES:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of twice num_attention_heads "
                f"({self.num_attention_heads}): rotary positions need heads of even width."
            )
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise ValueError(f"mask_token_id ({self.mask_token_id}) must be below vocab_size ({self.vocab_size}).")
        if self.feedback not in FEEDBACK_KINDS:
            raise ValueError(f"Unknown feedback {self.feedback!r}. Choose from: {', '.join(FEEDBACK_KINDS)}.")
        if self.feedback_lambda is not None and not 0 <= self.feedback_lambda <= 1:
            raise ValueError(f"feedback_lambda must be in 0..1, or None to learn it, not {self.feedback_lambda}.")
        if self.feedback_top_k >= self.vocab_size:
            raise ValueError(f"feedback_top_k ({self.feedback_top_k}) must be below vocab_size ({self.vocab_size}).")
        if not 0 <= self.feedback_min_time <= self.feedback_max_time <= 1:
            raise ValueError("The feedback band needs 0 <= feedback_min_time <= feedback_max_time <= 1.")

    @property
    def learns_lambda(self) -> bool:
        return self.feedback != "none" and self.feedback_lambda is None

    def feeds_back_at(self, time: Any) -> Any:
        """Whether a time, or each of a tensor of times, gets feedback."""
        return (time >= self.feedback_min_time) & (time <= self.feedback_max_time) & (self.feedback != "none")


def parse_lambda(flag: str | float | None) -> dict[str, float | None]:
    """The config override for a `--feedback_lambda` flag: a number, "learned", or None if it was not given."""
    if flag is None:
        return {}
    try:
        return {"feedback_lambda": None if flag == "learned" else float(flag)}
    except ValueError:
        raise ValueError(f"feedback_lambda must be a number in 0..1 or `learned`, not {flag!r}.") from None
