"""`SSMMDLM`, and the ways to load and save one."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Self

import torch
from transformers import PreTrainedConfig, initialization
from transformers.utils import GENERATION_CONFIG_NAME

from ..generation import evaluation_mode, hub_options
from ..pretrained import find_file, saved_tokenizer
from .backbones.loading import describe, load_code, read_backbone, save_code, stated_config
from .backbones.resizing import add_tokens, missing_tokens
from .conversion import read_mdlm
from .generation import SSMMDLMGenerationMixin

# Until it is trained, a pretrained model never ends its text, and is only coherent from left to right.
PRETRAINED_SAMPLER = {"order": "confidence", "temperature": 0.0, "max_new_tokens": 64, "canvas_length": 64}
PRETRAINED_SAMPLING_BLOCK = 4


class SSMMDLM(SSMMDLMGenerationMixin):
    """Masked diffusion with soft-masking, around MDLM's DiT or a pretrained LM. Its `tokenizer` is saved with it."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike | None, *args: Any, **kwargs: Any) -> Any:
        source, options = pretrained_model_name_or_path, hub_options(kwargs)
        if source is None:
            return super().from_pretrained(source, *args, **kwargs)
        stated = stated_config(source, **options)
        if (model_type := stated.get("model_type")) not in (None, cls.config_class.model_type):
            loader = "from_mdlm" if model_type == "mdlm" else "from_backbone"
            raise ValueError(f"{source} is a {model_type} model, not an SSMMDLM. Start from it with SSMMDLM.{loader}.")
        runs_code = bool(stated.get("backbone_code")) and kwargs.get("trust_remote_code") is True
        if runs_code:
            kwargs["lm"] = load_code(stated["backbone_code"], source, **options)
        if stated and "tokenizer" not in kwargs and (runs_code or not stated.get("backbone_code")):
            kwargs["tokenizer"] = saved_tokenizer(source, PreTrainedConfig(), **options)
        asked = vars(kwargs["config"]) | kwargs if isinstance(kwargs.get("config"), PreTrainedConfig) else kwargs
        kwargs["changes_feedback"] = any(
            asked.get(name, stated.get(name)) != stated.get(name) for name in ("feedback", "feedback_lambda")
        )
        return super().from_pretrained(source, *args, **kwargs)

    def load_adapter(self, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """An adapter brings the generation settings that its training chose."""
        loading_info = super().load_adapter(peft_model_id, *args, **kwargs)
        options = hub_options(kwargs.get("adapter_kwargs") or {})
        if peft_model_id is not None and find_file(peft_model_id, GENERATION_CONFIG_NAME, **options):
            self.generation_config = self.generation_config_class.from_pretrained(peft_model_id, **options)
        return loading_info

    def save_pretrained(self, save_directory: str | PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
        if self.tokenizer is not None and is_main_process:
            self.tokenizer.save_pretrained(save_directory)
        if self.config.backbone_code and is_main_process:
            save_code(self.lm, save_directory)

    @classmethod
    def from_mdlm(cls, source: str | PathLike, **options: Any) -> Self:
        """Convert a public MDLM or S-SM checkpoint: a folder, a Lightning `.ckpt` or a Hub id. See `read_mdlm`."""
        config, weights, tokenizer = read_mdlm(source, **options)
        with torch.device("meta"):
            model = cls(config, tokenizer)
        try:
            model.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError(f"The tensors in {source} do not form one MDLM. {error}") from error
        return model.eval()

    @classmethod
    def from_backbone(cls, source: str | PathLike, **options: Any) -> Self:
        """Wrap a pretrained masked or causal LM, from a folder or a Hub id. See `read_backbone`."""
        config, lm, tokenizer = read_backbone(source, **options)
        with initialization.no_init_weights():
            model = cls(config, tokenizer, lm).eval()
        if model.lambda_head is not None:
            model.lambda_head.reset_parameters()
        model.check_attention()
        block_size = None if config.block_size else PRETRAINED_SAMPLING_BLOCK
        model.generation_config = model.generation_config.overridden(**PRETRAINED_SAMPLER, block_size=block_size)
        return model

    @torch.no_grad()
    def check_attention(self) -> None:
        """Raise unless a pretrained backbone obeys its mask. Some mix their tokens in other ways."""
        config = self.config
        name = self.lm.config.model_type
        if config.block_size and not self.backbone.can_cache:
            raise ValueError(f"A {name} model cannot attend in blocks. Leave out block_size, or choose another model.")
        # The two rows differ in their last token alone.
        ids = torch.tensor([[0, 1, 2], [0, 1, 3]], device=self.device)
        with evaluation_mode(self):
            first, second = self(ids, prompt_length=ids.new_full((2,), 2)).logits[:, 1].float()
        if torch.allclose(first, second, atol=1e-6, rtol=1e-5) != bool(config.block_size):
            problem = "cannot attend in blocks" if config.block_size else "cannot see the tokens on its right"
            raise ValueError(f"A {name} model {problem}, whatever its attention mask says. Choose another model.")

    def extend_vocabulary(self, prompts: Sequence[str], targets: Sequence[str]) -> int:
        """Give a pretrained backbone tokens for what its tokenizer would lose of these texts. Returns their number."""
        if not self.backbone.can_grow or self.tokenizer is None:
            raise ValueError("This needs a pretrained backbone with a plain output layer, and its tokenizer.")
        if tokens := missing_tokens(self.tokenizer, prompts, targets):
            add_tokens(self.lm, self.tokenizer, tokens)
            self.config.update(describe(self.lm))
        return len(tokens)
