"""Grow a trained renderer to a larger T5's shape, so that it costs what that T5 costs and still writes the same."""

import copy
import re

import torch

from vdlm_hf import Vec2TextCorrector

T5_SMALL = {"d_model": 512, "d_kv": 64, "d_ff": 2048, "num_heads": 8, "num_layers": 6, "num_decoder_layers": 6}
T5_BASE = {"d_model": 768, "d_kv": 64, "d_ff": 3072, "num_heads": 12, "num_layers": 12, "num_decoder_layers": 12}
TRAINED_WIDTH, TRAINED_HEADS = 256, 8
# The added layers are random. At this scale they touch every logit, but seldom change a token.
ADDED_LAYER_SCALE = 0.05


def widened(name: str, weight: torch.Tensor, copies: int) -> torch.Tensor:
    """`weight` for a T5 that computes the same, in which each unit stands `copies` times, and twice within a head."""
    if "relative_attention_bias" in name:
        return weight
    if ".t5." not in name and "layer_norm" not in name:
        return weight.repeat_interleave(copies, 0) if "out_proj" in name else weight
    if weight.ndim == 2 and ".block." in name:
        rows, columns = (2 if re.search(pattern, name) else copies for pattern in (r"\.[qkv]\.", r"\.o\."))
        return weight.repeat_interleave(rows, 0).repeat_interleave(columns, 1) / columns / (2 if ".q." in name else 1)
    # Logits sum more terms, and T5 divides them by the root of the width.
    return weight.repeat_interleave(copies, -1) / (copies**0.5 if "decoder.final_layer_norm" in name else 1)


@torch.no_grad()
def grown(renderer: Vec2TextCorrector, shape: dict[str, int], latent_size: int | None = None) -> Vec2TextCorrector:
    """Further heads, and further coordinates of a `latent_size`, get zeros."""
    config, trained = copy.deepcopy(renderer.config), renderer.state_dict()
    if (config.corrector_config.d_model, config.corrector_config.num_heads) != (TRAINED_WIDTH, TRAINED_HEADS):
        raise ValueError(f"The renderer must be {TRAINED_WIDTH} wide, with {TRAINED_HEADS} heads.")
    for t5 in (config.hypothesizer_config, config.corrector_config):
        t5.update(shape)
    if latent_size:
        config.encoder_config.latent_size = config.projection_size = latent_size
    model = Vec2TextCorrector(config, renderer.encoder)
    model.tokenizer = renderer.tokenizer
    for name, weight in model.named_parameters():
        if name not in trained:
            weight *= ADDED_LAYER_SCALE if re.search(r"\.(o|wo)\.", name) else 1
        elif not name.startswith("encoder."):
            wide = widened(name, trained[name], shape["d_model"] // TRAINED_WIDTH)
            weight.zero_()[tuple(map(slice, wide.shape))] = wide
    return model
