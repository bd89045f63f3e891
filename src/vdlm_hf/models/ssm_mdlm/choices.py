"""From hidden states to tokens: which are allowed, how sure the model is, and the draw."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .feedback import Prediction, summarise
from .network import DenoisingNetwork
from .passes import States
from .prompts import special_ids
from .sampling import draw_tokens
from .settings import SSMMDLMGenerationConfig
from .vocabulary import token_log_probs

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


class Survey(NamedTuple):
    """For each position of a batch, on the CPU. Probabilities are among the allowed tokens, before temperature."""

    tokens: Tensor  # The likeliest.
    log_probs: Tensor  # Theirs, under the model alone.
    confidence: Tensor
    margin: Tensor


class TokenChooser:
    """Projects onto the vocabulary only the positions that it is asked about."""

    def __init__(
        self,
        model: DenoisingNetwork,
        settings: SSMMDLMGenerationConfig,
        generator: torch.Generator,
        logits_processor: LogitsProcessor | None = None,
    ) -> None:
        self.model, self.settings, self.generator, self.logits_processor = model, settings, generator, logits_processor
        config, tokenizer = model.config, model.tokenizer
        # An embedding table may have more rows than its tokenizer has tokens.
        self.token_count = config.vocab_size if tokenizer is None else len(tokenizer)
        not_text = [config.bos_token_id, config.eos_token_id] if tokenizer is None else special_ids(tokenizer)
        self.not_text = torch.tensor([token for token in not_text if token is not None], dtype=torch.long)

    def _chunks(self, states: States, ids: Tensor, is_blank: Tensor, where: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Rows, columns, the model's log-probabilities, and the logits of the allowed tokens."""
        all_rows, all_columns = where.nonzero().T
        mask_id = self.model.config.mask_token_id
        for part, logits in self.model.logit_chunks(states.hidden, states.predicting(all_rows, all_columns)):
            rows, columns, logits = all_rows[part], all_columns[part], logits.float()
            log_probs = token_log_probs(logits, mask_id)
            if self.logits_processor is not None:
                logits = self.logits_processor(self._left_of(ids, rows, columns).to(logits.device), logits)
            logits[:, mask_id] = logits[:, self.token_count :] = -torch.inf
            if len(blanks := is_blank[rows, columns].nonzero()):
                logits[blanks.to(logits.device), self.not_text.to(logits.device)] = -torch.inf
            if self.logits_processor is not None and not logits.amax(-1).isfinite().all():
                raise ValueError("`logits_processor` leaves no token for some position. A blank needs one of text.")
            yield rows, columns, log_probs, logits

    def _left_of(self, ids: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The tokens before each position, masks included, padded on the left as a processor expects them."""
        sources = columns[:, None] - torch.arange(max(int(columns.max()), 1), 0, -1)
        return ids[rows].gather(1, sources.clamp(min=0)).masked_fill_(sources < 0, self.model.padding_id)

    def survey(self, states: States, ids: Tensor, is_blank: Tensor, where: Tensor) -> tuple[Survey, Prediction | None]:
        """How sure the model is at `where`, and its prediction there if it takes feedback."""
        config, parts = self.model.config, []
        survey = Survey(torch.zeros_like(ids), *torch.zeros(3, *ids.shape))
        for rows, columns, log_probs, logits in self._chunks(states, ids, is_blank, where):
            top, tokens = logits.softmax(-1).topk(2)
            figures = torch.stack([log_probs.gather(1, tokens[:, :1])[:, 0], top[:, 0], top[:, 0] - top[:, 1]])
            for grid, values in zip(survey, (tokens[:, 0].cpu(), *figures.cpu()), strict=True):
                grid[rows, columns] = values
            if config.feedback != "none":
                parts.append(summarise(rows * ids.shape[1] + columns, log_probs, config.feedback_top_k))
        return survey, Prediction.join(parts) if parts else None

    def draw(
        self, states: States, ids: Tensor, is_blank: Tensor, where: Tensor, is_greedy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens for `where`, and their log-probabilities. The rows of `is_greedy` take their likeliest."""
        settings, drawn, scores = self.settings, [], []
        for rows, _, log_probs, logits in self._chunks(states, ids, is_blank, where):
            tokens = draw_tokens(logits, settings.sampling_temperature, settings.top_p, self.generator, settings.top_k)
            if is_greedy[rows].any():
                tokens = torch.where(is_greedy[rows].to(tokens.device), logits.argmax(-1), tokens)
            drawn.append(tokens)
            scores.append(log_probs.gather(1, tokens[:, None])[:, 0])
        return torch.cat(drawn).cpu(), torch.cat(scores).cpu()
