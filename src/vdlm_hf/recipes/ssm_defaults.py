"""The options of the S-SM recipe, and the sizes and rates that follow from the data, the backbone and the hardware."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ..data.packing import Texts
from ..models.attention import HEAD_SIZE
from ..models.hardware import default_device
from ..models.pretrained import load_tokenizer
from ..models.ssm_mdlm import SSMMDLM
from ..models.ssm_mdlm.prompts import add_mask_token
from ..models.vec2text.tokenization import train_tokenizer
from ..options import option, refuse_unused, require_at_least
from ..trainers.adapters import AdapterOptions
from ..trainers.sizing import Size
from ..trainers.ssm import SSMMDLMTrainingArguments
from ..trainers.ssm.model_init import SSMModelOptions, source_kind
from .options import RecipeOptions

BLOCK_SIZE, CONVOLUTION_REACH = 4, 4
# By the targets' characters. A CPU stops at the second size.
SIZES = (Size(2e6, 128, 3), Size(2e7, 256, 4), Size(2e8, 512, 8), Size(math.inf, 768, 12))
# Tokens of a new vocabulary for each unit of the model's width.
TOKENS_PER_WIDTH = 8
# With fewer rows than this, a run sees each many times.
FEW_ROWS = 5000
CPU_TEXT_LENGTH, TEXT_LENGTH = 128, 512
SCRATCH_RATE_TIMES_WIDTH, PRETRAINED_RATE, ADAPTER_RATE = 0.6, 2e-4, 1e-3
# Larger models take smaller steps.
PRETRAINED_RATE_PARAMETERS = 1.5e8
MOST_CPU_STEPS, MOST_PRETRAINED_CPU_STEPS, MOST_EPOCHS, LEAST_STEPS = 2500, 1500, 20, 1500


@dataclass(kw_only=True)
class SSMOptions(SSMModelOptions, AdapterOptions, RecipeOptions):
    model_name_or_path: str | None = option(
        None, "A masked or causal LM, an MDLM checkpoint or a model of ours. Default: a small new model."
    )
    max_length: int | None = option(None, "Tokens in a row. Default: the context; for plain text, at most 512.")
    gradient_accumulation_steps: int | None = option(None, "Batches in a step.")
    activation_checkpointing: bool = option(False, "Save memory by running each layer twice.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, block_size=0, max_length=3, gradient_accumulation_steps=1)
        if not self.use_peft:
            refuse_unused(self, [own.name for own in fields(AdapterOptions)], "--use_peft is not set")

    @property
    def on_cpu(self) -> bool:
        return self.use_cpu or default_device().type == "cpu"


def starting_model(options: SSMOptions, texts: Sequence[Texts]) -> SSMMDLM:
    """Completions are learnt as block diffusion, unless the options or a trained diffusion model say otherwise."""
    has_prompts, source = any(prompt is not None for prompt, _ in texts), options.model_name_or_path
    if source is not None or options.use_peft:
        model = options.load_model(source, options.use_peft)
        is_plain_lm = source is not None and source_kind(source) == "backbone" and not model.config.backbone_code
        if is_plain_lm and has_prompts and options.block_size is None and model.backbone.can_cache:
            model.config.block_size = model.config.block_size or BLOCK_SIZE
            model.check_attention()
        return model
    characters = sum(len(target) for _, target in texts)
    sizes = SIZES[:2] if options.on_cpu else SIZES
    size = next((size for size in sizes if characters <= size.up_to), sizes[-1])
    if options.tokenizer_name:
        tokenizer = load_tokenizer(options.tokenizer_name)
    else:
        corpus = [text for pair in texts for text in pair if text]
        tokenizer = train_tokenizer(corpus, TOKENS_PER_WIDTH * size.width, for_copying=has_prompts)
        # That tokenizer puts a space before the text that follows a blank, so the blank takes the one that is there.
        add_mask_token(tokenizer, takes_next_space=has_prompts)
    model = options.new_model(
        tokenizer,
        HEAD_SIZE,
        hidden_size=size.width,
        num_hidden_layers=size.layers,
        conditioning_size=8,
        max_position_embeddings=options.max_length or (4096 if has_prompts else _text_length(options)),
        dropout=0.1 if len(texts) < FEW_ROWS else 0.0,
        block_size=BLOCK_SIZE if has_prompts else None,
        right_shift_logits=has_prompts,
        convolution_reach=CONVOLUTION_REACH,
    )
    for layer in model.layers:
        layer.open_gates()
    return model


def _text_length(options: SSMOptions) -> int:
    return CPU_TEXT_LENGTH if options.on_cpu else TEXT_LENGTH


def training_arguments(
    options: SSMOptions, model: SSMMDLM, texts: Sequence[Texts], folder: str
) -> SSMMDLMTrainingArguments:
    config, parameters = model.config, model.num_parameters()
    # A small DiT was trained from scratch with Muon, and goes on so.
    use_muon = not config.is_pretrained and not config.converted_from and not options.use_peft
    if use_muon:
        rate = SCRATCH_RATE_TIMES_WIDTH / config.hidden_size
    else:
        rate = (ADAPTER_RATE if options.use_peft else PRETRAINED_RATE) * min(
            1, PRETRAINED_RATE_PARAMETERS / parameters
        ) ** 0.5
    batch_size = options.per_device_train_batch_size or (8 if options.on_cpu and not use_muon else 32)
    max_length = options.max_length
    if all(prompt is None for prompt, _ in texts):
        max_length = max_length or min(config.max_position_embeddings, _text_length(options))
    steps = max(LEAST_STEPS, MOST_EPOCHS * len(texts) // batch_size)
    if options.on_cpu:
        steps = min(steps, MOST_CPU_STEPS if use_muon else MOST_PRETRAINED_CPU_STEPS)
    return options.for_stage(
        SSMMDLMTrainingArguments,
        folder,
        options.max_steps or steps,
        use_muon=use_muon,
        learning_rate=rate if options.learning_rate is None else options.learning_rate,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        max_length=max_length,
        adam_beta2=0.98,
        weight_decay=0.05 if use_muon else 0.0,
        # The rate falls to zero at the end, which does what averaging would.
        ema_decay=0.0,
        feedback_probability=0.5,
        disable_dropout=len(texts) >= FEW_ROWS,
        train_sampling_strategy="group_by_length",
        logging_steps=25,
        save_total_limit=1,
        report_to="none",
    )
