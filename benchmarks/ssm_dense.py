"""The baselines: the public S-SM sampler's step and training step, with logits for every position.

They run on this package's backbone and geometry, so a comparison measures only the handling of the vocabulary.
"""

import torch
from torch import Tensor

from vdlm_hf.models.ssm_mdlm import SSMMDLM
from vdlm_hf.models.ssm_mdlm.feedback import Prediction
from vdlm_hf.models.ssm_mdlm.sampling import nucleus
from vdlm_hf.models.ssm_mdlm.schedules import FINAL_TIME
from vdlm_hf.models.ssm_mdlm.vocabulary import IMPOSSIBLE


def dense_log_probs(model: SSMMDLM, ids: Tensor, time: Tensor, previous: Tensor | None = None) -> Tensor:
    """One pass, with feedback from the `previous` log-probabilities, and SUBS over [batch, length, vocabulary]."""
    config = model.config
    masked = ids == config.mask_token_id
    prediction = None
    if previous is not None:
        rows = previous[masked]
        entropy = rows.new_zeros(len(rows))
        if config.learns_lambda:
            probs = rows.softmax(-1)
            entropy = -(probs * (probs + 1e-10).log()).sum(-1)
            del probs
        top = rows.topk(config.feedback_top_k)
        prediction = Prediction(masked.flatten().nonzero()[:, 0], top.indices, top.values, entropy)
        del rows
    logits = model.lm_head(
        model.encode(model.embed(ids, prediction).embeddings, model.layout(ids, None), time)
    ).float()
    logits[..., config.mask_token_id] += IMPOSSIBLE
    logits = logits - logits.logsumexp(-1, keepdim=True)
    logits[~masked] = IMPOSSIBLE
    logits[~masked, ids[~masked]] = 0
    return logits


class DenseSampler:
    def __init__(self, model: SSMMDLM, ids: Tensor, num_steps: int, top_p: float, cache: bool = True) -> None:
        self.model, self.ids, self.num_steps, self.top_p, self.cache = model, ids, num_steps, top_p, cache
        self.log_probs: Tensor | None = None
        self.cached_probs: Tensor | None = None

    @torch.no_grad()
    def advance(self, step: int) -> None:
        config, interval = self.model.config, (1 - FINAL_TIME) / self.num_steps
        time = 1 - step * interval
        probs = self.cached_probs
        if probs is None:
            previous = self.log_probs if config.feeds_back_at(time) else None
            times = torch.full((len(self.ids),), time, device=self.ids.device)
            self.log_probs = dense_log_probs(self.model, self.ids, times, previous)
            del previous
            probs = self.log_probs.exp()
            if self.top_p < 1:
                probs = nucleus(probs, self.top_p)
        chances = probs * interval
        chances[..., config.mask_token_id] = time - interval
        chances = chances.double()
        drawn = (chances / (1e-10 - (torch.rand_like(chances) + 1e-10).log())).argmax(-1)
        ids = torch.where(self.ids == config.mask_token_id, drawn, self.ids)
        self.cached_probs = probs if self.cache and not config.time_conditioning and ids.equal(self.ids) else None
        self.ids = ids

    @torch.no_grad()
    def run(self) -> Tensor:
        for step in range(self.num_steps):
            self.advance(step)
        times = torch.full((len(self.ids),), FINAL_TIME, device=self.ids.device)
        return dense_log_probs(self.model, self.ids, times).argmax(-1)


def dense_loss(model: SSMMDLM, clean_ids: Tensor, noisy_ids: Tensor, time: Tensor) -> Tensor:
    """The two-pass loss, with feedback on every row."""
    with torch.no_grad():
        first = dense_log_probs(model, noisy_ids, time)
    torch.clear_autocast_cache()
    log_probs = dense_log_probs(model, noisy_ids, time, first)
    return (-log_probs.gather(-1, clean_ids[..., None])[..., 0] / time[:, None]).mean()
