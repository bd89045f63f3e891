"""What an evaluation can be asked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.columns import ColumnNames


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(kw_only=True)
class EvaluationOptions(ColumnNames):
    split: str | None = _option(None, "The split of a folder or Hub data set. Default: the one that is reported.")
    limit: int | None = _option(None, "Score only the first so many questions.")
    num_fewshot: int | None = _option(None, "Worked examples in each prompt. Default: the paper's count.")
    fewshot_data: str | Path | None = _option(None, "A file of worked examples, in the task's format.")
    seed: int = _option(0, "Fixes the worked examples and the model's sampling.")
    answer_template: str = _option("{}", "Multiple choice: how a planner words an option, as in 'The answer is {}.'")
    diagnose: bool = _option(False, "Also score the planner and the renderer apart.")
    output_dir: str | Path | None = _option(None, "Keep the results and every prediction here. A rerun continues.")
    update_card: bool = _option(False, "Add the result to the card in the model's folder.")
    split_spans: bool = _option(False, "Inversion: score the distinct spans of the texts instead of whole rows.")
    unseen_in: str | Path | None = _option(None, "Inversion: leave out what also occurs in this training data.")
    allow_code_execution: bool = _option(False, "HumanEval: run the generated code on this machine.")
    code_seconds: float = _option(10.0, "The time limit of each program.")
    code_megabytes: int = _option(1024, "The memory limit of each program.")
    revision: str | None = _option(None, "The model's branch, tag or commit on the Hub.")
    device: str | None = _option(None, "Where a named model runs. Default: the accelerator, if there is one.")

    def __post_init__(self) -> None:
        for name, minimum in {"limit": 1, "num_fewshot": 0, "seed": 0}.items():
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < minimum):
                raise ValueError(f"`{name}` must be a whole number of at least {minimum}, but is {value!r}.")
