"""The helper with which vec2text's users make GTR embeddings."""

import torch

from ...models.encoder.pooling import pool


def mean_pool(hidden_states: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    return pool(hidden_states, attention_mask, "mean")
