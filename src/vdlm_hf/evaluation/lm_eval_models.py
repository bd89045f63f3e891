"""The lm-eval models `vdlm` and `ssm_mdlm`. Importing this registers them; running it starts lm-eval's command."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..models.hardware import available_device
from ..models.loading import load_model
from .answering import CHOOSING_DEFAULTS, Answerer, Planning, Record, Unmasking
from .harness import optional
from .likelihood import NUM_SAMPLES, is_likeliest, likelihood_bound, token_ids
from .problems import Problem, cut_at

logger = logging.getLogger(__name__)

LM: Any = optional("lm_eval.api.model").LM
register_model = optional("lm_eval.api.registry").register_model
# lm-eval lists its own models only while its registry is empty, so they go in first.
optional("lm_eval.models")

NO_LIKELIHOOD = (
    "VDLM predicts latents, not token probabilities, so it has no likelihood or perplexity to offer. "
    "Choose a generation task, or a multiple-choice task whose options follow one context."
)


def _answers(answerer: Answerer, problems: Sequence[Problem]) -> list[Record]:
    answerer.check(problems)
    # One call, so that a repeated prompt gets a new sample each time.
    return answerer(problems) if problems else []


class HarnessModel(LM):
    """`pretrained` is a model, a folder or a Hub id. Other keywords are its generation settings."""

    model_type: str
    answerer: Answerer

    def __init__(
        self, pretrained: Any, revision: str | None = None, device: str | None = None, **settings: Any
    ) -> None:
        super().__init__()
        if isinstance(pretrained, str):
            pretrained = load_model(pretrained, revision).to(available_device(device))
        if (kind := pretrained.config.model_type) != self.model_type:
            raise ValueError(f"This is a {kind} model, but `{self.model_type}` was asked for. Check --model.")
        self.model = pretrained.eval()
        # lm-eval passes these to every model, the first as text.
        size, _ = settings.pop("batch_size", None), settings.pop("max_batch_size", None)
        if str(size).isdecimal():
            settings["batch_size"] = int(size)
        self.settings = settings

    def generate_until(self, requests: list[Any]) -> list[str]:
        if (
            any(request.args[1].get("do_sample") for request in requests)
            and not self.answerer.config.sampling_temperature
        ):
            raise ValueError("This task scores samples. Add do_sample=True, and its temperature, to --model_args.")
        texts, records = [], _answers(self.answerer, [Problem(request.args[0], "") for request in requests])
        for request, record in zip(requests, records, strict=True):
            stops = request.args[1].get("until") or []
            texts.append(cut_at(record["text"], [stops] if isinstance(stops, str) else stops))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts


@register_model("vdlm")
class VDLMHarnessModel(HarnessModel):
    model_type = "vdlm"

    def __init__(self, pretrained: Any, *, seed: int = 0, answer_template: str = "{}", **settings: Any) -> None:
        super().__init__(pretrained, **settings)
        self.answerer = Planning(self.model, self.settings, seed)
        self.chooser = Planning(self.model, CHOOSING_DEFAULTS | self.settings, seed, answer_template=answer_template)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """Multiple choice only: 0 for the option closest by cosine, and -inf for the rest.

        Cosines themselves would pass for log-probabilities, and be divided by lengths or exponentiated.
        """
        options = defaultdict(list)
        for request in requests:
            options[request.task_name, request.doc_id, request.args[0]].append(request.args[1].strip())
        if any(len(offered) < 2 for offered in options.values()):
            raise ValueError(NO_LIKELIHOOD)
        logger.warning("VDLM has no likelihood. It picks options by cosine, so only accuracies have a meaning.")
        problems = [Problem(context, "", choices=tuple(offered)) for (*_, context), offered in options.items()]
        chosen = {key: record["text"] for key, record in zip(options, _answers(self.chooser, problems), strict=True)}
        picks = [chosen[r.task_name, r.doc_id, r.args[0]] == r.args[1].strip() for r in requests]
        return [(0.0 if is_picked else -float("inf"), is_picked) for is_picked in picks]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        raise ValueError(NO_LIKELIHOOD)


@register_model("ssm_mdlm")
class SSMMDLMHarnessModel(HarnessModel):
    """Its likelihoods are lower bounds, each estimated from `num_samples` maskings."""

    model_type = "ssm_mdlm"

    def __init__(self, pretrained: Any, *, seed: int = 0, num_samples: int = NUM_SAMPLES, **settings: Any) -> None:
        super().__init__(pretrained, **settings)
        if num_samples < 1:
            raise ValueError(f"`num_samples` must be at least 1, not {num_samples}.")
        self.answerer, self.num_samples = Unmasking(self.model, self.settings, seed), num_samples

    def _bound(self, context: list[int], target: list[int]) -> float:
        return likelihood_bound(self.model, context, target, self.num_samples, self.answerer.seed)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        results = []
        for request in requests:
            context, target = (token_ids(self.model, text) for text in request.args)
            results.append((self._bound(context, target), is_likeliest(self.model, context, target)))
            self.cache_hook.add_partial("loglikelihood", request.args, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Each text in windows that fill the context, and see nothing of each other."""
        size = self.model.config.max_position_embeddings - 1
        rows = [token_ids(self.model, request.args[0]) for request in requests]
        return [sum(self._bound([], ids[start : start + size]) for start in range(0, len(ids), size)) for ids in rows]


if __name__ == "__main__":
    optional("lm_eval.__main__").cli_evaluate()
