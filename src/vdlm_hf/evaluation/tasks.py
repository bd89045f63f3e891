"""The benchmarks: where each is, how it is asked and how it is graded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jinja2 import UndefinedError

from ..data.parsers import Row
from . import benchmarks, formats
from .answers import same_mathematics, same_number, same_words
from .grading import Grader, as_descriptions, by_answer, by_bleu, by_option
from .problems import Problem, with_shots
from .sources import Source

MATH_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)


@dataclass(frozen=True)
class Benchmark:
    """
    Args:
        grade: `None` if grading means running code.
        num_fewshot: The paper's count of worked examples.
        examples: The split that they come from, or a function that gives a fixed set.
        examples_in_order: Take the first ones instead of drawing them.
        stops: Where a model that runs on is cut off.
    """

    source: Source
    build: Callable[[Row], Problem]
    grade: Grader | None = by_option
    num_fewshot: int = 0
    examples: str | Callable[[], list[Problem]] = "train"
    examples_in_order: bool = False
    stops: tuple[str, ...] = ()

    def load(self, data: str | Path | None, split: str | None = None) -> list[Problem]:
        """The rows as problems, with neither preamble nor worked examples in their prompts."""
        problems, name = [], data or self.source.hub_id
        for number, row in enumerate(self.source.rows(data, split or self.source.split), 1):
            try:
                problems.append(self.build({column: cell for column, cell in row.items() if cell is not None}))
            except (LookupError, OverflowError, TypeError, AttributeError, UndefinedError, ValueError) as error:
                if isinstance(error.__cause__, ModuleNotFoundError):
                    raise
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise ValueError(
                    f"Row {number} of {name} does not fit this task: {cause}. Its columns are {', '.join(row)}. "
                    "Check the task's name, or repair that row."
                ) from error
        if not problems:
            raise ValueError(f"{name} has no questions. Give data with at least one.")
        return problems

    def prompted(
        self,
        problems: list[Problem],
        num_fewshot: int,
        seed: int = 0,
        data: str | Path | None = None,
        fewshot_data: str | Path | None = None,
    ) -> list[Problem]:
        pool = self._example_pool(data, fewshot_data) if num_fewshot else []
        return with_shots(problems, pool, num_fewshot, seed, self.examples_in_order)

    def _example_pool(self, data: str | Path | None, fewshot_data: str | Path | None) -> list[Problem]:
        if callable(self.examples):
            return self.examples() if fewshot_data is None else self.load(fewshot_data, "train")
        if fewshot_data is not None or data is None or self.examples == self.source.split:
            return self.load(fewshot_data or data, self.examples)
        path = Path(data).expanduser()
        folder = path if path.is_dir() else path.parent
        if not self.source.files(folder, self.examples):
            raise ValueError(
                f"Worked examples come from the {self.examples} split, which is not in {folder}. "
                "Name its file with --fewshot_data, or pass --num_fewshot 0."
            )
        return self.load(folder, self.examples)


BENCHMARKS = {
    "mmlu": Benchmark(
        Source(
            "cais/mmlu",
            lambda: ["all"],
            patterns=("{0}/*_{0}.csv*", "*_{}.csv*", "../{0}/*_{0}.csv*"),
            file_splits={"validation": "val"},
            many_files=True,
            read=formats.read_mmlu,
        ),
        benchmarks.mmlu,
        num_fewshot=5,
        examples="dev",
        examples_in_order=True,
    ),
    "mmlu_pro": Benchmark(
        Source("TIGER-Lab/MMLU-Pro"), benchmarks.mmlu_pro, examples="validation", examples_in_order=True
    ),
    "bbh": Benchmark(
        Source(
            "SaylorTwift/bbh",
            benchmarks.bbh_subtasks,
            patterns=("bbh/*.json*", "*.json*"),
            many_files=True,
            read=formats.read_bbh,
        ),
        benchmarks.bbh,
        by_answer(same_words),
        num_fewshot=3,
        examples=benchmarks.bbh_examples,
        examples_in_order=True,
        stops=("\nQ:",),
    ),
    "arc_challenge": Benchmark(Source("allenai/ai2_arc", lambda: ["ARC-Challenge"]), benchmarks.arc_challenge),
    "truthfulqa": Benchmark(
        Source(
            "truthfulqa/truthful_qa",
            lambda: ["multiple_choice"],
            split="validation",
            patterns=("mc_task.json*", "*/mc_task.json*"),
            read=formats.read_truthfulqa,
        ),
        benchmarks.truthfulqa,
        examples="validation",
    ),
    "piqa": Benchmark(
        Source("baber/piqa", split="validation", file_splits={"validation": "valid"}, read=formats.read_piqa),
        benchmarks.piqa,
    ),
    "gsm8k": Benchmark(
        Source("openai/gsm8k", lambda: ["main"]),
        benchmarks.gsm8k,
        by_answer(same_number),
        num_fewshot=4,
        stops=("Question:",),
    ),
    "math": Benchmark(
        Source("EleutherAI/hendrycks_math", lambda: MATH_SUBJECTS),
        benchmarks.math,
        by_answer(same_mathematics),
        num_fewshot=4,
        examples=benchmarks.math_examples,
        examples_in_order=True,
        stops=("Problem:",),
    ),
    "gpqa": Benchmark(
        Source("Idavidrein/gpqa", lambda: ["gpqa_main"], split="train", patterns=("gpqa_main.*", "*/gpqa_main.*")),
        benchmarks.gpqa,
        num_fewshot=5,
    ),
    "humaneval": Benchmark(
        Source("openai/openai_humaneval", patterns=("HumanEval.*", "*/HumanEval.*")),
        benchmarks.humaneval,
        grade=None,
        examples="test",
        stops=("\nclass", "\ndef", "\n#", "\nif", "\nprint"),
    ),
    "babi": Benchmark(
        Source(
            "Muennighoff/babi",
            patterns=("qa*_{}.txt*", "en-valid-10k/qa*_{}.txt*"),
            file_splits={"validation": "valid"},
            many_files=True,
            read=formats.read_babi,
        ),
        benchmarks.babi,
        by_answer(same_words),
    ),
    "e2e": Benchmark(
        Source(
            "tuetschek/e2e_nlg",
            revision="refs/convert/parquet",
            patterns=("{}set_w_refs.csv*", "{}set.csv*"),
            file_splits={"validation": "dev"},
        ),
        benchmarks.e2e,
        as_descriptions,
    ),
    "webnlg": Benchmark(Source(None, file_splits={"validation": "dev"}), benchmarks.webnlg, by_bleu),
}
