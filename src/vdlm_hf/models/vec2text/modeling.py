"""`Vec2TextCorrector`: a hypothesizer and a corrector that invert one encoder."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForSeq2SeqLM, T5Config
from transformers.utils import ModelOutput

from ..attention import HEAD_SIZE
from ..encoder import SpanEncoder
from ..growing import grow_rows
from ..pretrained import load_pretrained, load_tokenizer
from ..with_encoder import RENDERER_TOKENIZER_FOLDER, ModelWithEncoder
from .configuration import Vec2TextConfig, require_t5
from .context import ContextEmbeddings, SpanTokens
from .generation import InversionConfig, Vec2TextGenerationMixin
from .lean_t5 import LeanT5
from .networks import Corrector, Hypothesizer, favour_neighbours
from .tokenization import encode_texts, tokenizer_that_writes, train_tokenizer, with_byte_fallback


class PlansInContext(NamedTuple):
    """Whole plans to teacher-force. `latents` is [rows, slots, size]; `steps` says when each slot is written."""

    prompt_ids: torch.Tensor
    prompt_mask: torch.Tensor
    spans: SpanTokens
    latents: torch.Tensor
    steps: torch.Tensor


@dataclass
class Vec2TextOutput(ModelOutput):
    """`plan_logits` are [tokens, vocabulary], for the labels of `plans` without their padding."""

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    plan_logits: torch.Tensor | None = None


class Vec2TextCorrector(ModelWithEncoder, Vec2TextGenerationMixin):
    """Turns embeddings back into text: a first guess, then corrections that compare its embedding with the target."""

    config_class = Vec2TextConfig
    config: Vec2TextConfig
    generation_config_class = InversionConfig
    main_input_name = "embeddings"

    def __init__(self, config: Vec2TextConfig, encoder: SpanEncoder | None = None) -> None:
        super().__init__(config)
        self.tokenizer: Any = None
        self.encoder = encoder or SpanEncoder(config.encoder_config)
        self.hypothesizer, self.corrector = Hypothesizer(config), Corrector(config)
        config.encoder_config = self.encoder.config
        self.post_init()

    @classmethod
    def from_scratch(
        cls,
        encoder: SpanEncoder,
        texts: Sequence[str],
        *,
        hidden_size: int = 128,
        num_layers: int = 2,
        vocab_size: int = 2048,
        repeat_tokens: int = 4,
        prompts: Sequence[str] | None = None,
    ) -> Self:
        """A new renderer, with a tokenizer trained on `texts`. Given `prompts` as well, it reads its context."""
        if hidden_size < HEAD_SIZE or num_layers < 1:
            raise ValueError(f"A renderer needs a width of at least {HEAD_SIZE} and at least one layer.")
        tokenizer = train_tokenizer([*texts, *(prompts or ())], vocab_size, for_copying=prompts is not None)
        t5_config = T5Config(
            vocab_size=len(tokenizer),
            d_model=hidden_size,
            d_kv=HEAD_SIZE,
            d_ff=4 * hidden_size,
            num_layers=num_layers,
            num_heads=hidden_size // HEAD_SIZE,
            dropout_rate=0.0,
            decoder_start_token_id=tokenizer.pad_token_id,
        )
        model = cls._around(encoder, t5_config, tokenizer, repeat_tokens)
        for network in (model.hypothesizer, model.corrector):
            favour_neighbours(network.t5)
        if prompts is not None:
            model.add_context(is_trained=False)
        model.learn_to_write(texts)
        return model

    @classmethod
    def from_backbone(cls, encoder: SpanEncoder, backbone: str, *, repeat_tokens: int = 4) -> Self:
        """A new renderer whose two T5 models start from a pretrained one."""
        require_t5(AutoConfig.from_pretrained(backbone, trust_remote_code=False))
        t5 = load_pretrained(AutoModelForSeq2SeqLM, backbone, dtype=torch.float32)
        tokenizer = load_tokenizer(backbone)
        tied = t5.lm_head.weight is t5.shared.weight
        model = cls._around(encoder, t5.config, tokenizer, repeat_tokens, backbone=backbone, tie_lm_head=tied)
        for network in (model.hypothesizer, model.corrector):
            network.t5.load_state_dict(t5.state_dict())
        return model

    @classmethod
    def _around(
        cls, encoder: SpanEncoder, t5_config: Any, tokenizer: Any, repeat_tokens: int, **settings: Any
    ) -> Self:
        config = Vec2TextConfig(
            encoder_config=copy.deepcopy(encoder.config),
            hypothesizer_config=copy.deepcopy(t5_config),
            corrector_config=copy.deepcopy(t5_config),
            hypothesizer_repeat_tokens=repeat_tokens,
            corrector_repeat_tokens=repeat_tokens,
            projection_size=max(encoder.config.output_size, 2 * t5_config.d_model),
            corrector_is_trained=False,
            **settings,
        )
        model = cls(config, encoder).to(encoder.device)
        model.tokenizer = tokenizer
        return model.eval()

    @property
    def embedder(self) -> Any:
        """The encoder's text model, under the name that code written for vec2text uses."""
        return self.encoder.backbone

    @property
    def embedder_tokenizer(self) -> Any:
        return self.encoder.tokenizer

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.hypothesizer.t5.shared

    def tokenizer_owners(self) -> dict[str, Any]:
        return {"": self.encoder, RENDERER_TOKENIZER_FOLDER: self}

    @property
    def reads_context(self) -> bool:
        return self.config.reads_context

    def add_context(self, is_trained: bool = True) -> None:
        """Let the hypothesizer read the prompt and the committed spans, once it has been trained to."""
        if not self.reads_context:
            table = self.hypothesizer.t5.shared.weight
            if self.config.backbone:
                # After its start token a pretrained T5 begins its text again. After a full stop it goes on.
                self.config.continuation_token_id = encode_texts(self.tokenizer, ["a."])[0][-2]
            self.hypothesizer.context = ContextEmbeddings(self.config).to(table)
            self.hypothesizer.context.initialize(table, is_trained)
            known, (spread, mean) = len(self.tokenizer), torch.std_mean(table.detach(), 0)
            self.config.reads_context, self.tokenizer = True, with_byte_fallback(self.tokenizer)
            self._grow_tables()
            # Bytes must be told apart in a prompt from the first step, so they start as far apart as other tokens.
            new = table.data[known : len(self.tokenizer)]
            new.copy_(mean + spread * torch.randn_like(new))

    def set_dropout(self, rate: float) -> None:
        for t5 in (self.hypothesizer.t5, self.corrector.t5):
            t5.config.dropout_rate = rate
            for module in t5.modules():
                if isinstance(module, torch.nn.Dropout):
                    module.p = rate
                elif isinstance(getattr(module, "dropout", None), float):
                    # Attention keeps its rate as a number.
                    module.dropout = rate

    def context(self) -> ContextEmbeddings:
        if self.hypothesizer.context is None:
            raise ValueError("This renderer reads latents alone. Train it with --renderer_context true.")
        return self.hypothesizer.context

    def context_t5(self, for_inference: bool = False) -> LeanT5:
        return LeanT5(self.hypothesizer.t5, self.config.max_text_tokens, torch.float32 if for_inference else None)

    def learn_to_write(self, texts: Sequence[str]) -> None:
        """Make room for `texts`: in the tokenizer, the token tables and the length limit."""
        self.tokenizer = tokenizer_that_writes(self.tokenizer, texts)
        self._grow_tables()
        longest = max(map(len, encode_texts(self.tokenizer, texts)))
        # What is copied from a new prompt can take far more tokens than any span of the training data.
        room = longest + 32 if self.reads_context else longest // 4 + 2
        self.config.max_text_tokens = max(self.config.max_text_tokens, longest + room)

    def _grow_tables(self) -> None:
        for t5 in (self.hypothesizer.t5, self.corrector.t5):
            for table in (t5.shared, t5.encoder.embed_tokens, t5.decoder.embed_tokens, t5.lm_head):
                grow_rows(table, len(self.tokenizer))
            t5.config.vocab_size = t5.shared.num_embeddings

    def start_corrector_from_hypothesizer(self) -> None:
        """Copy what the two networks have in common, so that the corrector need not learn the language again."""
        self.corrector.t5.load_state_dict(self.hypothesizer.t5.state_dict())
        self.corrector.target.load_state_dict(self.hypothesizer.target.state_dict())

    def forward(
        self,
        embeddings: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        hypothesis_embeddings: torch.Tensor | None = None,
        hypothesis_ids: torch.Tensor | None = None,
        plans: PlansInContext | None = None,
    ) -> Vec2TextOutput:
        """Teacher-force `labels` (padded with -100): on the corrector given a hypothesis, else on the hypothesizer.

        `plans` are teacher-forced in their context, beside those or alone.
        """
        plan_logits = None if plans is None else self.context()(self.context_t5(), *plans)
        if embeddings is None or labels is None:
            if plans is None:
                raise ValueError("Pass `embeddings` with their `labels`, or `plans`.")
            return Vec2TextOutput(plan_logits=plan_logits)
        if hypothesis_ids is None:
            t5, (inputs, mask) = self.hypothesizer.t5, self.hypothesizer(embeddings)
        else:
            t5, (inputs, mask) = self.corrector.t5, self.corrector(embeddings, hypothesis_embeddings, hypothesis_ids)
        logits = t5(
            inputs_embeds=inputs,
            attention_mask=mask.long(),
            decoder_input_ids=t5.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits.float()
        return Vec2TextOutput(F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits, plan_logits)
