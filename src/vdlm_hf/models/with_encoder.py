"""Saving and loading for the models that carry an encoder and tokenizers."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from .base import LibraryModel
from .encoder import SpanEncoder
from .generation import hub_options
from .pretrained import saved_tokenizer

RENDERER_TOKENIZER_FOLDER, ENCODER_TOKENIZER_FOLDER = "renderer_tokenizer", "encoder_tokenizer"


class ModelWithEncoder(LibraryModel):
    """The tokenizer for `input_ids` sits at a checkpoint's root, where `AutoTokenizer` finds it."""

    _supports_sdpa = True
    supports_gradient_checkpointing = True

    encoder: SpanEncoder

    def tokenizer_owners(self) -> dict[str, Any]:
        """The parts that have a `tokenizer`, by its subfolder."""
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path,
        *args: Any,
        encoder_dtype: torch.dtype | str = "auto",
        encoder_device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> Any:
        """As in transformers. `encoder_dtype` and `encoder_device` place an encoder that the checkpoint refers to."""
        options = hub_options(kwargs)
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model.encoder.requires_grad_(False)
        model.encoder.backbone_dtype, model.encoder.backbone_device = encoder_dtype, encoder_device
        # For an adapter, this is its base.
        source, root = model.name_or_path, options.pop("subfolder", "")
        for folder, owner in model.tokenizer_owners().items():
            subfolder = "/".join(filter(None, (root, folder)))
            owner.tokenizer = saved_tokenizer(source, model.config, subfolder=subfolder, **options)
            if owner.tokenizer is None:
                raise ValueError(f"{Path(source, subfolder)} lacks its tokenizer. Copy or download the model again.")
        return loaded

    def save_pretrained(self, save_directory: str | PathLike, is_main_process: bool = True, **kwargs: Any) -> None:
        if is_main_process:
            for folder, owner in self.tokenizer_owners().items():
                if owner.tokenizer is not None:
                    owner.tokenizer.save_pretrained(Path(save_directory, folder))
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
