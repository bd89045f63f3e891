"""Rows as ids for a model, and what the model takes from its training rows: tokens, a length and a sampler."""

from itertools import islice

from datasets import Dataset

from ...data.columns import column_names
from ...data.examples import as_dataset
from ...data.packing import fill_completions, longest_completion, read_texts, require_scored_tokens, tokenize_rows
from ...data.streaming import head, is_stream
from ...models.conversations import ConversationText
from ...models.ssm_mdlm import SSMMDLM
from .arguments import SSMMDLMTrainingArguments

MOST_SURVEYED_ROWS = 200_000


def training_rows(model: SSMMDLM, rows: Dataset, args: SSMMDLMTrainingArguments, may_grow: bool) -> Dataset:
    """`tokenized`, after the model's vocabulary and generation settings have been fitted to the rows."""
    sample, config, settings = as_dataset(head(rows, args.stream_sample_rows)), model.config, model.generation_config
    if "input_ids" in sample.column_names:
        return tokenized(model, rows, args)
    texts = list(islice(read_texts(sample), MOST_SURVEYED_ROWS))
    prompts = [prompt for prompt, _ in texts if prompt is not None]
    if model.backbone.can_grow and args.extend_vocabulary and may_grow:
        model.extend_vocabulary(prompts, [target for _, target in texts])
    ids = _tokenize(model, sample, args, refuse_unknown=config.is_pretrained)
    if not prompts:
        # No row has a prompt that is read as one block, so none may be read so later.
        config.prompt_in_blocks = True
    if longest := longest_completion(ids):
        settings.max_new_tokens = settings.canvas_length = longest + -longest % (config.block_size or 1)
        settings.chat = all(isinstance(prompt, ConversationText) for prompt in prompts)
        if settings.order == "ancestral" and settings.block_size is None:
            # At random, the padding after a completion would be revealed before its text.
            settings.order = "confidence"
    return tokenized(model, rows, args) if is_stream(rows) else _filled(model, ids, args)


def tokenized(model: SSMMDLM, rows: Dataset, args: SSMMDLMTrainingArguments) -> Dataset:
    if not is_stream(rows):
        rows = as_dataset(rows)
    ids = _tokenize(model, rows, args)
    if "input_ids" not in column_names(rows):
        return _filled(model, ids, args)
    if not is_stream(rows):
        require_scored_tokens(ids, int(model.config.keeps_first_token))
    return ids


def _max_length(model: SSMMDLM, args: SSMMDLMTrainingArguments) -> int:
    context = model.config.max_position_embeddings
    if (args.max_length or context) > context:
        raise ValueError(f"max_length ({args.max_length}) exceeds the model's context of {context} tokens. Lower it.")
    return args.max_length or context


def _tokenize(model: SSMMDLM, rows: Dataset, args: SSMMDLMTrainingArguments, refuse_unknown: bool = False) -> Dataset:
    use_template = model.config.uses_chat_template
    return tokenize_rows(rows, model.tokenizer, _max_length(model, args), use_template, refuse_unknown)


def _filled(model: SSMMDLM, ids: Dataset, args: SSMMDLMTrainingArguments) -> Dataset:
    """With blocks, a completion needs end tokens only to the end of its last block."""
    block_size, settings = model.config.block_size, model.generation_config
    length = 0 if block_size else settings.canvas_length or settings.max_new_tokens
    if not args.fill_completions or not (length or block_size) or not (is_stream(ids) or longest_completion(ids)):
        return ids
    return fill_completions(ids, length, _max_length(model, args), block_size or 1)
