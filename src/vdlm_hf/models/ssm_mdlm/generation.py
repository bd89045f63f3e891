"""`generate`: free samples, continuations and infilling, in windows when the output outgrows the context."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..batching import CPU_BATCH_TOKENS, batches_by_length, length_mask
from ..generation import SettingsGenerationMixin, evaluation_mode
from .denoising import KNOWN, Denoiser
from .prompts import decode_outputs, encode_prompts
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
    """

    sequences: Tensor
    attention_mask: Tensor | None = None
    texts: list[str] | None = None
    trace: Tensor | None = None


class SSMMDLMGenerationMixin(SettingsGenerationMixin):
    generation_config_class = SSMMDLMGenerationConfig

    @torch.no_grad()
    def generate(
        self,
        inputs: str | Sequence[str] | Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        generation_config: SSMMDLMGenerationConfig | None = None,
        **options: Any,
    ) -> SSMMDLMGenerateOutput:
        """Fill the masks in texts or ids, continue them, or with no input sample freely.

        Input with masks is only filled, unless the call gives `max_new_tokens`. `options` are the fields of
        `SSMMDLMGenerationConfig`; they override `generation_config`, which replaces the model's own.
        """
        model = cast("SSMMDLM", self)
        settings = (generation_config or self.generation_config).overridden(**options)
        if inputs is not None and input_ids is not None:
            raise ValueError("Pass either inputs or input_ids, not both.")
        prompts = input_ids if inputs is None else inputs
        ids, real = _as_batch(model, prompts, attention_mask)
        ids, real = (tensor.repeat_interleave(settings.num_return_sequences, 0) for tensor in (ids, real))

        has_masks = model.masked_positions(ids, real).any(-1)
        new_counts = _new_token_counts(model, prompts, real, has_masks, settings, options.get("max_new_tokens"))
        is_new = length_mask(new_counts, int(new_counts.max()))
        blanks = torch.where(is_new, model.config.mask_token_id, model.padding_id)
        prompt_width = ids.shape[1]
        sequences, real = torch.cat([ids, blanks], 1), torch.cat([real, is_new], 1)

        seed = int(torch.randint(2**62, ())) if settings.seed is None else settings.seed
        generator, reveal_steps = torch.Generator(model.device).manual_seed(seed), torch.empty_like(sequences)
        most_tokens = CPU_BATCH_TOKENS if model.device.type == "cpu" else real.numel()
        with evaluation_mode(model):
            for rows in map(sorted, batches_by_length(real.sum(-1).tolist(), most_tokens, settings.batch_size)):
                sequences[rows], reveal_steps[rows] = _filled(model, sequences[rows], real[rows], settings, generator)

        output = SSMMDLMGenerateOutput(sequences=sequences, attention_mask=real.long())
        if model.tokenizer is not None:
            output["texts"] = decode_outputs(model.tokenizer, sequences, real, prompt_width, has_masks)
        if settings.return_trace:
            steps = torch.cat([reveal_steps.new_tensor([KNOWN]), reveal_steps.flatten()]).unique()
            output["trace"] = torch.where(reveal_steps > steps[:, None, None], model.config.mask_token_id, sequences)
        return output


def _as_batch(
    model: "SSMMDLM", prompts: str | Sequence[str] | Tensor | None, attention_mask: Tensor | None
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
) -> tuple[Tensor, Tensor]:
    """`sequences`, filled in place by sliding a window along each row's real tokens, and when each was revealed."""
    context, device = model.config.max_position_embeddings, sequences.device
    stride = settings.stride or max(1, context // 2)
    if stride > context:
        raise ValueError(f"stride ({stride}) cannot exceed the model's context of {context} tokens.")

    lengths = real.sum(-1)
    longest = int(lengths.max())
    real_columns = (~real).argsort(dim=-1, stable=True)
    offsets = torch.arange(min(longest, context), device=device)
    reveal_steps = torch.full_like(sequences, KNOWN)
    for window, end in enumerate(range(context, max(longest, context) + stride, stride)):
        rows = (lengths > (end - stride if window else 0)).nonzero()
        ranks = (lengths[rows].clamp(max=end) - context).clamp(min=0) + offsets
        columns = real_columns[rows, ranks]
        denoiser = Denoiser(model, sequences[rows, columns], ranks < lengths[rows], settings, generator)
        denoiser.run()
        sequences[rows, columns] = denoiser.input_ids
        steps = denoiser.reveal_steps
        reveal_steps[rows, columns] = torch.where(
            steps == KNOWN, reveal_steps[rows, columns], steps + window * (settings.num_steps + 1)
        )
    return sequences, reveal_steps
