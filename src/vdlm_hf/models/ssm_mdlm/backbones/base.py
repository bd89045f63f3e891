"""What feedback, objective and sampler ask of a network."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration import SSMMDLMConfig
from .attention import BlockCache


class Layout(NamedTuple):
    """Where a batch's tokens stand, and what each may see.

    Attributes:
        positions: [batch or 1, queries], counted over real tokens.
        attention_mask: [batch, keys], false at padding. `None` if there is none.
        visible: [batch, queries, keys], in place of `attention_mask` when tokens see less than their whole row.
        key_positions: [batch or 1, keys], if the keys are not the queries.
        cache: Supplies the keys and values of earlier blocks.
    """

    positions: Tensor
    attention_mask: Tensor | None = None
    visible: Tensor | None = None
    key_positions: Tensor | None = None
    cache: BlockCache | None = None


class Encoded(NamedTuple):
    """`last` is what `Backbone.logits` takes."""

    last: Tensor
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class Backbone(ABC):
    """A view of modules that belong to `owner` itself, where checkpoints and adapters expect their names."""

    def __init__(self, owner: PreTrainedModel) -> None:
        self.owner: Any = owner
        self.config: SSMMDLMConfig = self.owner.config

    @property
    @abstractmethod
    def embeddings(self) -> nn.Module:
        """From ids to input embeddings."""

    @property
    def can_cache(self) -> bool:
        return True

    @property
    def can_grow(self) -> bool:
        """Whether tokens can be added to the vocabulary."""
        return False

    @abstractmethod
    def encode(
        self,
        embeddings: Tensor,
        layout: Layout,
        time: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Encoded:
        """Everything between the embeddings and the projection onto the vocabulary."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """The projection onto the vocabulary, of any selection of positions."""

    @abstractmethod
    def adapter_targets(self) -> list[str]:
        """The names of the attention and feed-forward layers, for LoRA."""

    def attention_options(self, layout: Layout, output_attentions: bool) -> dict[str, Any]:
        """The keywords that reach `attend`."""
        return {"block_cache": layout.cache, "eager": output_attentions or self.config._attn_implementation == "eager"}


def require_one_token_type(token_type_ids: Tensor | None) -> None:
    if token_type_ids is not None and torch.any(token_type_ids):
        raise ValueError("This backbone has no token types. Leave token_type_ids out, or pass zeros.")
