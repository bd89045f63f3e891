"""The model that an S-SM run starts from: a new one, one of ours, a public checkpoint or a pretrained LM."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...models.pretrained import load_tokenizer
from ...models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from ...models.ssm_mdlm.backbones.loading import stated_config
from ...models.ssm_mdlm.configuration import FEEDBACK_KINDS, parse_lambda
from ...models.ssm_mdlm.conversion import GPT2_TOKENIZER
from ...models.ssm_mdlm.prompts import token_settings
from ...options import given, option
from ..starting import refuse_conflicts

SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
FEEDBACK = ("feedback", "feedback_top_k", "karcher_iterations", "feedback_min_time", "feedback_max_time")
PUBLIC_HEAD_SIZE = 64


@dataclass
class SSMModelOptions:
    """An option left unset keeps the starting model's value, or else the default of `SSMMDLMConfig`."""

    tokenizer_name: str | None = option(None, "A tokenizer's folder or id, in place of the default one.")
    trust_remote_code: bool = option(False, "Run the starting model's own code, as LLaDA and Dream need.")
    hidden_size: int | None = option(None, "The width of a new model.")
    num_hidden_layers: int | None = option(None, "Its depth.")
    num_attention_heads: int | None = option(None, "Its attention heads.")
    max_position_embeddings: int | None = option(None, "Its context.")
    block_size: int | None = option(None, "Block diffusion, with blocks of this many tokens. 0 for none.")
    right_shift_logits: bool | None = option(None, "Predict each token at the one before it. Default: for causal LMs.")
    feedback: str | None = option(None, f"One of: {', '.join(FEEDBACK_KINDS)}.")
    feedback_lambda: str | None = option(None, "A fixed λ in 0..1, or `learned`.")
    feedback_top_k: int | None = option(None, "How many predicted tokens are fed back.")
    karcher_iterations: int | None = option(None, "Iterations toward their spherical mean.")
    feedback_min_time: float | None = option(None, "The lowest diffusion time that gets feedback.")
    feedback_max_time: float | None = option(None, "The highest.")

    def config_changes(self) -> dict[str, Any]:
        blocks = {} if self.block_size is None else {"block_size": self.block_size or None}
        return given(self, *FEEDBACK, "right_shift_logits") | parse_lambda(self.feedback_lambda) | blocks

    def new_model(
        self, tokenizer: PreTrainedTokenizerBase, head_size: int = PUBLIC_HEAD_SIZE, **defaults: Any
    ) -> SSMMDLM:
        settings = defaults | given(self, *SIZES) | self.config_changes() | token_settings(tokenizer)
        heads = max(1, settings.get("hidden_size", SSMMDLMConfig.hidden_size) // head_size)
        return SSMMDLM(SSMMDLMConfig(**{"num_attention_heads": heads} | settings), tokenizer)

    def load_model(self, source: str | None, for_adapter: bool = False) -> SSMMDLM:
        if source is None:
            if for_adapter:
                raise ValueError("An adapter needs trained weights under it. Name them with --model_name_or_path.")
            return self.new_model(load_tokenizer(self.tokenizer_name or GPT2_TOKENIZER))
        changes, trust = self.config_changes(), {"trust_remote_code": self.trust_remote_code}
        kind = source_kind(source)
        if kind == "mdlm":
            model = SSMMDLM.from_mdlm(source, tokenizer=self.tokenizer_name, **changes)
        elif kind == "backbone":
            model = SSMMDLM.from_backbone(source, tokenizer=self.tokenizer_name, **trust, **changes)
        else:
            model = SSMMDLM.from_pretrained(source, dtype="float32", **trust, **changes)
            is_changed = bool(changes or (self.tokenizer_name and model.tokenizer is None))
            if self.tokenizer_name:
                model.use_tokenizer(load_tokenizer(self.tokenizer_name))
            if is_changed:
                # It is no longer the model that is saved there, so an adapter cannot name that one as its base.
                model.name_or_path = ""
        refuse_conflicts(self, {name: getattr(model.config, name) for name in SIZES})
        return model


def source_kind(source: str) -> str:
    """ "mdlm" for a public checkpoint, "ssm_mdlm" for one of ours or an adapter on one, and otherwise "backbone"."""
    if source.endswith(".ckpt"):
        return "mdlm"
    model_type = stated_config(source).get("model_type", "ssm_mdlm")
    return model_type if model_type in ("mdlm", "ssm_mdlm") else "backbone"
