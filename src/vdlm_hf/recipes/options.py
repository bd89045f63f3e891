"""The options of `vdlm train` that every kind of model has."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from transformers import TrainingArguments

from ..data.sources import DataOptions
from ..options import option, require_at_least

ArgumentsT = TypeVar("ArgumentsT", bound=TrainingArguments)


@dataclass(kw_only=True)
class RecipeOptions(DataOptions):
    output_dir: str = field(metadata={"help": "Ends as a loadable model. The same command continues a stopped run."})
    model_name_or_path: str | None = option(None, "A model to continue from.")
    max_steps: int | None = option(
        None, "Steps for each stage that has no number of its own. Default: until held-out rows stop improving."
    )
    learning_rate: float | None = option(None, "The peak rate.")
    per_device_train_batch_size: int | None = option(None, "The batch size of every stage.")
    bf16: bool | None = option(None, "Mixed precision. Default: on where it is fast.")
    use_cpu: bool = option(False, "Leave an accelerator unused.")
    seed: int = option(42, "Seeds the weights, the order of the data and every draw.")
    save_steps: float = option(250, "Steps between checkpoints.")
    disable_tqdm: bool = option(False, "Print log lines instead of progress bars.")

    def __post_init__(self) -> None:
        require_at_least(self, max_steps=1, learning_rate=0, per_device_train_batch_size=1, seed=0)

    def for_stage(
        self, arguments_class: type[ArgumentsT], folder: str, steps: int | None = None, **own: Any
    ) -> ArgumentsT:
        """A stage's training arguments: these options where the names agree, then `own`. `None` keeps a default."""
        shared = {f.name: getattr(self, f.name) for f in fields(arguments_class) if hasattr(self, f.name)}
        settings = shared | {"output_dir": folder, "max_steps": steps or self.max_steps} | own
        return arguments_class(**{name: value for name, value in settings.items() if value is not None})
