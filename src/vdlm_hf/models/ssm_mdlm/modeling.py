"""The masked diffusion transformer, with soft-masking feedback."""

from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase, initialization
from transformers.masking_utils import create_bidirectional_mask
from transformers.utils import ModelOutput, cached_file, can_return_tuple

from ..base import LibraryModel
from ..batching import IGNORED
from ..generation import hub_options
from .configuration import SSMMDLMConfig
from .conversion import read_mdlm
from .feedback import LambdaHead, Prediction, soft_mask, summarise
from .generation import SSMMDLMGenerationMixin
from .layers import DiTLayer, ModulatedNorm, NoiseEmbedding, ZeroLinear, rotary_tables
from .objective import noise_level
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


class Layout(NamedTuple):
    """What attention needs to know of a batch's padding. It holds for every pass over that batch."""

    rotary: tuple[Tensor, Tensor]
    attention_mask: Tensor | None


class Embedded(NamedTuple):
    embeddings: Tensor
    feedback_lambda: Tensor | None = None
    feedback_norm_ratio: Tensor | None = None


class SSMMDLM(SSMMDLMGenerationMixin, LibraryModel):
    """A bidirectional transformer that predicts masked tokens. Its `tokenizer`, if any, is saved with it."""

    config: SSMMDLMConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["DiTLayer"]
    _keep_in_fp32_modules_strict = ["lambda_head"]
    optional_weights = ("lambda_head.",)
    _supports_sdpa = True
    _supports_attention_backend = True

    def __init__(self, config: SSMMDLMConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        config.check()  # `from_pretrained` assigns its overrides after the config has checked itself.
        super().__init__(config)
        self.tokenizer: PreTrainedTokenizerBase | None = None
        if tokenizer is not None:
            self.use_tokenizer(tokenizer)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.noise_embedding = NoiseEmbedding(config.conditioning_size)
        self.layers = nn.ModuleList(DiTLayer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = ModulatedNorm(config.hidden_size)
        self.lm_head = ZeroLinear(config.hidden_size, config.vocab_size)
        self.final_modulation = ZeroLinear(config.conditioning_size, 2 * config.hidden_size)
        self.lambda_head = LambdaHead() if config.learns_lambda else None
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            bound = 0.0 if isinstance(module, ZeroLinear) else module.in_features**-0.5
            for parameter in module.parameters():
                initialization.uniform_(parameter, -bound, bound)
        elif isinstance(module, nn.Embedding):
            initialization.uniform_(module.weight, -(module.embedding_dim**-0.5), module.embedding_dim**-0.5)
        elif isinstance(module, ModulatedNorm):
            initialization.ones_(module.weight)
        elif isinstance(module, LambdaHead):
            module.reset_parameters()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike | None, *args: Any, **kwargs: Any) -> Any:
        source, options = pretrained_model_name_or_path, hub_options(kwargs)
        if source is not None and "tokenizer" not in kwargs:
            saved = cached_file(
                source, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False, **options
            )
            if saved is not None:
                kwargs["tokenizer"] = AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
        return super().from_pretrained(source, *args, **kwargs)

    def save_pretrained(self, save_directory: str | PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
        if self.tokenizer is not None and is_main_process:
            self.tokenizer.save_pretrained(save_directory)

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
        """Positions count real tokens only, so padding may stand anywhere in a row."""
        real = torch.ones_like(input_ids[:1]) if attention_mask is None else attention_mask
        rotary = rotary_tables(real.cumsum(-1) - 1, self.config.hidden_size // self.config.num_attention_heads)
        like_embeddings = torch.empty(*input_ids.shape, 0, dtype=self.dtype, device=input_ids.device)
        return Layout(rotary, create_bidirectional_mask(self.config, like_embeddings, attention_mask))

    def embed(self, input_ids: Tensor, prediction: Prediction | None = None) -> Embedded:
        """Look the tokens up, and soft-mask the positions that `prediction` covers."""
        if prediction is None or not len(prediction.positions):
            return Embedded(self.embed_tokens(input_ids))
        config = self.config
        # One look-up for both: each would cost a gradient the size of the table.
        rows = self.embed_tokens(torch.cat([input_ids.flatten(), prediction.token_ids.flatten()]))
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
        """The backbone: everything between the embeddings and `lm_head`."""
        if not self.config.time_conditioning:
            time = embeddings.new_zeros(1)
        elif time is None:
            raise ValueError("This model is time-conditioned. Pass time, one value in 0..1 for each row.")
        condition = self.noise_embedding(noise_level(time.float()))
        hidden = embeddings
        for layer in self.layers:
            hidden = layer(hidden, condition, *layout)
        return self.final_norm(hidden, *self.final_modulation(condition).chunk(2, -1))

    @torch.no_grad()
    def predict(self, hidden: Tensor, positions: Tensor) -> Prediction:
        """Summarise the distributions at `positions` of the flattened hidden states."""
        config = self.config
        parts = [
            summarise(chunk, token_log_probs(self.lm_head(hidden[chunk]), config.mask_token_id), config.feedback_top_k)
            for chunk in positions.split(rows_per_chunk(config.vocab_size, hidden.device))
        ]
        return Prediction(*map(torch.cat, zip(*parts, strict=True)))

    @torch.no_grad()
    def _first_pass(
        self, input_ids: Tensor, attention_mask: Tensor | None, time: Tensor | None, feedback_rows: Tensor
    ) -> Prediction | None:
        masked = self.masked_positions(input_ids, attention_mask) & feedback_rows[:, None]
        rows = masked.any(-1).nonzero()[:, 0]
        if not len(rows):
            return None
        layout = self.layout(input_ids[rows], None if attention_mask is None else attention_mask[rows])
        hidden = self.encode(self.embed_tokens(input_ids[rows]), layout, None if time is None else time[rows])
        prediction = self.predict(hidden.flatten(0, 1), masked[rows].flatten().nonzero()[:, 0])
        # Autocast would hand the second pass these copies of the weights, which carry no gradient.
        torch.clear_autocast_cache()
        return prediction._replace(positions=masked.flatten().nonzero()[:, 0])

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        time: Tensor | None = None,
        feedback_rows: Tensor | None = None,
        return_logits: bool = True,
    ) -> SSMMDLMOutput:
        """
        Args:
            labels: The true token at each position to score, and -100 elsewhere.
            time: Each row's diffusion time. Only a time-conditioned model needs it.
            feedback_rows: True for rows whose masks get feedback from a first pass, run without gradients.
            return_logits: False projects only the labelled positions onto the vocabulary.
        """
        self.check_input(input_ids, attention_mask)
        scored = None if labels is None else self._labelled_positions(labels, input_ids)
        prediction = None
        if feedback_rows is not None and self.config.feedback != "none":
            prediction = self._first_pass(input_ids, attention_mask, time, feedback_rows)
        embeddings, share, norm_ratio = self.embed(input_ids, prediction)
        hidden = self.encode(embeddings, self.layout(input_ids, attention_mask), time)

        loss = token_nll = None
        if labels is not None and scored is not None:
            logits = self.lm_head(hidden.flatten(0, 1).index_select(0, scored))
            nll = cross_entropy(logits, labels.flatten()[scored], self.config.mask_token_id)
            loss, token_nll = nll.sum() / max(len(nll), 1), _spread(nll, scored, input_ids)
        if prediction is not None:
            share, norm_ratio = (_spread(part, prediction.positions, input_ids) for part in (share, norm_ratio))
        return SSMMDLMOutput(loss, self.lm_head(hidden) if return_logits else None, token_nll, share, norm_ratio)


def _spread(values: Any, positions: Tensor, like: Tensor) -> Tensor:
    """Zeros in the shape of `like`, with `values` at its flattened `positions`."""
    return values.new_zeros(like.numel()).index_copy(0, positions, values).view(like.shape)
