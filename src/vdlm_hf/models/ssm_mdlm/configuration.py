"""The backbone, blocks and feedback of `SSMMDLM`."""

from dataclasses import fields
from typing import Any

from ..base import VersionedConfig
from ..generation import HUB_OPTIONS

BACKBONE_KINDS = ("dit", "masked", "causal")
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
        converted_from: The source and choice of weights, for a model made by `from_mdlm` or `from_backbone`.
        block_size: Block diffusion: a token sees its own block of this many tokens, and the finished ones before it.
        prompt_in_blocks: With `block_size`, whether the prompt is read in blocks too, or else as one.
        right_shift_logits: Each token is predicted at the position before it, as a causal LM was trained to.
        uses_chat_template: Conversations go through the tokenizer's chat template. Format 1 models never did that.
        convolution_reach: The DiT first mixes each embedding with this many on either side. MDLM has none.
        backbone_kind: MDLM's "dit", or a pretrained "masked" or "causal" LM. With those, the sizes only describe it.
        backbone_config: That LM's own config.
        backbone_code: Its "module.Class", if it has code of its own.
        separable_head: Whether its output layer can run apart from the rest, on the positions that need it.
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
    block_size: int | None = None
    prompt_in_blocks: bool = False
    right_shift_logits: bool = False
    uses_chat_template: bool = True
    convolution_reach: int = 0
    backbone_kind: str = "dit"
    backbone_config: dict[str, Any] | None = None
    backbone_code: str | None = None
    separable_head: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version == 1:
            self.uses_chat_template = False
        if self.mask_token_id == -1:
            self.mask_token_id = self.vocab_size - 1
        self.check()
        super().__post_init__(**kwargs)

    def check(self) -> None:
        """Raise `ValueError` for settings that cannot work."""
        for name in SIZES:
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.backbone_kind not in BACKBONE_KINDS or self.is_pretrained != bool(self.backbone_config):
            raise ValueError("backbone_kind and backbone_config do not agree. SSMMDLM.from_backbone sets both.")
        if self.block_size is not None and self.block_size < 1:
            raise ValueError(f"block_size must be at least 1, or None for no blocks, not {self.block_size}.")
        if self.convolution_reach < 0 or (self.convolution_reach and self.is_pretrained):
            raise ValueError("convolution_reach must be at least 0, and is for the DiT alone.")
        if self.time_conditioning and (self.is_pretrained or self.block_size):
            raise ValueError("time_conditioning is for the DiT without block_size. Leave it out.")
        if not self.is_pretrained and self.hidden_size % (2 * self.num_attention_heads):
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
    def is_pretrained(self) -> bool:
        return self.backbone_kind != "dit"

    @property
    def keeps_first_token(self) -> bool:
        """Whether a row's opening token is always given. MDLM masks it like any other."""
        return self.is_pretrained or self.right_shift_logits or self.block_size is not None

    @property
    def learns_lambda(self) -> bool:
        return self.feedback != "none" and self.feedback_lambda is None

    def feeds_back_at(self, time: Any) -> Any:
        """Whether a time, or each of a tensor of times, gets feedback."""
        return (time >= self.feedback_min_time) & (time <= self.feedback_max_time) & (self.feedback != "none")


def config_overrides(options: dict[str, Any]) -> dict[str, Any]:
    """The config fields among a loader's options. Anything else must be a Hub option."""
    overrides = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    if unknown := sorted(set(overrides) - {field.name for field in fields(SSMMDLMConfig)}):
        raise ValueError(f"Unknown option {', '.join(unknown)}. See the fields of SSMMDLMConfig.")
    return overrides


def parse_lambda(flag: str | float | None) -> dict[str, float | None]:
    """The config override for a `--feedback_lambda` flag: a number, "learned", or None if it was not given."""
    if flag is None:
        return {}
    try:
        return {"feedback_lambda": None if flag == "learned" else float(flag)}
    except ValueError:
        raise ValueError(f"feedback_lambda must be a number in 0..1 or `learned`, not {flag!r}.") from None
