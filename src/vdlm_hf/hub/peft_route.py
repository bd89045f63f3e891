"""Sends `PeftModel.push_to_hub` our way when the adapter is on one of our models."""

from functools import wraps
from typing import Any

from transformers.utils import PushToHubMixin

from ..models.base import LibraryModel
from ..models.loading import without_wrapper
from .pushing import push_model


def route_adapter_pushes() -> None:
    """The stock method ignores `private` for an existing repository, and uploads the base model's local path.

    PEFT offers no hook, and is slow to import, so the method is wrapped where `PeftModel` inherits it.
    """
    stock = PushToHubMixin.push_to_hub

    @wraps(stock)
    def push_to_hub(self: Any, *args: Any, **options: Any) -> Any:
        return (push_model if isinstance(without_wrapper(self), LibraryModel) else stock)(self, *args, **options)

    PushToHubMixin.push_to_hub = push_to_hub
