"""Generative perplexity and entropy, for `evaluate.load`."""

from typing import Any

import datasets
import evaluate

from vdlm_hf.evaluation import sample_quality


class GenerativePerplexity(evaluate.Metric):
    def _info(self) -> Any:
        return evaluate.MetricInfo(
            description="Perplexity of samples under a causal language model, with their mean token entropy.",
            citation="",
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(
        self,
        predictions: list[str],
        model_id: str = sample_quality.PUBLISHED_SCORER,
        token_ids: list[list[int]] | None = None,
        device: str | None = None,
    ) -> dict[str, float]:
        return sample_quality.generative_perplexity(predictions, sample_quality.Scorer(model_id, device), token_ids)
