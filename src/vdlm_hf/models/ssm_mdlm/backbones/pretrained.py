"""A masked or causal language model of transformers, as `SSMMDLM.lm`."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .attention import IMPLEMENTATION, additive
from .base import Backbone, Encoded, Layout, require_one_token_type

AUTO_CLASSES: dict[str, Any] = {"masked": AutoModelForMaskedLM, "causal": AutoModelForCausalLM}


class PretrainedBackbone(Backbone):
    def build(self, lm: PreTrainedModel | type[PreTrainedModel] | None) -> None:
        """`lm` is a loaded model, the class of one with its own code, or `None` for one that transformers has."""
        settings = dict(self.config.backbone_config or {})
        if lm is None and self.config.backbone_code:
            raise ValueError(
                "This model's backbone has its own code, which runs only if you ask. Read the checkpoint's "
                "backbone_code folder, then pass trust_remote_code=True to from_pretrained."
            )
        if lm is None:
            auto_class = AUTO_CLASSES[self.config.backbone_kind]
            # A config could otherwise name a kernel on the Hub, which would be fetched and run.
            kernels = {"attn_implementation": None, "experts_implementation": None}
            lm = auto_class.from_config(
                AutoConfig.for_model(**settings), dtype=None, trust_remote_code=False, **kernels
            )
        elif isinstance(lm, type):
            lm = lm(lm.config_class.from_dict(settings))  # type: ignore[attr-defined]
        self.owner.lm = lm
        if self.lm.is_backend_compatible() and self.lm.config._attn_implementation == "sdpa":
            self.lm.set_attn_implementation(IMPLEMENTATION)

    @property
    def lm(self) -> Any:
        return self.owner.lm

    @property
    def embeddings(self) -> nn.Module:
        return self.lm.get_input_embeddings()

    @property
    def can_cache(self) -> bool:
        return bool(self.lm.config._attn_implementation == IMPLEMENTATION)

    @property
    def can_grow(self) -> bool:
        """A masked LM whose output layer is not all of its head may keep a bias that resizing would miss."""
        return self.config.separable_head or self.config.backbone_kind == "causal"

    def takes(self, keyword: str) -> bool:
        return keyword in _keywords(self.lm.__class__)

    def encode(
        self,
        embeddings: Tensor,
        layout: Layout,
        time: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Encoded:
        stand_ins = torch.full(embeddings.shape[:2], self.owner.padding_id, device=embeddings.device)
        inputs: dict[str, Any] = {"input_ids": stand_ins, "attention_mask": self._mask(layout, embeddings)}
        if self.takes("position_ids"):
            # RoBERTa's positions start after its padding index.
            padding_index = getattr(getattr(self.lm.base_model, "embeddings", None), "padding_idx", -1)
            inputs["position_ids"] = layout.positions.expand(embeddings.shape[:2]) + padding_index + 1
        if self.takes("use_cache"):
            inputs["use_cache"] = False
        if self.takes("token_type_ids") and self.config.backbone_kind == "masked":
            inputs["token_type_ids"] = token_type_ids
        else:
            require_one_token_type(token_type_ids)
        if self.can_cache:
            inputs |= self.attention_options(layout, output_attentions)
        wanted = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        inputs |= {name: True for name, is_wanted in wanted.items() if is_wanted}

        with self._between_tables(embeddings) as states:
            output = self.lm(**inputs)
        return Encoded(states[0] if states else output.logits, output.get("hidden_states"), output.get("attentions"))

    def _mask(self, layout: Layout, embeddings: Tensor) -> Tensor | dict[str, Tensor] | None:
        """A masked LM makes its own mask from the padding. Anything else is handed a whole one, which it keeps."""
        is_causal, visible = self.config.backbone_kind == "causal", layout.visible
        if visible is None:
            if not is_causal:
                return None if layout.attention_mask is None else layout.attention_mask.long()
            real = layout.attention_mask
            real = torch.ones_like(embeddings[..., 0], dtype=torch.bool) if real is None else real
            visible = real[:, None].expand(-1, real.shape[1], -1)
        whole = additive(visible[:, None], embeddings.dtype)
        if not (window := getattr(self.lm.config, "sliding_window", None)):
            return whole
        keys = layout.positions if layout.key_positions is None else layout.key_positions
        # A causal window counts the token itself.
        is_near = (layout.positions[:, :, None] - keys[:, None]).abs() <= window - is_causal
        near = additive((visible & is_near)[:, None], embeddings.dtype)
        has_layer_types = getattr(self.lm.config, "layer_types", None)
        return {"full_attention": whole, "sliding_attention": near} if has_layer_types else near

    @contextmanager
    def _between_tables(self, embeddings: Tensor) -> Iterator[list[Tensor]]:
        """Put `embeddings` in place of the look-up, collect the output layer's input, and leave it nothing to project.

        `inputs_embeds` would not do: some models then skip their positions or their scaling.
        """
        states, thread = [], threading.get_ident()

        def look_up(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            return embeddings if threading.get_ident() == thread else None

        def project(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
            if threading.get_ident() != thread:
                return None
            states.append(args[0])
            return (args[0][:, :0],)

        with ExitStack() as hooks:
            hooks.enter_context(self.embeddings.register_forward_hook(look_up))
            if self.config.separable_head:
                hooks.enter_context(self.lm.get_output_embeddings().register_forward_pre_hook(project))
            yield states

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm.get_output_embeddings()(hidden) if self.config.separable_head else hidden

    def adapter_targets(self) -> list[str]:
        # The layers of the stack are those with a number in their path.
        paths = [name.split(".") for name, module in self.lm.named_modules() if isinstance(module, nn.Linear | Conv1D)]
        return [".".join(["lm", *path]) for path in paths if any(part.isdigit() for part in path)]


@cache
def _keywords(model_class: type[nn.Module]) -> frozenset[str]:
    return frozenset(inspect.signature(model_class.forward).parameters)
