"""Write the benchmark's models as the folders that vec2text 0.0.13 reads."""

import json
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import T5Config, T5ForConditionalGeneration

from vdlm_hf import SpanEncoder, Vec2TextCorrector
from vdlm_hf.models.encoder.projection import fit_whitening
from vdlm_hf.models.vec2text.conversion import CORRECTOR_PROJECTIONS, HYPOTHESIZER_PROJECTIONS

MAX_SEQ_LENGTH = 32
# vec2text's corrector takes this size only, and runs a whole pipeline only for a name with this prefix.
EMBEDDING_SIZE, EMBEDDER, BACKBONE = 768, "sentence-transformers/widened", "t5"
SETTINGS = {
    "model_name_or_path": BACKBONE,
    "embedder_model_name": EMBEDDER,
    "max_seq_length": MAX_SEQ_LENGTH,
    "embedder_torch_dtype": "float32",
    "embedder_gaussian_noise_level": 0.0,
    **dict.fromkeys(("embedder_model_api", "embeddings_from_layer_n")),
    **dict.fromkeys(("embedder_no_grad", "use_frozen_embeddings_as_input"), True),
    **dict.fromkeys(("use_lora", "embedder_fake_with_zeros", "corrector_ignore_hypothesis_embedding"), False),
    **dict.fromkeys(("encoder_dropout_disabled", "decoder_dropout_disabled"), False),
}


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1))


def write_weights(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def write_tokenizer(folder: Path, backend: Tokenizer, **special_tokens: str) -> None:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    write_json(folder / "tokenizer_config.json", settings | special_tokens | {"model_max_length": 512})
    backend.save(str(folder / "tokenizer.json"))


def write_backbone(root: Path, sentences: list[str], shape: dict[str, int]) -> None:
    """An untrained T5, whose tokens are the words that occur more than once."""
    counts = Counter(word for sentence in sentences for word in sentence.split())
    words = ["<pad>", "</s>", "<unk>", *(word for word, count in counts.most_common() if count > 1)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    write_tokenizer(root / BACKBONE, backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
    config = T5Config(vocab_size=len(words), dropout_rate=0.0, decoder_start_token_id=0, **shape)
    T5ForConditionalGeneration(config).save_pretrained(root / BACKBONE)


def write_embedder(root: Path, encoder: SpanEncoder, sentences: list[str]) -> None:
    """A BERT-like `encoder`'s mean state, whitened on `sentences` and rotated into 768 dimensions."""
    folder, width = root / EMBEDDER, encoder.config.token_size
    states = encoder.token_states(encoder.span_ids(sentences))
    mean, whitening = fit_whitening([torch.stack([row.mean(0) for row in states])], width)
    matrix = whitening @ torch.nn.init.orthogonal_(torch.empty(width, EMBEDDING_SIZE), (EMBEDDING_SIZE / width) ** 0.5)
    encoder.backbone.save_pretrained(folder)
    write_tokenizer(folder, encoder.tokenizer.backend_tokenizer, **encoder.tokenizer.special_tokens_map)
    modules = enumerate({"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}.items())
    write_json(
        folder / "modules.json",
        [{"idx": i, "name": str(i), "path": p, "type": f"sentence_transformers.models.{k}"} for i, (k, p) in modules],
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 256, "do_lower_case": False})
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True})
    dense = {"in_features": width, "out_features": EMBEDDING_SIZE, "bias": True}
    write_json(folder / "2_Dense/config.json", dense | {"activation_function": "torch.nn.modules.linear.Identity"})
    write_weights(folder / "2_Dense", {"linear.weight": matrix.T, "linear.bias": -mean @ matrix})


def write_pair(root: Path, model: Vec2TextCorrector) -> None:
    for half, architecture, projections in (
        ("hypothesizer", "InversionModel", HYPOTHESIZER_PROJECTIONS),
        ("corrector", "CorrectorEncoderModel", CORRECTOR_PROJECTIONS),
    ):
        network = getattr(model, half)
        weights = dict(network.t5.named_parameters(prefix="encoder_decoder"))
        # Loading fp32 weights into vec2text unties this layer, which would stay random if it had no copy.
        weights["encoder_decoder.lm_head.weight"] = network.t5.lm_head.weight.clone()
        for ours, theirs in projections.items():
            weights |= getattr(network, ours).up_proj.state_dict(prefix=f"{theirs}.0.")
            weights |= getattr(network, ours).out_proj.state_dict(prefix=f"{theirs}.3.")
        if half == "corrector":
            weights |= network.layer_norm.state_dict(prefix="layernorm.")
        else:
            weights |= model.encoder.backbone.state_dict(prefix="embedder.0.auto_model.")
            weights |= model.encoder.head[0].state_dict(prefix="embedder.2.")
        own = {"architectures": [architecture], "num_repeat_tokens": network.target.shape[0]}
        write_json(root / half / "config.json", SETTINGS | own)
        write_weights(root / half, weights)
