"""Arguments of `SSMMDLMTrainer`."""

from dataclasses import dataclass

from ...options import option
from ..arguments import StageArguments


@dataclass
class SSMMDLMTrainingArguments(StageArguments):
    """The kind of feedback and its band of times belong to the model's config, since sampling needs them too."""

    learning_rate: float = option(3e-4, "The backbone's learning rate.")
    lr_scheduler_type: str = option("constant_with_warmup", "The schedule of both rates.")
    warmup_steps: float = option(0.04, "Warm-up steps; below 1, a share of all steps.")
    ddp_find_unused_parameters: bool = option(True, "The λ head rests on some steps.")

    lambda_learning_rate: float = option(1e-2, "The λ head's learning rate.")
    feedback_probability: float = option(0.8, "Share of optimiser steps with feedback.")
    lambda_follows_loss: bool = option(
        False, "Scale the λ head's entropy threshold by the loss's fall since the start."
    )
    ema_decay: float = option(0.9999, "Decay of the averaged weights that are evaluated and saved; 0 for none.")
    max_length: int | None = option(None, "Tokens in a row. Default: the model's context.")
    fill_completions: bool = option(
        True, "Extend completions to one length with end-of-text tokens, so the model learns to stop."
    )
    extend_vocabulary: bool = option(
        True, "Give a pretrained backbone tokens for the characters, case and spacing that its tokenizer loses."
    )
    use_muon: bool = option(False, "Muon for hidden matrices, which trains a small new model much faster.")
    disable_dropout: bool = option(False, "Train without the model's dropout.")
    eval_seed: int = option(0, "Seed of validation's times and masks.")

    def __post_init__(self) -> None:
        if not 0 <= self.feedback_probability <= 1:
            raise ValueError(f"feedback_probability must be in 0..1, not {self.feedback_probability}.")
        if not 0 <= self.ema_decay < 1:
            raise ValueError(f"ema_decay must be at least 0 and below 1, not {self.ema_decay}.")
        if self.use_muon:
            self.refuse("optim", "optim_args")
        super().__post_init__()
