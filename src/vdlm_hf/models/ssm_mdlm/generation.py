"""`generate`: free samples, continuations and infilling, in windows when the output outgrows the context."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from ..batching import CPU_BATCH_TOKENS, batches_by_length, length_mask
from ..conversations import Prompts, as_prompts
from ..generation import SettingsGenerationMixin, evaluation_mode
from ..vdlm.streaming import SpanStream
from .denoising import KNOWN, Denoiser
from .prompts import boundary_ids, decode_outputs, encode_prompts
from .settings import SSMMDLMGenerationConfig

if TYPE_CHECKING:
    from .modeling import SSMMDLM


@dataclass
class SSMMDLMGenerateOutput(ModelOutput):
    """
    Attributes:
        sequences: The input, column for column, with its masks filled; then the new tokens.
        attention_mask: 0 at the padding in `sequences`.
        texts: With a tokenizer: a prompt's continuation up to its end-of-text token, or else the whole row.
        trace: With `return_trace`: the batch at the start and after each step that revealed something.
        scores: For each row, the product of the probabilities that its text's tokens had when they were revealed, the
            end of the text included, before `temperature` and the filters. In fp64, since a long product is tiny.
    """

    sequences: Tensor
    attention_mask: Tensor | None = None
    texts: list[str] | None = None
    trace: Tensor | None = None
    scores: Tensor | None = None


class SSMMDLMGenerationMixin(SettingsGenerationMixin):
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
        **options: Any,
    ) -> SSMMDLMGenerateOutput:
        """Fill the masks in texts or ids, continue them, answer conversations, or with no input sample freely.

        Input with masks is only filled, unless the call gives `max_new_tokens`. `options` are the fields of
        `SSMMDLMGenerationConfig`; they override `generation_config`, which replaces the model's own. Tokens are
        revealed in no fixed order, so a `streamer` gets the text in one piece.
        """
        model = cast("SSMMDLM", self)
        settings = (generation_config or self.generation_config).overridden(**options)
        if inputs is not None and input_ids is not None:
            raise ValueError("Pass either inputs or input_ids, not both.")
        given = input_ids if inputs is None else inputs
        prompts = given if given is None or isinstance(given, Tensor) else as_prompts(given)[0]
        ids, real = _as_batch(model, prompts, attention_mask)
        ids, real = (tensor.repeat_interleave(settings.num_return_sequences, 0) for tensor in (ids, real))
        stream = None if streamer is None else _open_stream(model, streamer, prompts, ids, real)

        has_masks = model.masked_positions(ids, real).any(-1)
        new_counts = _new_token_counts(model, prompts, real, has_masks, settings, options.get("max_new_tokens"))
        is_new = length_mask(new_counts, int(new_counts.max()))
        blanks = torch.where(is_new, model.config.mask_token_id, model.padding_id)
        prompt_width = ids.shape[1]
        sequences, real = torch.cat([ids, blanks], 1), torch.cat([real, is_new], 1)

        if (seed := settings.seed) is None:
            # The ancestral order is random too, and whoever turns sampling off expects one text.
            seed = 0 if settings.do_sample is False else int(torch.randint(2**62, ()))
        log_probs = torch.empty_like(sequences, dtype=torch.float32)
        generator, reveal_steps = torch.Generator(model.device).manual_seed(seed), torch.empty_like(sequences)
        most_tokens = CPU_BATCH_TOKENS if model.device.type == "cpu" else real.numel()
        with evaluation_mode(model):
            for rows in map(sorted, batches_by_length(real.sum(-1).tolist(), most_tokens, settings.batch_size)):
                filled = _filled(model, sequences[rows], real[rows], settings, generator)
                sequences[rows], reveal_steps[rows], log_probs[rows] = filled

        output = SSMMDLMGenerateOutput(sequences=sequences, attention_mask=real.long())
        if model.tokenizer is not None:
            output["texts"] = decode_outputs(model.tokenizer, sequences, real, prompt_width, has_masks)
        if settings.return_trace:
            steps = torch.cat([reveal_steps.new_tensor([KNOWN]), reveal_steps.flatten()]).unique()
            output["trace"] = torch.where(reveal_steps > steps[:, None, None], model.config.mask_token_id, sequences)
        is_continuation = ~has_masks & (real[:, :prompt_width].sum(-1) > 1)
        end = model.config.eos_token_id if model.tokenizer is None else boundary_ids(model.tokenizer)[1]
        if end is not None:
            ends = (sequences == end) & (reveal_steps != KNOWN) & is_continuation[:, None]
            log_probs.masked_fill_(ends.cumsum(-1) > ends.long(), 0)
        output["scores"] = log_probs.sum(-1, dtype=torch.float64).exp()
        if stream is not None:
            stream.end(output["texts"][0])
        return output


def _open_stream(
    model: "SSMMDLM", streamer: BaseStreamer, prompts: list[str] | Tensor | None, ids: Tensor, real: Tensor
) -> SpanStream:
    if model.tokenizer is None:
        raise ValueError("A `streamer` needs text, but this model has no tokenizer. Call model.use_tokenizer.")
    if len(ids) > 1:
        raise ValueError(f"A `streamer` takes one text, not {len(ids)}. Pass one prompt, with num_return_sequences=1.")
    prompt = prompts[0] if isinstance(prompts, list) else model.tokenizer.decode(ids[real], skip_special_tokens=True)
    return SpanStream(streamer, model.tokenizer, prompt)


def _as_batch(
    model: "SSMMDLM", prompts: list[str] | Tensor | None, attention_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Token ids, and where they are not padding, on the model's device."""
    if prompts is None:
        ids = torch.empty(1, 0, dtype=torch.long, device=model.device)
        return ids, ids.bool()
    if not isinstance(prompts, Tensor):
        prompts, attention_mask = encode_prompts(model.tokenizer, prompts)
    model.check_input(prompts, attention_mask)
    real = torch.ones_like(prompts) if attention_mask is None else attention_mask
    return prompts.to(model.device, torch.long), real.to(model.device, torch.bool)


def _new_token_counts(
    model: "SSMMDLM",
    prompts: object,
    real: Tensor,
    has_masks: Tensor,
    settings: SSMMDLMGenerationConfig,
    requested: int | None,
) -> Tensor:
    lengths = real.sum(-1)
    if prompts is None and settings.max_new_tokens == 0:
        raise ValueError("With no input and max_new_tokens=0 there is nothing to generate.")
    if requested is not None:
        return torch.full_like(lengths, requested)
    if isinstance(prompts, Tensor):
        # A row that happens to have no mask must not change the shape of a batch that is being filled in.
        return torch.full_like(lengths, 0 if has_masks.any() else settings.max_new_tokens or 0)
    if settings.max_new_tokens is not None:
        return torch.where(has_masks, 0, settings.max_new_tokens)
    room = model.config.max_position_embeddings - lengths
    if ((room == 0) & ~has_masks).any():
        raise ValueError("A prompt fills the context and leaves no room. Pass max_new_tokens to go beyond it.")
    return torch.where(has_masks, 0, room)


def _filled(
    model: "SSMMDLM", sequences: Tensor, real: Tensor, settings: SSMMDLMGenerationConfig, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """`sequences`, filled in place by sliding a window along each row, with each token's step and log-probability."""
    context, device = model.config.max_position_embeddings, sequences.device
    stride = settings.stride or max(1, context // 2)
    if stride > context:
        raise ValueError(f"stride ({stride}) cannot exceed the model's context of {context} tokens.")

    lengths = real.sum(-1)
    longest = int(lengths.max())
    real_columns = (~real).argsort(dim=-1, stable=True)
    offsets = torch.arange(min(longest, context), device=device)
    reveal_steps = torch.full_like(sequences, KNOWN)
    log_probs = torch.zeros_like(sequences, dtype=torch.float32)
    for window, end in enumerate(range(context, max(longest, context) + stride, stride)):
        rows = (lengths > (end - stride if window else 0)).nonzero()
        ranks = (lengths[rows].clamp(max=end) - context).clamp(min=0) + offsets
        columns = real_columns[rows, ranks]
        denoiser = Denoiser(model, sequences[rows, columns], ranks < lengths[rows], settings, generator)
        denoiser.run()
        sequences[rows, columns] = denoiser.input_ids
        log_probs[rows, columns] += denoiser.log_probs
        steps = denoiser.reveal_steps
        reveal_steps[rows, columns] = torch.where(
            steps == KNOWN, reveal_steps[rows, columns], steps + window * (settings.num_steps + 1)
        )
    return sequences, reveal_steps, log_probs
