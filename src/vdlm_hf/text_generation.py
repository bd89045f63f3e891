"""transformers' "text-generation" task, for diffusion models too."""

from typing import Any

from transformers import Pipeline, PreTrainedModel, TextGenerationPipeline

from .models.loading import without_wrapper
from .models.ssm_mdlm import SSMMDLM
from .models.ssm_mdlm.prompts import has_blanks
from .models.vdlm.streaming import gap
from .pipelines import DiffusionGenerationPipeline


class DiffusionTextGenerationPipeline(DiffusionGenerationPipeline):
    """As in the stock pipeline, `generated_text` starts with the input unless `return_full_text` is false."""

    def _forward(self, prompts: list[Any], batch_number: int, **options: Any) -> list[list[dict[str, Any]]]:
        is_full = options.pop("return_full_text", None) in (None, True)
        results = super()._forward(prompts, batch_number, **options)
        if is_full:
            for prompt, samples in zip(prompts, results, strict=True):
                for sample in samples:
                    sample["generated_text"] = self._after(prompt, sample["generated_text"])
        return results

    def _after(self, prompt: str | list[dict[str, str]], text: str) -> str | list[dict[str, str]]:
        if not isinstance(prompt, str):
            return [*prompt, {"role": "assistant", "content": text}]
        # A prompt with blanks comes back whole.
        if isinstance(self.network, SSMMDLM) and has_blanks(self.network.tokenizer, prompt):
            return text
        return prompt + gap(prompt, text) + text


class TextGenerationRouter(TextGenerationPipeline):
    """The task's entry in the registry. It is never built: any model but ours gets the stock pipeline itself."""

    def __new__(cls, model: PreTrainedModel, **kwargs: Any) -> Pipeline:
        is_ours = isinstance(without_wrapper(model), DiffusionGenerationPipeline.model_classes)
        return (DiffusionTextGenerationPipeline if is_ours else TextGenerationPipeline)(model=model, **kwargs)
