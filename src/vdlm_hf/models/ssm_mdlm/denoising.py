"""The reverse process: fill every mask in a batch that fits the context."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .feedback import Prediction
from .sampling import draw_reveal_steps, draw_tokens, even_quotas, most_confident, step_times
from .settings import SSMMDLMGenerationConfig
from .vocabulary import rows_per_chunk, token_log_probs

if TYPE_CHECKING:
    from .modeling import SSMMDLM

KNOWN = -1


class Denoiser:
    """One run of the sampler. Each step's number of reveals is known at the start, so no step waits for the device.

    Attributes:
        input_ids: The batch so far.
        reveal_steps: The step at which each position was revealed, or `KNOWN`.
        log_probs: The model's log-probability of each token when it was revealed, or 0 for a known one.
        pending: The masked positions of the flattened batch, the next to be revealed first.
    """

    def __init__(
        self,
        model: "SSMMDLM",
        input_ids: Tensor,
        attention_mask: Tensor | None,
        settings: SSMMDLMGenerationConfig,
        generator: torch.Generator,
    ) -> None:
        self.model, self.settings, self.generator = model, settings, generator
        self.input_ids = input_ids.clone(memory_format=torch.contiguous_format)
        self.reveal_steps = torch.full_like(self.input_ids, KNOWN)
        self.log_probs = torch.zeros_like(self.input_ids, dtype=torch.float32)
        self.layout = model.layout(input_ids, attention_mask)
        self.prediction: Prediction | None = None

        masked = model.masked_positions(input_ids, attention_mask)
        self.pending = masked.flatten().nonzero()[:, 0]
        if settings.order == "confidence":
            self.quotas = even_quotas(masked.sum(-1), settings.num_steps)
            self.counts = [*self.quotas.sum(-1).tolist(), 0]
        else:
            steps, order = draw_reveal_steps(len(self.pending), settings.num_steps, generator).sort(stable=True)
            self.pending = self.pending[order]
            self.counts = steps.bincount(minlength=settings.num_steps + 1).tolist()

        times = step_times(settings.num_steps)
        self.times = times.float().to(input_ids.device)
        # A pass that reveals nothing matters only if it feeds the next one, so leaving it out changes no draw.
        gets_feedback = model.config.feeds_back_at(times).tolist()
        self.feeds_next = [False] * len(times)
        for step in reversed(range(settings.num_steps)):
            self.feeds_next[step] = gets_feedback[step + 1] and self.is_needed(step + 1)

    def is_needed(self, step: int) -> bool:
        return self.counts[step] > 0 or self.feeds_next[step]

    def run(self) -> None:
        for step in filter(self.is_needed, range(len(self.counts))):
            self.advance(step)

    def advance(self, step: int) -> None:
        """Run the network once, and project onto the vocabulary only the positions that need it."""
        model, count = self.model, self.counts[step]
        embeddings = model.embed(self.input_ids, self.prediction).embeddings
        hidden = model.encode(embeddings, self.layout, self.times[step, None]).flatten(0, 1)
        self.prediction = None
        if self.settings.order == "confidence":
            prediction = model.predict(hidden, self.pending)
            confidence = prediction.log_probs[:, 0]
            chosen = most_confident(self.pending, confidence, self.quotas[step], self.input_ids.shape[1])
            prediction = prediction.select((~chosen).argsort(stable=True))
            self.pending = prediction.positions
            if self.feeds_next[step]:
                self.prediction = prediction.select(slice(count, None))
        elif self.feeds_next[step]:
            self.prediction = model.predict(hidden, self.pending[count:])
        if count:
            self._reveal(hidden, self.pending[:count], step)
            self.pending = self.pending[count:]

    def _reveal(self, hidden: Tensor, positions: Tensor, step: int) -> None:
        config, settings = self.model.config, self.settings
        temperature = settings.sampling_temperature if step < settings.num_steps else 0
        # Drawing holds several fp64 copies of its logits.
        for chunk in positions.split(rows_per_chunk(2 * config.vocab_size, hidden.device)):
            logits = self.model.lm_head(hidden[chunk])
            tokens = draw_tokens(
                logits, config.mask_token_id, temperature, settings.top_p, self.generator, settings.top_k
            )
            self.input_ids.view(-1).index_copy_(0, chunk, tokens)
            drawn = token_log_probs(logits, config.mask_token_id).gather(1, tokens[:, None])
            self.log_probs.view(-1).index_copy_(0, chunk, drawn[:, 0])
        self.reveal_steps.view(-1).index_fill_(0, positions, step)
