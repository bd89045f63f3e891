"""Options that the per-stage scripts and `vdlm train` share. Sizes left unset follow the data and the hardware."""

from dataclasses import dataclass

from ..options import option


@dataclass
class EncoderOptions:
    encoder: str | None = option(None, "The frozen text model of a new run. Default: all-MiniLM-L6-v2.")
    encoder_revision: str | None = option(None, "Its branch, tag or commit.")
    pooling: str | None = option(None, "mean, cls, lasttoken, ... Default: what suits the encoder.")
    store_encoder: bool | None = option(None, "Keep its weights in checkpoints. Default: up to 500M parameters.")
    encoder_dtype: str = option("auto", "The dtype of an encoder that is not stored.")
    encoder_device: str | None = option(None, "The device of an encoder that is not stored.")
    latent_size: int | None = option(
        None,
        "Whitened directions kept; 0 for raw embeddings. Default: half the planner's width, or 0 for a lone renderer.",
    )
    min_span_chars: int | None = option(None, "Shorter spans join a neighbour on their line. Default: 4.")
    max_span_chars: int | None = option(None, "Longer spans are cut. Default: 160.")
    cache_dir: str | None = option(None, "Where encoded texts are kept. Default: in the Hugging Face cache.")
    max_cache_gb: float = option(8.0, "Prompt states larger than this are computed on the fly instead.")


@dataclass
class MaskingOptions:
    masks_per_example: int = option(2, "Masks drawn for each example. They share the work on its prompt.")
    suffix_mask_share: float = option(0.25, "The share of masks that hide every slot from some span on.")
    stop_loss_weight: float = option(0.3, "The weight of the stop loss, the paper's λ_stop.")


@dataclass
class PlannerOptions(MaskingOptions):
    hidden_size: int | None = option(None, "The width of a new planner.")
    num_hidden_layers: int | None = option(None, "Its depth.")
    intermediate_size: int | None = option(None, "Its feed-forward width. Default: three times the width.")
    num_attention_heads: int | None = option(None, "Its query heads. Default: one for every 32 of the width.")
    num_key_value_heads: int | None = option(None, "Its key and value heads.")
    num_prompt_layers: int | None = option(None, "Its self-attention layers over the prompt.")
    num_slots: int | None = option(None, "The most spans in a plan. Default: enough for the data, up to 32.")
    max_prompt_tokens: int | None = option(None, "Longer prompts are refused. Default: 4096.")
    flow_head: bool = option(False, "Also train a flow-matching head, so that the planner can sample varied texts.")
    prompt_dropout: float | None = option(None, "Dropout on the prompt's token states.")


@dataclass
class RendererOptions:
    renderer_context: bool | None = option(
        None, "Read the prompt and the committed spans as well as the latent. Default: for a planner's new renderer."
    )
    renderer_backbone: str | None = option(None, "A pretrained T5 for a new renderer. Default: train from scratch.")
    renderer_hidden_size: int | None = option(None, "The width of a renderer trained from scratch.")
    renderer_num_layers: int | None = option(None, "The depth of its encoders and decoders.")
    renderer_vocab_size: int | None = option(None, "The most tokens in its tokenizer.")
    repeat_tokens: int | None = option(None, "How many T5 input positions one latent becomes. Default: 4.")
    renderer_dropout: float | None = option(
        None, "Its dropout. Default: 0.1 if it reads its context and the rows are few."
    )
    corrector_share: float | None = option(
        None, "The share of steps, at the end, that train the corrector. Default: 0.2, or 0 with `renderer_context`."
    )
    noise_level: float = option(0.8, "The highest latent noise, in standard deviations of the latents.")
    guess_share: float | None = option(
        None,
        "The share of targets that are a planner's own predictions. Default: 0.5, or 0.95 in context.",
    )
    renamed_share: float | None = option(
        None, "With `renderer_context`: the share of rows whose copied words get new names. Default: 0.5."
    )
    spliced_spans: int = option(0, "Further training spans, each one span's start and another's end.")
    paper_noise: float | None = option(None, "Use the paper's noise instead: this α, on the corrector alone.")
    self_correction_share: float = option(0.25, "The share of training hypotheses that are the corrector's own.")
