"""The S-SM recipe's one stage: a trainer whose rate falls at the end, once held-out rows stop improving."""

from functools import partial
from typing import Any

import torch
from datasets import Dataset
from torch.optim.lr_scheduler import LambdaLR

from ..data.packing import read_texts
from ..evaluation.metrics import match_rate
from ..models.generation import evaluation_mode
from ..trainers.ssm import SSMMDLMTrainer
from ..trainers.ssm.validation import validation_metrics, with_fixed_noise
from ..trainers.stopping import Check, StopAtPlateau

CHECK_INTERVAL, WARMUP_STEPS, MOST_CHECKED_BATCHES = 200, 50, 16
# Many tasks begin with a plateau, so none counts within this share of the most steps.
LEAST_STEP_SHARE = 0.25
SOLVED_ERROR, LEAST_GAIN = 0.01, 0.02


def evenly_spaced(rows: Dataset, most: int) -> Dataset:
    return rows.select(range(0, len(rows), -(-len(rows) // most)))


class RecipeTrainer(SSMMDLMTrainer):
    # The recipe merges an adapter into its model.
    stores_base = False

    def plan(self, held_out: Dataset | None, prompted: Dataset | None) -> None:
        """Without `held_out` ids the run takes all its steps. `prompted` rows are checked for their whole texts."""
        steps = self.args.max_steps
        ids = held_out and evenly_spaced(held_out, MOST_CHECKED_BATCHES * self.args.eval_batch_size)
        self.plateau = StopAtPlateau(
            partial(self._check, ids, prompted),
            interval=CHECK_INTERVAL if held_out is not None else steps,
            least_steps=round(LEAST_STEP_SHARE * steps),
            most_steps=steps,
            warmup_steps=min(WARMUP_STEPS, steps // 10),
            solved=SOLVED_ERROR,
            least_gain=LEAST_GAIN,
        )
        self.add_callback(self.plateau)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        self.lr_scheduler = LambdaLR(optimizer or self.optimizer, self.plateau.rate)
        return self.lr_scheduler

    def likelihood(self, ids: Dataset) -> dict[str, float]:
        """The figures of `evaluate`, without its logs and callbacks."""
        rows, sums = with_fixed_noise(ids, self.args.eval_seed), []
        with torch.no_grad(), evaluation_mode(self.model):
            for start in range(0, len(rows), size := self.args.eval_batch_size):
                batch = self.with_targets(rows.select(range(start, min(start + size, len(rows)))).to_list())
                sums.append(self.validate_batch(self.model, self._prepare_inputs(batch))[1])
        return validation_metrics(torch.cat(sums))

    def _check(self, ids: Dataset, prompted: Dataset | None) -> Check:
        error = 1.0
        if prompted is not None:
            prompts, references = zip(
                *((prompt or "", target.strip()) for prompt, target in read_texts(prompted)), strict=True
            )
            distinct = list(dict.fromkeys(prompts))
            with self.accelerator.autocast():
                texts = dict(zip(distinct, self.denoiser.generate(distinct).texts or (), strict=True))
            error -= match_rate(prompts, references, [texts[prompt].strip() for prompt in prompts])
        return Check(self.likelihood(ids)["nll"], error)
