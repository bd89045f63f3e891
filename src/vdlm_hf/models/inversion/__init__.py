"""Inversion with no trained model, by search against the encoder itself."""

from .search import EncoderSearch, SearchConfig

__all__ = ["EncoderSearch", "SearchConfig"]
