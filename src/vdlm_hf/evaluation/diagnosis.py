"""Which stage limits a score: each of planner and renderer, with the other replaced by an ideal one."""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.nn import functional as F

from ..data.examples import Example
from ..data.fitting import fit_to_slots
from ..data.splitting import SplitText, split_text
from ..models.batching import pad_states
from ..models.inversion.outputs import Hypothesis, InversionOutput
from ..models.vec2text.embedding import HypothesisEmbedder
from .answering import Planning, Record
from .grading import Grader
from .journal import Journal
from .problems import Problem


class NearestSpan:
    """An ideal renderer: it writes the known span closest to a latent, and never misspells it."""

    reads_context = False

    def __init__(self, model: Any, spans: Sequence[str]) -> None:
        self.encoder, self.tokenizer = model.encoder, model.renderer.tokenizer
        self.spans, self.latents = spans, model.encoder(spans)
        self.units = F.normalize(self.latents, dim=1)

    def invert(self, latents: torch.Tensor, **options: Any) -> InversionOutput:
        cosines, places = (F.normalize(latents, dim=1) @ self.units.T).max(1)
        texts = [self.spans[place] for place in places.tolist()]
        return InversionOutput(
            texts,
            cosines,
            self.latents[places],
            [[Hypothesis(*pair)] for pair in zip(texts, cosines.tolist(), strict=True)],
        )


class Diagnosis:
    """`known` are the problems whose references and options the ideal renderer can write."""

    def __init__(self, answerer: Any, known: Sequence[Problem]) -> None:
        if not isinstance(answerer, Planning) or answerer.model.renderer is None:
            raise ValueError("A diagnosis needs a planner with its renderer, and a task other than inversion.")
        self.planning, self.model = answerer, answerer.model
        spans = (answerer.worded(p.choices) if p.choices else self._reference(p).spans for p in known)
        self.spans = list(dict.fromkeys(chain.from_iterable(spans)))
        self.model.encoder.span_ids(self.spans)

    def _reference(self, problem: Problem) -> SplitText:
        if problem.choices:
            return SplitText(tuple(self.planning.worded([problem.answer])), ("", ""))
        config = self.model.config
        split = split_text(problem.reference, config.min_span_chars, config.max_span_chars)
        return next(fit_to_slots([Example(problem.prompt, split)], config.num_slots, 0, self.model.encoder)).target

    @torch.no_grad()
    def run(
        self, problems: Sequence[Problem], records: list[Record], grade: Grader, journal: Journal
    ) -> dict[str, Any]:
        """`records` are the whole model's answers to `problems`."""
        with_ideal_renderer = copy.copy(self.planning)
        with_ideal_renderer.model = copy.copy(self.model)
        # An attribute of the copy hides the submodule, which the model itself keeps.
        vars(with_ideal_renderer.model)["renderer"] = NearestSpan(self.model, self.spans)
        size = self.planning.rows_at_once
        rendered = journal.answers("renderer", problems, self._render_references, size)
        planned = journal.answers("planner", problems, with_ideal_renderer, size)
        texts = {
            "renderer": self._as_written(problems, rendered),
            "planner": [record["text"] for record in planned],
            "together": self._as_written(problems, records),
        }
        report: dict[str, Any] = {}
        for stage, written in texts.items():
            grades = grade(problems, written)
            report[stage] = {"score": grades.score, "stderr": grades.stderr}
        exact = [is_exact for record in rendered for is_exact in record["exact"]]
        report["renderer"]["span_exact_match"] = sum(exact) / len(exact)
        report["planner"]["known_spans"] = len(self.spans)
        planner, renderer = report["planner"]["score"], report["renderer"]["score"]
        tie = "neither" if planner == 1 else "both"
        return report | {"limited_by": tie if planner == renderer else "planner" if planner < renderer else "renderer"}

    def _render_references(self, problems: Sequence[Problem]) -> list[Record]:
        references, model = [self._reference(problem) for problem in problems], copy.copy(self.model)
        model.generation_config = self.planning.config
        latents = model.encoder([span for reference in references for span in reference.spans])
        plans = pad_states(latents.split([len(reference.spans) for reference in references]))
        written, records = model.render([problem.prompt for problem in problems], *plans), []
        for reference, steps in zip(references, map(tuple, written), strict=True):
            exact = [step == span for step, span in zip(steps, reference.spans, strict=True)]
            records.append({"text": str(SplitText(steps, reference.separators)), "steps": steps, "exact": exact})
        return records

    def _as_written(self, problems: Sequence[Problem], records: list[Record]) -> list[str]:
        """In multiple choice, the option closest to the last span as it was rendered."""
        if problems[0].choices:
            finals = HypothesisEmbedder(self.model.encoder)([record["steps"][-1] for record in records])
            records = self.planning.choose(problems, finals)
        return [record["text"] for record in records]
