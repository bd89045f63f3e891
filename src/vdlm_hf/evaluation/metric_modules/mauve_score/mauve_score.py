"""MAUVE, for `evaluate.load`."""

from typing import Any

import datasets
import evaluate

from vdlm_hf.evaluation import sample_quality


class MauveScore(evaluate.Metric):
    def _info(self) -> Any:
        return evaluate.MetricInfo(
            description="How alike samples and reference texts are as distributions, from 0 to 1.",
            citation="",
            features=datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")}),
        )

    def _compute(
        self,
        predictions: list[str],
        references: list[str],
        model_id: str = sample_quality.PUBLISHED_SCORER,
        device: str | None = None,
    ) -> dict[str, float]:
        return sample_quality.mauve_score(predictions, references, sample_quality.Scorer(model_id, device))
