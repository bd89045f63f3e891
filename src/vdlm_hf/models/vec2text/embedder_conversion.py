"""Rebuild the embedder of a vec2text pair as a `SpanEncoder`, with that package's pooling."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from ..encoder import SpanEncoder, SpanEncoderConfig
from ..encoder.backbone import backbone_class, fingerprint
from ..encoder.recipe import Recipe, read_recipe
from .checkpoints import Checkpoint, read_tokenizer, read_weights, under

# vec2text's names for embedders that it pools itself, and for those whose own pipeline it runs.
POOLED_ALIASES = {
    "gtr_base": "sentence-transformers/gtr-t5-base",
    "gtr_base__random_init": "sentence-transformers/gtr-t5-base",
    "gtr_large": "sentence-transformers/gtr-t5-large",
    "bert": "bert-base-uncased",
    "bert__random_init": "bert-base-uncased",
    "contriever": "facebook/contriever",
    "dpr": "facebook/dpr-ctx_encoder-single-nq-base",
    "gte_base": "thenlper/gte-base",
    "ance_tele": "OpenMatch/ance-tele_nq_psg-encoder",
    "paraphrase-distilroberta": "sentence-transformers/paraphrase-distilroberta-base-v1",
}
PIPELINE_ALIASES = {
    "gtr_base_st": "sentence-transformers/gtr-t5-base",
    "gte_base_st": "thenlper/gte-base",
    "dpr_st": "sentence-transformers/facebook-dpr-question_encoder-multiset-base",
}
PIPELINE_PREFIXES = ("sentence-transformers/", "nomic-ai/nomic-embed-text-v1")
API_WINDOW = 8191


def embedder_name(hypothesizer: Checkpoint) -> str:
    name = hypothesizer.config.embedder_model_name
    return str((POOLED_ALIASES | PIPELINE_ALIASES).get(name, name))


def convert_embedder(
    hypothesizer: Checkpoint, source: str, weights: dict[str, torch.Tensor], size: int
) -> SpanEncoder:
    """`weights` are the checkpoint's copy of the embedder, if it has one. `source` supplies the rest."""
    settings = hypothesizer.config
    if settings.embedder_model_api:
        return _api_encoder(settings.embedder_model_api, read_tokenizer(source), size)
    is_pipeline = settings.embedder_model_name in PIPELINE_ALIASES
    is_pipeline |= settings.embedder_model_name.startswith(PIPELINE_PREFIXES)
    recipe = read_recipe(source, None) if is_pipeline else Recipe()
    config = AutoConfig.from_pretrained(source, subfolder=recipe.subfolder, trust_remote_code=False)
    tokenizer = read_tokenizer(source, recipe.subfolder)
    if is_pipeline:
        recipe = _pipeline_recipe(recipe, weights)
        weights = under("0.auto_model.", weights) or under("0.model.", weights)
    weights = weights or read_weights(source, subfolder=recipe.subfolder)

    if config.model_type == "dpr":
        backbone = _backbone(_as_bert(config), under("ctx_encoder.bert_model.", weights), source, needs_pooler=False)
        recipe = Recipe(pooling="cls")
    else:
        backbone = _backbone(config, weights, source, needs_pooler=not is_pipeline)
        recipe = recipe if is_pipeline else _pooled_recipe(backbone, settings.embeddings_from_layer_n)
    encoder = SpanEncoder.around(backbone, tokenizer, recipe, name=embedder_name(hypothesizer))
    if encoder.config.embedding_size != size:
        raise ValueError(
            f"The pair inverts embeddings of size {size}, but {source} makes them of size "
            f"{encoder.config.embedding_size}. Name the right one with `embedder`."
        )
    return encoder


def _api_encoder(api: str, tokenizer: Any, size: int) -> SpanEncoder:
    config = SpanEncoderConfig(
        name=api,
        api=api,
        stored=False,
        head=["normalize"],
        window=API_WINDOW,
        embedding_size=size,
        backbone_fingerprint=fingerprint([api, tokenizer.get_vocab()], []),
    )
    encoder = SpanEncoder(config)
    encoder.tokenizer = tokenizer
    return encoder


def _as_bert(dpr: Any) -> Any:
    """A DPR encoder is a BERT's first token."""
    bert = AutoConfig.for_model("bert")
    own = ("model_type", "architectures")
    bert.update({name: value for name, value in dpr.to_dict().items() if hasattr(bert, name) and name not in own})
    return bert


def _backbone(config: Any, weights: dict[str, torch.Tensor], source: str, needs_pooler: bool) -> Any:
    if "embed_tokens.weight" in weights and "final_layer_norm.weight" in weights:
        # A T5 is saved as its bare encoder stack.
        weights = {f"encoder.{name}": tensor for name, tensor in weights.items()}
    if (table := weights.get("shared.weight", weights.get("encoder.embed_tokens.weight"))) is not None:
        weights = {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}
        weights = {name: tensor for name, tensor in weights.items() if name != "encoder.embed_tokens.weight"}
        weights["shared.weight"] = table
    with torch.device("meta"):
        model_class = type(backbone_class(config).from_config(config))
    backbone, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        use_kernels=False,
    )
    backbone.config.name_or_path = ""
    wrong = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if wrong := [name for name in wrong if needs_pooler or not name.startswith("pooler.")]:
        raise ValueError(
            f"The embedder's weight {wrong[0]} is missing, or does not fit the config in {source}. "
            "Name the embedder that the pair was trained with, with `embedder`."
        )
    return backbone


def _pipeline_recipe(recipe: Recipe, weights: dict[str, torch.Tensor]) -> Recipe:
    """vec2text feeds token ids to the pipeline, which skips its prompt and its lower-casing."""
    head_weights = {}
    for name, tensor in recipe.head_weights.items():
        # The head's steps follow the transformer and the pooling.
        step, _, rest = name.partition(".")
        head_weights[name] = weights.get(f"{int(step) + 2}.{rest}", tensor)
    return replace(recipe, pooling=recipe.pooling or "mean", head_weights=head_weights, prefix="", lowercase=False)


@torch.no_grad()
def _pooled_recipe(backbone: Any, layer: int | None) -> Recipe:
    """vec2text takes a model's pooler output if it has one, and the mean otherwise."""
    if (pooler := getattr(backbone, "pooler", None)) is None:
        return Recipe(pooling="mean", layer=layer)
    dense = next((module for module in pooler.modules() if isinstance(module, nn.Linear)), None)
    output = backbone(input_ids=torch.arange(3)[None])
    if dense is None or not torch.allclose(dense(output.last_hidden_state[:, 0]).tanh(), output.pooler_output):
        raise ValueError(f"A {backbone.config.model_type} embedder cannot be converted: its pooler is not BERT's.")
    step = {"in_features": dense.in_features, "out_features": dense.out_features, "bias": True, "activation": "Tanh"}
    return Recipe(pooling="cls", head=[step], head_weights=dense.state_dict(prefix="0.linear."))
