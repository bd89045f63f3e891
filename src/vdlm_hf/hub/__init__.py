"""Model cards, and uploads to the Hub. Importing this gives the models their `push_to_hub`."""

from ..models.base import LibraryModel
from .pushing import push_folder, push_model

LibraryModel.uploader = staticmethod(push_model)

__all__ = ["push_folder", "push_model"]
