"""Give an embedding table or an output layer more rows."""

import torch
from torch import nn


@torch.no_grad()
def grow_rows(module: nn.Embedding | nn.Linear, rows: int) -> None:
    """Grow in place, so that tied weights stay tied. New rows start at the mean, where they win no softmax."""
    for parameter in module.parameters():
        if (missing := rows - len(parameter)) > 0:
            noise = 0.01 * torch.randn(missing, *parameter.shape[1:]).to(parameter)
            parameter.data = torch.cat([parameter, parameter.mean(0) + noise * parameter.std(correction=0)])
            parameter.grad = None
    setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", len(module.weight))
