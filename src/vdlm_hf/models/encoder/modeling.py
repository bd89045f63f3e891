"""A frozen text model with its pooling and projection."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoConfig
from transformers import initialization as init

from ..base import LibraryModel
from ..batching import ACCELERATOR_BATCH_TOKENS, CPU_BATCH_TOKENS, batches_by_length, pad_ids
from ..pretrained import find_file, load_tokenizer
from .backbone import (
    backbone_class,
    fingerprint,
    is_causal,
    load_backbone,
    parameter_count,
    used_weights,
    weights_fingerprint,
    window_size,
)
from .configuration import SpanEncoderConfig
from .packing import use_frozen_linears
from .pooling import POOLINGS, build_head, head_size, pool
from .projection import Projection, fit_whitening, with_spare_directions_fitted
from .recipe import Recipe, read_recipe
from .token_latents import TokenLatents
from .tokenization import WindowTokenizer, require_texts

MAX_STORED_PARAMETERS = 500_000_000
PROBE_TEXT = "Seven ferries left the harbour before noon."
LEAST_PROBE_COSINE = 0.99


class SpanEncoder(LibraryModel):
    """Turns spans into latents, and prompts into token states. It is never trained.

    `backbone_dtype` and `backbone_device` place a backbone that checkpoints do not hold. An encoder behind an API
    sends nothing anywhere until `call_api` is set to a function from a list of texts to their vectors.
    """

    config_class = SpanEncoderConfig
    config: SpanEncoderConfig
    _supports_sdpa = True
    _keep_in_fp32_modules_strict = ["projection"]

    probe: torch.Tensor

    def __init__(self, config: SpanEncoderConfig) -> None:
        super().__init__(config)
        self.tokenizer: Any = None
        self.backbone_dtype: torch.dtype | str = "auto"
        self.backbone_device: torch.device | str | None = None
        self.call_api: Callable[[list[str]], Any] | None = None
        self.text_model = backbone_class(config.text_config).from_config(config.text_config) if config.stored else None
        use_frozen_linears(self)
        self._token_latents = TokenLatents()
        self.head = build_head(config.head)
        self.projection = Projection(config.embedding_size, config.latent_size) if config.latent_size else None
        self.register_buffer("probe", torch.zeros(config.embedding_size))
        self.register_load_state_dict_pre_hook(_forget_stale_token_latents)
        self.post_init()
        self.requires_grad_(False).eval()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self:
            init.zeros_(self.probe)

    @classmethod
    def from_backbone(
        cls,
        source: str | Path,
        *,
        pooling: str | None = None,
        revision: str | None = None,
        stored: bool | None = None,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str | None = None,
    ) -> Self:
        """Wrap a transformers or sentence-transformers model. Until `fit_projection`, latents are its embeddings.

        Args:
            pooling: Default: the sentence-transformers model's own; else "lasttoken" if causal, "mean" if not.
            stored: Whether checkpoints hold the weights. Default: up to 500M parameters.
            dtype, device: For a backbone that is not stored. A stored one follows its model.
        """
        if pooling is not None and not set(pooling.split("+")) <= set(POOLINGS):
            raise ValueError(f"Unknown pooling {pooling!r}. Choose from: {', '.join(POOLINGS)}.")
        local = Path(source).is_dir()
        source = str(Path(source).resolve() if local else source)
        recipe = read_recipe(source, revision)
        recipe.pooling = pooling or recipe.pooling
        if (config_file := find_file(source, "config.json", recipe.subfolder, revision=revision)) is None:
            raise ValueError(f"{source} has no config.json. Name a transformers or sentence-transformers model.")
        if not local:
            # The cache keeps a commit's files in a folder of that name.
            revision = Path(config_file).parents[len(Path(recipe.subfolder).parts)].name
        where = {"revision": revision, "subfolder": recipe.subfolder}
        text_config = AutoConfig.from_pretrained(source, trust_remote_code=False, **where)
        stored = parameter_count(text_config) <= MAX_STORED_PARAMETERS if stored is None else stored
        backbone = load_backbone(text_config, source, dtype=torch.float32 if stored else dtype, **where)
        origin = (
            {"source": None if stored else str(Path(source, recipe.subfolder))}
            if local
            else where | {"source": source}
        )
        return cls.around(backbone, load_tokenizer(source, **where), recipe, stored=stored, device=device, **origin)

    @classmethod
    def around(
        cls,
        backbone: Any,
        tokenizer: Any,
        recipe: Recipe,
        *,
        stored: bool = True,
        device: torch.device | str | None = None,
        **origin: str | None,
    ) -> Self:
        """Wrap a loaded model. `origin` holds the config's `source`, `revision`, `subfolder` and `name`."""
        pooling = recipe.pooling or ("lasttoken" if is_causal(backbone) else "mean")
        size = head_size(recipe.head, backbone.config.hidden_size * len(pooling.split("+")))
        settings = {"pooling": pooling, "head": recipe.head, "prefix": recipe.prefix, "lowercase": recipe.lowercase}
        settings |= {} if recipe.layer is None else {"layer": recipe.layer}
        config = SpanEncoderConfig(
            text_config=copy.deepcopy(backbone.config),
            stored=False,
            window=window_size(backbone, tokenizer, recipe.window),
            embedding_size=size,
            backbone_fingerprint=fingerprint(
                [settings, tokenizer.get_vocab()], [*used_weights(backbone), *recipe.head_weights.values()]
            ),
            weights_fingerprint=None if stored else weights_fingerprint(backbone),
            **origin,
            **settings,
        )
        encoder = cls(config)
        try:
            encoder.head.load_state_dict(recipe.head_weights)
        except RuntimeError as error:
            raise ValueError(f"The encoder's dense layers lack weights, or have the wrong ones. {error}") from error
        encoder.tokenizer, encoder.backbone_device, config.stored = tokenizer, device, stored
        if stored:
            encoder.text_model = backbone.float()
            config.text_config = backbone.config
            # Checkpoints hold the weights, so they need not reveal a folder of this machine.
            backbone.config.name_or_path = config.source or ""
            backbone.config.dtype = torch.float32
            encoder.post_init()
        else:
            encoder.__dict__["_referenced_backbone"] = backbone
        encoder.probe.copy_(encoder.pooled(encoder.windows.ids([PROBE_TEXT]))[0])
        if not encoder.probe.isfinite().all():
            raise ValueError(
                "The encoder gives NaN. Its weights are damaged, or its dtype is too narrow: try float32."
            )
        if stored:
            use_frozen_linears(backbone)
        return encoder.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        self.training = False
        if self.text_model is not None and self.text_model.training:
            self.text_model.eval()
        return self

    @cached_property
    def windows(self) -> WindowTokenizer:
        if self.tokenizer is None:
            raise ValueError("This encoder has no tokenizer. Load the model with from_pretrained, or set `tokenizer`.")
        return WindowTokenizer(self.tokenizer, self.config)

    @property
    def device(self) -> torch.device:
        return self.probe.device

    @property
    def backbone(self) -> Any:
        if self.text_model is not None:
            return self.text_model
        if self.config.api:
            raise ValueError(f"{self.config.api} runs behind an API, which gives embeddings and no token states.")
        # Kept in __dict__, the backbone is no submodule: state dicts, `to` and wrappers such as FSDP pass it by.
        if "_referenced_backbone" not in self.__dict__:
            self._load_referenced_backbone()
        backbone, device = self.__dict__["_referenced_backbone"], torch.device(self.backbone_device or self.device)
        return backbone if backbone.device == device else backbone.to(device)

    def _load_referenced_backbone(self) -> None:
        config = self.config
        where = {"revision": config.revision, "subfolder": config.subfolder}
        backbone = load_backbone(config.text_config, str(config.source), dtype=self.backbone_dtype, **where)
        self.__dict__["_referenced_backbone"] = backbone
        # The probe serves any dtype, but would let a fine-tuned copy pass. A Hub commit cannot change.
        recorded = {} if config.revision else config.weights_fingerprint or {}
        has_other_weights = str(backbone.dtype) in recorded and weights_fingerprint(backbone) != recorded
        likeness = torch.cosine_similarity(self.pooled(self.windows.ids([PROBE_TEXT]))[0], self.probe.float(), 0)
        if has_other_weights or not likeness >= LEAST_PROBE_COSINE:
            del self.__dict__["_referenced_backbone"]
            raise ValueError(
                f"The encoder at {config.source} is not the one that this model was trained with. "
                "Restore it, or point `source` in the model's config.json at a copy."
            )

    def _encode(
        self, windows: list[list[int]], layer: int | None = None
    ) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor]]:
        backbone = self.backbone
        budget = CPU_BATCH_TOKENS if backbone.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        options = {"use_cache": False} if getattr(backbone.config, "use_cache", False) else {}
        options |= {} if layer is None else {"output_hidden_states": True}
        for batch in batches_by_length([len(window) for window in windows], budget):
            ids, mask = pad_ids([windows[i] for i in batch], self.windows.pad_id, backbone.device)
            output = backbone(input_ids=ids, attention_mask=mask.long(), **options)
            yield batch, output.last_hidden_state if layer is None else output.hidden_states[layer], mask

    def _requested(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        if self.call_api is None:
            raise ValueError(
                f"This model's embeddings come from the API of {self.config.api}. Pass `invert` an `embedder`, or set "
                "`model.encoder.call_api`: either is a function from a list of texts to their vectors."
            )
        texts = [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]
        vectors, shape = torch.as_tensor(self.call_api(texts)).float(), (len(texts), self.config.embedding_size)
        if vectors.shape != shape or not vectors.isfinite().all():
            raise ValueError(f"`call_api` must give finite numbers of shape {shape}. It gave {tuple(vectors.shape)}.")
        return vectors.to(self.device)

    @torch.no_grad()
    def pooled(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        """Embeddings before the projection, from unframed ids that fit one window."""
        if self.config.api and rows:
            return self._requested(rows)
        embeddings = torch.empty(len(rows), self.config.embedding_size, device=self.device, dtype=torch.float32)
        for batch, states, mask in self._encode([self.windows.frame(row) for row in rows], self.config.layer):
            embeddings[batch] = self.head(pool(states, mask, self.config.pooling).to(self.device))
        return embeddings

    @torch.no_grad()
    def token_states(self, rows: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        """One [tokens, width] tensor for each row of unframed ids, however many windows it takes."""
        windows_by_row = [self.windows.windows(row) for row in rows]
        windows = [window for row in windows_by_row for window in row]
        encoded: dict[int, torch.Tensor] = {}
        for batch, states, _ in self._encode(windows):
            encoded |= {i: row[: len(windows[i])] for i, row in zip(batch, states.to(self.device), strict=True)}
        in_order = (encoded[i] for i in range(len(windows)))
        return [torch.cat([next(in_order) for _ in row]) for row in windows_by_row]

    def token_latents(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        """[rows, tokens, size]: at each position of `token_states`, the latent of that token alone."""
        framed = [[token for window in self.windows.windows(row) for token in window] for row in rows]
        return self._token_latents(framed, lambda ids: self.project(self.pooled(ids)), self.device)

    def span_ids(self, spans: Sequence[str]) -> list[list[int]]:
        remedy = (
            "That is all the encoder reads at once. Split the text (in training: raise `num_slots`, or lower "
            "`max_span_chars`), or choose an encoder with a longer window."
        )
        return self.windows.ids_within(spans, self.windows.capacity, remedy)

    def project(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings.to(self.device) if self.projection is None else self.projection(embeddings)

    def forward(self, texts: Sequence[str], *, project: bool = True) -> torch.Tensor:
        """[texts, size] latents, or embeddings if not `project`. Each distinct text is encoded once."""
        require_texts(texts)
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        embeddings = self.pooled(self.span_ids(list(places)))[[places[text] for text in texts]]
        return self.project(embeddings) if project else embeddings

    def fit_projection(self, embeddings: Iterable[torch.Tensor], latent_size: int | None) -> None:
        """Fix the latent space for good, from chunks of embeddings. A size of `None` keeps them as they are."""
        config = self.config
        if config.fingerprint is not None:
            raise ValueError("This encoder's projection is already fitted, and models may depend on it.")
        config.fingerprint, self._token_latents = config.backbone_fingerprint, TokenLatents()
        if latent_size is not None:
            config.latent_size = min(latent_size, config.embedding_size)
            mean, matrix = fit_whitening(embeddings, config.latent_size)
            self.projection = Projection(config.embedding_size, config.latent_size).to(self.device)
            self.projection.load_state_dict({"mean": mean, "matrix": matrix})
            config.fingerprint = fingerprint(config.backbone_fingerprint, [mean, matrix])

    def make_room(self, embeddings: torch.Tensor) -> None:
        """If the projection was fitted to few texts, give the directions that those left unused to these."""
        projection, config = self.projection, self.config
        if projection is not None and (matrix := with_spare_directions_fitted(projection, embeddings)) is not None:
            projection.matrix.copy_(matrix)
            config.fingerprint = fingerprint(config.backbone_fingerprint, [projection.mean.cpu(), matrix])
            self._token_latents = TokenLatents()


def _forget_stale_token_latents(encoder: SpanEncoder, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    # Their rounding depends on the batch that made them, so a resumed run must keep the ones that it has.
    own = encoder.state_dict(prefix=prefix)
    if not all(not old.is_meta and old.equal(state.get(name, old).to(old)) for name, old in own.items()):
        encoder._token_latents = TokenLatents()
