"""Soft-masking feedback and the loss, around any backbone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, initialization
from transformers.utils import ModelOutput, can_return_tuple

from ..base import LibraryModel
from ..batching import IGNORED
from .backbones import Backbone, DiTBackbone, Encoded, Layout, PretrainedBackbone
from .backbones.dit_layers import ModulatedNorm, NeighbourConvolution, ZeroLinear
from .blocks import first_position, previous_columns, token_positions, two_copies
from .chat import PLAIN_TEMPLATE
from .configuration import SSMMDLMConfig
from .feedback import LambdaHead, Prediction, soft_mask, summarise
from .prompts import add_mask_token
from .vocabulary import cross_entropy, rows_per_chunk, token_log_probs


@dataclass
class SSMMDLMOutput(ModelOutput):
    """
    Attributes:
        loss: Mean of `token_nll` over the labelled positions.
        logits: Raw, before SUBS.
        token_nll: Negative log-probability of each label; 0 where there is none.
        feedback_lambda: λ at each position that got feedback.
        feedback_norm_ratio: The norm of each such position's embedding, over the mask's.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    token_nll: Tensor | None = None
    feedback_lambda: Tensor | None = None
    feedback_norm_ratio: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class Embedded(NamedTuple):
    embeddings: Tensor
    feedback_lambda: Tensor | None = None
    feedback_norm_ratio: Tensor | None = None


class Rows(NamedTuple):
    """What a pass needs of a batch beside its embeddings. Each has one entry a row."""

    clean_ids: Tensor
    attention_mask: Tensor | None
    prompt_length: Tensor
    time: Tensor | None = None
    token_type_ids: Tensor | None = None
    position_ids: Tensor | None = None


class DenoisingNetwork(LibraryModel):
    """The part of `SSMMDLM` that its sampler and its trainer use."""

    config: SSMMDLMConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["DiTLayer"]
    _keep_in_fp32_modules_strict = ["lambda_head"]
    _supports_sdpa = True

    def __init__(
        self,
        config: SSMMDLMConfig,
        tokenizer: PreTrainedTokenizerBase | None = None,
        lm: PreTrainedModel | type[PreTrainedModel] | None = None,
        changes_feedback: bool = False,
    ) -> None:
        config.check()  # `from_pretrained` assigns its overrides after the config has checked itself.
        super().__init__(config)
        self.tokenizer: PreTrainedTokenizerBase | None = None
        if tokenizer is not None:
            self.use_tokenizer(tokenizer)
        if config.is_pretrained:
            self._no_split_modules = []
            PretrainedBackbone(self).build(lm)
        else:
            DiTBackbone(self).build()
        self.lambda_head = LambdaHead() if config.learns_lambda else None
        if changes_feedback:
            # The checkpoint that is being loaded may lack the head, or hold one that is no longer needed.
            self._keys_to_ignore_on_load_missing = self._keys_to_ignore_on_load_unexpected = [r"^lambda_head\."]
        self.post_init()

    @property
    def backbone(self) -> Backbone:
        return PretrainedBackbone(self) if self.config.is_pretrained else DiTBackbone(self)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.lm.get_output_embeddings() if self.config.is_pretrained else self.lm_head

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            bound = 0.0 if isinstance(module, ZeroLinear) else module.in_features**-0.5
            for parameter in module.parameters():
                initialization.uniform_(parameter, -bound, bound)
        elif isinstance(module, nn.Embedding):
            initialization.uniform_(module.weight, -(module.embedding_dim**-0.5), module.embedding_dim**-0.5)
        elif isinstance(module, NeighbourConvolution):
            initialization.uniform_(module.weight, -(len(module.weight) ** -0.5), len(module.weight) ** -0.5)
        elif isinstance(module, ModulatedNorm):
            initialization.ones_(module.weight)
        elif isinstance(module, LambdaHead):
            module.reset_parameters()

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Attach a tokenizer. If it has no mask token and the model's follows its last id, it is given one."""
        config = self.config
        if tokenizer.mask_token is None and len(tokenizer) == config.mask_token_id:
            add_mask_token(tokenizer)
        if len(tokenizer) > config.vocab_size or tokenizer.mask_token_id not in (None, config.mask_token_id):
            raise ValueError(
                f"The tokenizer has {len(tokenizer)} tokens and mask id {tokenizer.mask_token_id}, but the model has "
                f"{config.vocab_size} and {config.mask_token_id}. Use the tokenizer that the model was built for."
            )
        if tokenizer.chat_template is None and config.uses_chat_template:
            tokenizer.chat_template = PLAIN_TEMPLATE
        self.tokenizer = tokenizer

    @property
    def padding_id(self) -> int:
        """Any id but the mask's will do, since the attention mask hides it."""
        return self.config.eos_token_id or int(self.config.mask_token_id == 0)

    def check_input(self, input_ids: Tensor, attention_mask: Tensor | None) -> None:
        config = self.config
        if input_ids.ndim != 2 or input_ids.is_floating_point() or not input_ids.numel():
            raise ValueError(
                f"input_ids must be non-empty whole numbers of shape [batch, length], not {input_ids.dtype} "
                f"of shape {list(input_ids.shape)}."
            )
        if attention_mask is not None and attention_mask.shape != input_ids.shape:
            raise ValueError(f"attention_mask must have the shape of input_ids, {list(input_ids.shape)}.")
        lowest, highest = torch.stack(input_ids.aminmax()).tolist()
        if lowest < 0 or highest >= config.vocab_size:
            raise ValueError(
                f"Token id {lowest if lowest < 0 else highest} is outside the vocabulary of {config.vocab_size}. "
                "Use the model's own tokenizer."
            )
        length = input_ids.shape[1]
        if length > config.max_position_embeddings and attention_mask is not None:
            length = int(attention_mask.sum(-1).max())
        if length > config.max_position_embeddings:
            raise ValueError(
                f"A row has {length} tokens, but the model's context is {config.max_position_embeddings}. "
                "Shorten or split it."
            )

    def _labelled_positions(self, labels: Tensor, input_ids: Tensor) -> Tensor:
        is_token = (labels >= 0) & (labels < self.config.vocab_size) & (labels != self.config.mask_token_id)
        if labels.shape != input_ids.shape or not (is_token | (labels == IGNORED)).all():
            raise ValueError(
                f"labels need the shape of input_ids, and each must be {IGNORED} or a token other than the "
                "mask. Check for ids outside the vocabulary, and for padding with the mask's id."
            )
        return is_token.flatten().nonzero()[:, 0]

    def masked_positions(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        # The public tokenizer pads with the mask's id.
        masked = input_ids == self.config.mask_token_id
        return masked if attention_mask is None else masked & attention_mask.bool()

    def layout(self, input_ids: Tensor, attention_mask: Tensor | None) -> Layout:
        """Every token sees its whole row. Positions count real tokens only, so padding may stand anywhere."""
        real = None if attention_mask is None else attention_mask.bool()
        return Layout(token_positions(input_ids, real), real)

    def embed(self, input_ids: Tensor, prediction: Prediction | None = None) -> Embedded:
        """Look the tokens up, and soft-mask the positions that `prediction` covers."""
        if prediction is None or not len(prediction.positions):
            return Embedded(self.backbone.embeddings(input_ids))
        config = self.config
        # One look-up for both: each would cost a gradient the size of the table.
        rows = self.backbone.embeddings(torch.cat([input_ids.flatten(), prediction.token_ids.flatten()]))
        embeddings, candidates = rows.split([input_ids.numel(), prediction.token_ids.numel()])
        if self.lambda_head is not None:
            share = self.lambda_head(prediction.entropy)
        else:
            share = torch.full_like(prediction.entropy, config.feedback_lambda or 0.0)
        masks, candidates = embeddings[prediction.positions], candidates.unflatten(0, prediction.token_ids.shape)
        weights = prediction.log_probs.softmax(-1)
        mixed = soft_mask(config.feedback, masks, candidates, weights, share, config.karcher_iterations)
        embeddings = embeddings.index_copy(0, prediction.positions, mixed.to(embeddings.dtype))
        norm_ratio = mixed.detach().norm(dim=-1) / masks.detach().float().norm(dim=-1)
        return Embedded(embeddings.unflatten(0, input_ids.shape), share.detach(), norm_ratio)

    def encode(self, embeddings: Tensor, layout: Layout, time: Tensor | None = None) -> Tensor:
        """The states that `backbone.logits` projects, before any shift."""
        return self.backbone.encode(embeddings, layout, time).last

    def logit_chunks(self, hidden: Tensor, places: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits at `places` of the flattened hidden states, a few at a time."""
        size = rows_per_chunk(self.config.vocab_size, hidden.device)
        for start in range(0, max(len(places), 1), size):
            part = slice(start, start + size)
            yield part, self.backbone.logits(hidden[places[part]])

    @torch.no_grad()
    def predict(self, hidden: Tensor, positions: Tensor) -> Prediction:
        """Summarise the distributions at `positions` of the flattened hidden states."""
        config = self.config
        return Prediction.join(
            summarise(positions[part], token_log_probs(logits, config.mask_token_id), config.feedback_top_k)
            for part, logits in self.logit_chunks(hidden, positions)
        )

    def _read(self, embeddings: Tensor, rows: Rows, **outputs: bool) -> Encoded:
        """One pass. In `last`, each position holds the state from which its token is predicted."""
        config, layout = self.config, self.layout(rows.clean_ids, rows.attention_mask)
        if config.block_size is None:
            layout = layout if rows.position_ids is None else layout._replace(positions=rows.position_ids)
            encoded = self.backbone.encode(embeddings, layout, rows.time, rows.token_type_ids, **outputs)
            if not config.right_shift_logits:
                return encoded
            return encoded._replace(last=_take(encoded.last, previous_columns(rows.clean_ids, layout.attention_mask)))
        if outputs.get("output_attentions") or rows.position_ids is not None:
            raise ValueError(
                "Block diffusion runs two copies of a row, so leave out position_ids and output_attentions."
            )
        copies = two_copies(config, rows.clean_ids, layout.attention_mask, rows.prompt_length)
        both = _take(torch.cat([self.backbone.embeddings(rows.clean_ids), embeddings], 1), copies.sources)
        types = None if rows.token_type_ids is None else rows.token_type_ids.repeat(1, 2).gather(1, copies.sources)
        encoded = self.backbone.encode(both, Layout(copies.positions, visible=copies.visible), None, types, **outputs)
        states = encoded.hidden_states and tuple(_take(state, copies.places) for state in encoded.hidden_states)
        return Encoded(_take(encoded.last, copies.predictors), states)

    @torch.no_grad()
    def _first_pass(self, input_ids: Tensor, rows: Rows, feedback_rows: Tensor) -> Prediction | None:
        masked = self.masked_positions(input_ids, rows.attention_mask) & feedback_rows.reshape(len(input_ids), -1)
        chosen = masked.any(-1).nonzero()[:, 0]
        if not len(chosen):
            return None
        rows = Rows(*(None if part is None else part[chosen] for part in rows))  # type: ignore[arg-type]
        hidden = self._read(self.backbone.embeddings(input_ids[chosen]), rows).last
        prediction = self.predict(hidden.flatten(0, 1), masked[chosen].flatten().nonzero()[:, 0])
        # Autocast would hand the second pass these copies of the weights, which carry no gradient.
        torch.clear_autocast_cache()
        return prediction._replace(positions=masked.flatten().nonzero()[:, 0])

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        time: Tensor | None = None,
        feedback_rows: Tensor | None = None,
        return_logits: bool = True,
        prompt_length: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
    ) -> SSMMDLMOutput:
        """
        Args:
            labels: The true token at each position to score, and -100 elsewhere. Later blocks see these tokens.
            time: Each row's diffusion time. Only a time-conditioned model needs it.
            feedback_rows: True for rows, or single tokens, whose masks get feedback from a first pass.
            return_logits: False projects only the labelled positions onto the vocabulary.
            prompt_length: With blocks, each row's number of tokens before the first. Default: up to its first mask.
            position_ids: Counted from 0 on every backbone.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        if input_ids is None:
            if feedback_rows is not None or self.config.block_size:
                raise ValueError(
                    "Feedback and blocks must know where the masks are. Pass input_ids, not inputs_embeds."
                )
            assert inputs_embeds is not None
            input_ids = torch.full(inputs_embeds.shape[:2], self.padding_id, device=inputs_embeds.device)
        self.check_input(input_ids, attention_mask)
        scored = None if labels is None else self._labelled_positions(labels, input_ids)
        if prompt_length is None:
            prompt_length = first_position(self.masked_positions(input_ids, attention_mask), attention_mask)
        rows = Rows(
            input_ids if labels is None else torch.where(labels == IGNORED, input_ids, labels),
            *(attention_mask, prompt_length, time, token_type_ids),
            None if position_ids is None else position_ids.expand_as(input_ids),
        )
        prediction = None
        if feedback_rows is not None and self.config.feedback != "none":
            prediction = self._first_pass(input_ids, rows, feedback_rows)
        embedded = self.embed(input_ids, prediction) if inputs_embeds is None else Embedded(inputs_embeds)
        wanted = {"output_hidden_states": bool(output_hidden_states), "output_attentions": bool(output_attentions)}
        hidden, states, attentions = self._read(embedded.embeddings, rows, **wanted)

        loss = token_nll = share = norm_ratio = None
        if labels is not None and scored is not None:
            logits = self.backbone.logits(hidden.flatten(0, 1).index_select(0, scored))
            nll = cross_entropy(logits, labels.flatten()[scored], self.config.mask_token_id)
            loss, token_nll = nll.sum() / max(len(nll), 1), _spread(nll, scored, input_ids)
        if prediction is not None:
            share, norm_ratio = (_spread(part, prediction.positions, input_ids) for part in embedded[1:])
        all_logits = self.backbone.logits(hidden) if return_logits else None
        return SSMMDLMOutput(loss, all_logits, token_nll, share, norm_ratio, states, attentions)


def _take(states: Tensor, columns: Tensor) -> Tensor:
    """Each row's `columns` [batch or 1, count] of `states` [batch, length, width]."""
    places = columns + torch.arange(len(states), device=states.device)[:, None] * states.shape[1]
    return states.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def _spread(values: Any, positions: Tensor, like: Tensor) -> Tensor:
    """Zeros in the shape of `like`, with `values` at its flattened `positions`."""
    return values.new_zeros(like.numel()).index_copy(0, positions, values).view(like.shape)
