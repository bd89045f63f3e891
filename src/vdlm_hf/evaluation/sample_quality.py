"""Quality of free samples: generative perplexity, entropy and MAUVE."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ..models.batching import IGNORED, batches_by_length, pad_ids
from ..models.hardware import available_device
from ..models.pretrained import load_pretrained, load_tokenizer

PUBLISHED_SCORER = "openai-community/gpt2-large"
TOKENS_PER_BATCH = 4096


def metric_path(name: str) -> str:
    """The folder that `evaluate.load` takes for "generative_perplexity" or "mauve_score"."""
    return str(Path(__file__).with_name("metric_modules") / name)


def token_entropy(ids: Sequence[int]) -> float:
    """The entropy in nats of one sample's own histogram of tokens. It is at most the log of the length."""
    return -sum(count / len(ids) * math.log(count / len(ids)) for count in Counter(ids).values())


class Scorer:
    """A causal language model that judges texts. A text beyond its context is read in consecutive windows."""

    def __init__(self, name_or_path: str = PUBLISHED_SCORER, device: str | torch.device | None = None) -> None:
        self.tokenizer = load_tokenizer(name_or_path)
        model = load_pretrained(AutoModelForCausalLM, name_or_path, dtype=torch.float32)
        self.model = model.to(available_device(device))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if isinstance(texts, str) or not len(texts) or not all(texts):
            raise ValueError("Scoring needs a list of texts, none of them empty.")
        return self.tokenizer(list(texts), verbose=False).input_ids

    def _batches(self, rows: list[list[int]]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        for indices in batches_by_length([len(row) for row in rows], TOKENS_PER_BATCH):
            yield indices, *pad_ids([rows[index] for index in indices], 0, self.model.device)

    @torch.no_grad()
    def perplexity(self, rows: list[list[int]]) -> float:
        """Over the corpus. As in the published protocol, only a row's first end-of-text token can be a target."""
        context, end = self.model.config.max_position_embeddings, self.tokenizer.eos_token_id
        windows, targets = [], []
        for row in rows:
            first_end = row.index(end) if end in row else None
            scored = [IGNORED if token == end and index != first_end else token for index, token in enumerate(row)]
            # Windows overlap by a token, so that each token but the row's first is a target once.
            for start in range(0, len(row) - 1, context - 1):
                windows.append(row[start : start + context])
                targets.append(scored[start + 1 : start + context])
        count = sum(token != IGNORED for window in targets for token in window)
        if not count:
            raise ValueError("The texts have no token to score. Each needs at least two tokens.")
        total = 0.0
        for indices, ids, real in self._batches(windows):
            labels, _ = pad_ids([[*targets[index], IGNORED] for index in indices], IGNORED, ids.device)
            logits = self.model(ids, attention_mask=real, use_cache=False).logits
            total += float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"))
        return math.exp(total / count)

    @torch.no_grad()
    def features(self, rows: list[list[int]]) -> np.ndarray:
        """MAUVE's features: the last hidden state of each row's last token, within the first window."""
        rows = [row[: self.model.config.max_position_embeddings] for row in rows]
        features = np.empty((len(rows), self.model.config.hidden_size), dtype=np.float32)
        for indices, ids, real in self._batches(rows):
            hidden = self.model.base_model(ids, attention_mask=real, use_cache=False).last_hidden_state
            features[indices] = hidden[torch.arange(len(ids)), real.sum(-1) - 1].cpu().numpy()
        return features


def generative_perplexity(
    texts: Sequence[str], scorer: Scorer, token_ids: Sequence[Sequence[int]] | None = None
) -> dict[str, float]:
    """Perplexity under the scorer, and mean entropy: repetition lowers both, so neither means much alone.

    The entropy is of `token_ids`, the samples as they were drawn, or else of the scorer's tokens.
    """
    rows = scorer.encode(texts)
    if token_ids is not None and len(token_ids) != len(rows):
        raise ValueError(f"Got {len(rows)} texts but {len(token_ids)} rows of token_ids. Give one for each text.")
    drawn: Any = rows if token_ids is None else [np.asarray(ids).tolist() for ids in token_ids]
    return {"generative_perplexity": scorer.perplexity(rows), "entropy": fmean(map(token_entropy, drawn))}


def mauve_score(texts: Sequence[str], references: Sequence[str], scorer: Scorer, seed: int = 25) -> dict[str, float]:
    """How alike the samples and the references are as distributions, from 0 to 1."""
    try:
        import mauve
    except ImportError as error:
        raise ImportError('MAUVE needs an extra. In the clone of vdlm_hf, run: pip install ".[mauve]"') from error
    human, sampled = (scorer.features(scorer.encode(group)) for group in (references, texts))
    return {"mauve": float(mauve.compute_mauve(p_features=human, q_features=sampled, seed=seed).mauve)}
