"""A masked diffusion model's lower bound on the log-likelihood of a continuation."""

import torch

from ..models.generation import evaluation_mode
from ..models.ssm_mdlm import SSMMDLM
from ..models.ssm_mdlm.objective import Noise, add_noise, token_losses
from ..models.ssm_mdlm.prompts import boundary_ids, encode_literally

NUM_SAMPLES, SAMPLES_PER_PASS = 128, 16


def token_ids(model: SSMMDLM, text: str) -> list[int]:
    if model.tokenizer is None:
        raise ValueError("This model has no tokenizer, so it cannot read a task. Call model.use_tokenizer.")
    return encode_literally(model.tokenizer, [text])[0]


def _row(model: SSMMDLM, context: list[int], target: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and which of them are the target's."""
    assert model.tokenizer is not None
    ids = torch.tensor([[boundary_ids(model.tokenizer)[0], *context, *target]], device=model.device)
    return ids, torch.arange(ids.shape[1], device=model.device)[None] > len(context)


@torch.no_grad()
def likelihood_bound(model: SSMMDLM, context: list[int], target: list[int], num_samples: int, seed: int) -> float:
    """LLaDA's estimator: mask k of the target's n tokens, for k spread evenly over 1..n, and weigh the loss by n/k.

    The time is k/n, and decides on feedback as it does in training. With blocks, each block is such a target.
    """
    if not target:
        return 0.0
    num_samples = 1 if len(target) == 1 else num_samples
    generator = torch.Generator().manual_seed(seed)
    times = (torch.arange(num_samples) + torch.rand((), generator=generator)) / num_samples
    row, total = _row(model, context, target), 0.0
    for time in times.clamp(max=1 - 1e-6).to(model.device).split(SAMPLES_PER_PASS):
        ids, is_target = (part.expand(len(time), -1) for part in row)
        uniform = torch.rand(ids.shape, generator=generator).to(model.device)
        noise = add_noise(model.config, is_target, None, time, uniform, by_count=True)
        with evaluation_mode(model):
            output = model(**noise.model_inputs(model.config, ids), return_logits=False)
        total += float(token_losses(output.token_nll, noise.time).sum())
    return -total / num_samples


@torch.no_grad()
def is_likeliest(model: SSMMDLM, context: list[int], target: list[int]) -> bool:
    """Whether one pass over a wholly masked target, or over each of its blocks, predicts all of it."""
    ids, is_target = _row(model, context, target)
    noise = Noise(is_target, torch.ones(1, 1, device=model.device), (~is_target).sum(-1))
    with evaluation_mode(model):
        logits = model(**noise.model_inputs(model.config, ids, with_feedback=False)).logits[is_target]
    logits[:, model.config.mask_token_id] = -torch.inf
    return logits.argmax(-1).tolist() == target
