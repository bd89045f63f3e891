"""Model cards, and uploads to the Hub. Importing this gives the models and their adapters their `push_to_hub`."""

from ..models.base import LibraryModel
from .peft_route import route_adapter_pushes
from .pushing import push_folder, push_model, require_private

LibraryModel.uploader = staticmethod(push_model)
route_adapter_pushes()

__all__ = ["push_folder", "push_model", "require_private"]
