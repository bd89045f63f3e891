"""How each of the three models answers problems."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
from torch.nn import functional as F

from ..data.answered import worded
from ..models.loading import renderer_of
from ..models.ssm_mdlm import SSMMDLM
from ..models.ssm_mdlm.prompts import encode_prompts
from ..models.vdlm import VDLMForLatentDiffusion
from .likelihood import NUM_SAMPLES, likelihood_bound, token_ids
from .problems import Problem, continuation, cut_at
from .recovery import recovery

# What was answered, ready for JSON. `text` is what gets graded.
Record = dict[str, Any]
# These change what `generate` returns, or are set from the evaluation's own options.
NOT_SETTINGS = ("seed", "render", "output_trace", "return_trace", "num_return_sequences", "check_scale")
# An anchored latent is that of its rendered text. Options are compared with the planner's own, as in the paper.
CHOOSING_DEFAULTS = {"anchor": False}


class Answerer:
    """`settings` are all the model's generation settings, with the caller's in place of the saved ones."""

    method = "generation"
    rows_at_once = 256

    def __init__(self, model: Any, overrides: dict[str, Any], seed: int = 0) -> None:
        if fixed := [name for name in NOT_SETTINGS if name in overrides]:
            raise ValueError(f"`{fixed[0]}` cannot be set for an evaluation. Leave it out.")
        self.model, self.seed = model, seed
        saved = model.generation_config
        # A problem gets one answer, however many samples the model was saved to give.
        single = {"num_return_sequences": 1} if hasattr(saved, "num_return_sequences") else {}
        self.config = saved.overridden(**overrides, **single)
        self.settings = {name: value for name, value in asdict(self.config).items() if name not in NOT_SETTINGS}

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise now for an input that is too long, not after hours."""
        raise NotImplementedError

    def __call__(self, problems: Sequence[Problem]) -> list[Record]:
        raise NotImplementedError


class Inverter(Answerer):
    method = "inversion"

    def check(self, problems: Sequence[Problem]) -> None:
        self.model.encoder.span_ids([problem.reference for problem in problems])

    def __call__(self, problems: Sequence[Problem]) -> list[Record]:
        references, encoder = [problem.reference for problem in problems], self.model.encoder
        output = self.model.invert(encoder(references, project=False), self.config, check_scale=False)
        rows = zip(output.texts, output.cosines.tolist(), recovery(encoder, references, output.texts)[0], strict=True)
        return [{"text": text, "cosine": cosine, "recovered": recovered} for text, cosine, recovered in rows]


class Planning(Answerer):
    """`answer_template` words an option as this planner words its last span."""

    def __init__(
        self,
        model: Any,
        overrides: dict[str, Any],
        seed: int = 0,
        stops: Sequence[str] = (),
        answer_template: str = "{}",
    ) -> None:
        super().__init__(model, overrides, seed)
        # A faulty template is refused before any work.
        worded("", answer_template)
        self.stops, self.answer_template = stops, answer_template

    def worded(self, options: Sequence[str]) -> list[str]:
        return [worded(option, self.answer_template) for option in options]

    def check(self, problems: Sequence[Problem]) -> None:
        self.model.prompt_ids([problem.prompt for problem in problems])
        if options := self.worded([option for problem in problems for option in problem.choices]):
            self.model.encoder.span_ids(options)

    def __call__(self, problems: Sequence[Problem]) -> list[Record]:
        if not problems[0].choices:
            output = self._generate(problems, render=True)
            return [
                {"text": cut_at(text, self.stops), "steps": steps}
                for text, steps in zip(output.texts, output.steps, strict=True)
            ]
        output = self._generate(problems, render=self.model.renderer is not None)
        finals = output.latents[torch.arange(len(problems)), output.span_mask.sum(1) - 1]
        steps = output.steps or [[] for _ in problems]
        return [choice | {"steps": spans} for choice, spans in zip(self.choose(problems, finals), steps, strict=True)]

    def _generate(self, problems: Sequence[Problem], render: bool) -> Any:
        prompts = [problem.prompt for problem in problems]
        return self.model.generate(prompts, generation_config=self.config, render=render, seed=self.seed)

    @torch.no_grad()
    def choose(self, problems: Sequence[Problem], finals: torch.Tensor) -> list[Record]:
        """For each problem, the option whose latent has the highest cosine to its row of `finals`."""
        latents = self.model.encoder(self.worded(list(chain.from_iterable(p.choices for p in problems))))
        records = []
        for problem, final, own in zip(
            problems, finals, latents.split([len(p.choices) for p in problems]), strict=True
        ):
            cosines = F.cosine_similarity(own, final[None])
            records.append({"text": problem.choices[int(cosines.argmax())], "option_cosines": cosines.tolist()})
        return records


class Unmasking(Answerer):
    """Options are ranked by their likelihood bound per character, as lm-eval's `acc_norm` ranks them."""

    def __init__(self, model: Any, overrides: dict[str, Any], seed: int = 0, stops: Sequence[str] = ()) -> None:
        super().__init__(model, overrides, seed)
        self.rows_at_once, self.stops = self.config.batch_size, stops

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            texts = [problem.prompt + continuation(problem.prompt, option) for option in problem.choices]
            ids, real = encode_prompts(self.model.tokenizer, texts or [problem.prompt])
            self.model.check_input(ids, real)

    def __call__(self, problems: Sequence[Problem]) -> list[Record]:
        if problems[0].choices:
            return [self._choose(problem) for problem in problems]
        prompts = [problem.prompt for problem in problems]
        output = self.model.generate(prompts, generation_config=self.config, seed=self.seed)
        # The space that joins a text to its prompt is no part of the answer. Indentation after a newline is.
        texts = [t.removeprefix(continuation(p, "")) for p, t in zip(prompts, output.texts, strict=True)]
        return [{"text": cut_at(text, self.stops)} for text in texts]

    def _choose(self, problem: Problem) -> Record:
        context = token_ids(self.model, problem.prompt)
        targets = [token_ids(self.model, continuation(problem.prompt, option)) for option in problem.choices]
        bounds = [likelihood_bound(self.model, context, target, NUM_SAMPLES, self.seed) for target in targets]
        rates = [b / len(option) if option else -torch.inf for b, option in zip(bounds, problem.choices, strict=True)]
        return {"text": problem.choices[rates.index(max(rates))], "option_bounds": bounds}


def answerer_for(
    model: Any,
    overrides: dict[str, Any],
    seed: int,
    *,
    inverting: bool,
    choosing: bool,
    stops: Sequence[str],
    answer_template: str,
) -> Answerer:
    kind = model.config.model_type
    answerer: Answerer
    if inverting:
        if (renderer := renderer_of(model)) is None:
            raise ValueError(f"Inversion needs a renderer, and this {kind} model has none. Name a model that does.")
        return Inverter(renderer, overrides, seed)
    if isinstance(model, VDLMForLatentDiffusion):
        overrides = CHOOSING_DEFAULTS | overrides if choosing else overrides
        answerer, method = Planning(model, overrides, seed, stops, answer_template), "cosine"
    elif isinstance(model, SSMMDLM):
        if choosing and (unused := sorted(overrides.keys() - {"batch_size"})):
            raise ValueError(f"Options are ranked by likelihood, so `{unused[0]}` would have no effect. Leave it out.")
        answerer, method = Unmasking(model, overrides, seed, stops), "likelihood bound per character"
    else:
        raise ValueError(f"A {kind} model takes no prompts. Its task is `inversion`.")
    if choosing:
        answerer.method = method
    return answerer
