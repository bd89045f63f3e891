"""`generate`: free samples, continuations, infilling and conversations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from ..batching import ACCELERATOR_BATCH_TOKENS, CPU_BATCH_TOKENS, batches_by_length, pad_ids
from ..conversations import ConversationText, Prompts, as_prompts
from ..generation import SettingsGenerationMixin, evaluation_mode
from ..vdlm.streaming import WHOLE_WORDS, SpanStream
from .chat import encode_conversations
from .choices import LogitsProcessor, TokenChooser
from .denoising import KNOWN
from .network import DenoisingNetwork
from .prompts import boundary_ids, decode_ids, encode_prompts, has_blanks
from .settings import SSMMDLMGenerationConfig
from .windows import Row, write

CPU = torch.device("cpu")


@dataclass
class SSMMDLMGenerateOutput(ModelOutput):
    """
    Attributes:
        sequences: The input, column for column, with its masks filled; then the new tokens, as far as any row went.
        attention_mask: 0 at the padding in `sequences`.
        texts: With a tokenizer: a prompt's continuation up to its end-of-text token, or else the whole row.
        trace: With `return_trace`: the batch at the start and after each step that revealed something.
        scores: For each row, the product of the probabilities that its text's tokens had when they were revealed, the
            end of the text included, before `temperature` and the filters. In fp64 on the CPU: a long product is tiny.
        tokens_per_forward: For each row, those tokens' number over the number of passes that it took.
    """

    sequences: Tensor
    attention_mask: Tensor | None = None
    texts: list[str] | None = None
    trace: Tensor | None = None
    scores: Tensor | None = None
    tokens_per_forward: Tensor | None = None


class SSMMDLMGenerationMixin(SettingsGenerationMixin, DenoisingNetwork):
    generation_config_class = SSMMDLMGenerationConfig

    @torch.no_grad()
    def generate(
        self,
        inputs: Prompts | Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        generation_config: SSMMDLMGenerationConfig | None = None,
        streamer: BaseStreamer | None = None,
        logits_processor: Sequence[LogitsProcessor] | None = None,
        **options: Any,
    ) -> SSMMDLMGenerateOutput:
        """Fill the masks in texts or ids, continue them, answer conversations, or with no input sample freely.

        Input with masks is only filled, unless the call gives `max_new_tokens`. `options` are the fields of
        `SSMMDLMGenerationConfig`; they override `generation_config`, which replaces the model's own. A `streamer`
        gets the text block by block. Each `logits_processor` gets one row for each position, with the ids on its left.
        """
        settings = (generation_config or self.generation_config).overridden(**options)
        if inputs is not None and input_ids is not None:
            raise ValueError("Pass either inputs or input_ids, not both.")
        if (settings.stride or 0) > (context := self.config.max_position_embeddings):
            raise ValueError(f"stride ({settings.stride}) cannot exceed the model's context of {context} tokens.")
        given = input_ids if inputs is None else inputs
        prompts = given if given is None or isinstance(given, Tensor) else as_prompts(given)[0]
        requested = options.get("max_new_tokens")
        ids, real = self._as_batch(prompts, attention_mask, settings, requested)
        ids, real = (tensor.repeat_interleave(settings.num_return_sequences, 0) for tensor in (ids, real))
        rows = self._rows(prompts, ids, real, settings, requested)
        stream = None if streamer is None else self._open_stream(streamer, prompts, rows)

        if (seed := settings.seed) is None:
            # The ancestral order is random too, and whoever turns sampling off expects one text.
            seed = 0 if settings.do_sample is False else int(torch.randint(2**62, ()))
        processors = LogitsProcessorList(logits_processor) if logits_processor else None
        chooser = TokenChooser(self, settings, torch.Generator().manual_seed(seed), processors)
        # What a pass runs: with blocks, at most the prompt and one block.
        widths = [row.given + (self.config.block_size or row.next_canvas(self.config, settings)) for row in rows]
        most_tokens = CPU_BATCH_TOKENS if self.device.type == "cpu" else settings.batch_size * ACCELERATOR_BATCH_TOKENS
        show = None if stream is None else partial(self._show, stream, rows[0])
        with evaluation_mode(self):
            for batch in batches_by_length(widths, most_tokens, settings.batch_size):
                write(chooser, [rows[index] for index in sorted(batch)], show)

        output = self._output(rows, ids, real, settings.return_trace)
        if stream is not None:
            stream.end(output["texts"][0])
        return output

    def prompt_ids(self, prompts: Sequence[str], chat: bool = False, closes_blanks: bool = False) -> list[list[int]]:
        """Each prompt's ids. A conversation, and with `chat` any prompt without blanks, goes through the template."""
        ids, real = encode_prompts(self.tokenizer, prompts)
        assert self.tokenizer is not None
        rows = _unpadded(ids, real)
        conversations = {}
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, ConversationText):
                conversations[index] = prompt.turns
            elif has_blanks(self.tokenizer, prompt):
                rows[index] += boundary_ids(self.tokenizer)[1:] * closes_blanks
            elif chat and prompt:
                conversations[index] = [{"role": "user", "content": prompt}]
        encoded = encode_conversations(self.tokenizer, [*conversations.values()], self.config.uses_chat_template)
        for index, row in zip(conversations, encoded, strict=True):
            rows[index] = row
        return rows

    def _as_batch(
        self,
        prompts: list[str] | Tensor | None,
        attention_mask: Tensor | None,
        settings: SSMMDLMGenerationConfig,
        requested: int | None,
    ) -> tuple[Tensor, Tensor]:
        """Token ids, and where they are not padding, on the CPU."""
        if attention_mask is not None and not isinstance(prompts, Tensor):
            raise ValueError("attention_mask belongs to input_ids. With text, leave it out.")
        if prompts is None:
            first = self.config.bos_token_id if self.tokenizer is None else boundary_ids(self.tokenizer)[0]
            start = [first] if self.config.keeps_first_token and first is not None else []
            return pad_ids([start], self.padding_id, CPU)
        if not isinstance(prompts, Tensor):
            # A masked LM has only ever filled texts that were closed.
            closes_blanks = self.config.backbone_kind == "masked" and not requested
            prompts, attention_mask = pad_ids(
                self.prompt_ids(prompts, settings.chat, closes_blanks), self.padding_id, CPU
            )
        self.check_input(prompts, attention_mask)
        real = torch.ones_like(prompts) if attention_mask is None else attention_mask
        return prompts.cpu().long(), real.cpu().bool()

    def _rows(
        self, prompts: object, ids: Tensor, real: Tensor, settings: SSMMDLMGenerationConfig, requested: int | None
    ) -> list[Row]:
        lengths, masks = real.sum(-1), self.masked_positions(ids, real).sum(-1)
        has_masks = masks > 0
        if prompts is None and settings.max_new_tokens == 0:
            raise ValueError("With no input and max_new_tokens=0 there is nothing to generate.")
        if requested is not None:
            budgets = torch.full_like(lengths, requested)
        elif isinstance(prompts, Tensor):
            # A row that happens to have no mask must not change the shape of a batch that is being filled in.
            budgets = torch.full_like(lengths, 0 if has_masks.any() else settings.max_new_tokens or 0)
        elif settings.max_new_tokens is not None:
            budgets = torch.where(has_masks, 0, settings.max_new_tokens)
        else:
            budgets = torch.where(has_masks, 0, self.config.max_position_embeddings - lengths)
            if ((budgets == 0) & ~has_masks).any():
                raise ValueError("A prompt fills the context and leaves no room. Pass max_new_tokens to go beyond it.")
        end = self.config.eos_token_id if self.tokenizer is None else boundary_ids(self.tokenizer)[1]
        # A row of masks alone is a free sample, and so is one that holds only its opening token.
        return [
            Row(tokens, budget, -1 if end is None or count or len(tokens) < 2 else end, 0 < count < len(tokens))
            for tokens, budget, count in zip(_unpadded(ids, real), budgets.tolist(), masks.tolist(), strict=True)
        ]

    def _open_stream(self, streamer: BaseStreamer, prompts: list[str] | Tensor | None, rows: list[Row]) -> SpanStream:
        if self.tokenizer is None:
            raise ValueError("A `streamer` needs text, but this model has no tokenizer. Call model.use_tokenizer.")
        if len(rows) > 1:
            raise ValueError(
                f"A `streamer` takes one text, not {len(rows)}. Pass one prompt, with num_return_sequences=1."
            )
        prompt = prompts[0] if isinstance(prompts, list) else decode_ids(self.tokenizer, rows[0].tokens)
        return SpanStream(streamer, self.tokenizer, prompt)

    def _show(self, stream: SpanStream, row: Row, settled: list[int]) -> None:
        # Later tokens may still change how the last word decodes.
        if words := WHOLE_WORDS.match(decode_ids(stream.tokenizer, settled[row.text_span(settled)])):
            stream.update(words[0])

    def _output(self, rows: list[Row], ids: Tensor, real: Tensor, with_trace: bool) -> SSMMDLMGenerateOutput:
        new_ids, is_new = pad_ids([row.tokens[row.given :] for row in rows], self.padding_id, CPU)
        sequences, real = torch.cat([ids, new_ids], 1), torch.cat([real, is_new], 1)
        sequences[real] = torch.tensor([token for row in rows for token in row.tokens], dtype=torch.long)
        spans = [(row, row.text_span(row.tokens)) for row in rows]
        written = [sum(step != KNOWN for step in row.reveal_steps[span]) / max(row.passes, 1) for row, span in spans]
        output = SSMMDLMGenerateOutput(sequences.to(self.device), real.long().to(self.device))
        if self.tokenizer is not None:
            output["texts"] = [decode_ids(self.tokenizer, row.tokens[span]) for row, span in spans]
        if with_trace:
            reveal_steps = torch.full_like(sequences, KNOWN)
            reveal_steps[real] = torch.tensor([step for row in rows for step in row.reveal_steps], dtype=torch.long)
            steps = torch.cat([torch.tensor([KNOWN]), reveal_steps.flatten()]).unique()
            trace = torch.where(reveal_steps > steps[:, None, None], self.config.mask_token_id, sequences)
            output["trace"] = trace.to(self.device)
        output["scores"] = torch.tensor(
            [math.exp(sum(row.log_probs[span])) for row, span in spans], dtype=torch.float64
        )
        output["tokens_per_forward"] = torch.tensor(written)
        return output


def _unpadded(ids: Tensor, real: Tensor) -> list[list[int]]:
    return [list(compress(row, is_real)) for row, is_real in zip(ids.tolist(), real.tolist(), strict=True)]
