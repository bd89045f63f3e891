"""What a planner predicts for known spans: the latents that its renderer will really be given."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..data.cache import Encoding
from ..data.encoded import EncodedPlans, plan_latents
from ..data.examples import Example, distinct_spans
from ..models.batching import batches_by_length
from ..models.generation import evaluation_mode
from .starting import damped_occurrences

BATCH_PROMPT_TOKENS, BATCH_ROWS = 8192, 256


@torch.no_grad()
def planner_guesses(
    model: Any, examples: Sequence[Example], cache: Encoding, prepare: Callable[[Any], Any]
) -> torch.Tensor:
    """For each of the `damped_occurrences`, the prediction at one of its span's places, from what comes before it.

    There are none if they are no closer than the spans' mean is: the planner then knows nothing of this data.
    `prepare` moves a batch to the device.
    """
    places = defaultdict(list)
    for row, example in enumerate(examples):
        for slot, span in enumerate(example.target.spans):
            places[span].append((row, slot))
    rng, distinct = random.Random(0), distinct_spans(examples)
    spans = [distinct[index] for index in damped_occurrences(examples)]
    rows, slots = zip(*(places[span].pop(rng.randrange(len(places[span]))) for span in spans), strict=True)
    try:
        plans = EncodedPlans(examples, model, cache)
    except ValueError as error:
        raise ValueError(f"{error} Or train the renderer without its planner's guesses: --guess_share 0.") from error
    guesses, truths = (torch.empty(len(spans), model.encoder.config.output_size) for _ in range(2))
    with evaluation_mode(model.planner):
        for chosen in batches_by_length([plans.lengths[row] for row in rows], BATCH_PROMPT_TOKENS, BATCH_ROWS):
            batch = prepare(plans.collate([rows[index] for index in chosen]))
            latents = plan_latents(batch, model.encoder)
            own = torch.tensor([slots[index] for index in chosen], device=latents.device)
            masked = torch.arange(latents.shape[1], device=latents.device) >= own[:, None]
            prediction = model(**batch["prompts"], latents=latents, masked=masked).latents
            for table, values in ((guesses, prediction), (truths, latents)):
                table[chosen] = values.take_along_dim(own[:, None, None], 1)[:, 0].cpu()
    return guesses if (guesses - truths).square().mean() < truths.var(0, correction=0).mean() else guesses[:0]
