"""The options of `vdlm train`."""

from dataclasses import dataclass, field, fields
from typing import Any

from ..data.sources import DataOptions
from ..options import option
from ..trainers.options import EncoderOptions, PlannerOptions, RendererOptions


@dataclass(kw_only=True)
class RecipeOptions(RendererOptions, PlannerOptions, EncoderOptions, DataOptions):
    output_dir: str = field(metadata={"help": "Ends as a loadable model. The same command continues a stopped run."})
    model_name_or_path: str | None = option(None, "A planner or renderer to continue from.")
    renderer_name_or_path: str | None = option(None, "A renderer for that planner, in place of its own.")
    max_steps: int | None = option(
        None, "Steps for each stage that has no number of its own. Default: until held-out rows stop improving."
    )
    planner_steps: int | None = option(
        None, "Steps for the planner. 0 keeps a trained one, and trains a renderer alone."
    )
    renderer_steps: int | None = option(None, "Steps for the renderer. 0 keeps a trained one as it is.")
    rl_steps: int | None = option(None, "Steps of latent RL, for data with an `answer` column. 0 skips it.")
    learning_rate: float | None = option(None, "The planner's peak rate.")
    renderer_learning_rate: float | None = option(None, "The renderer's peak rate.")
    per_device_train_batch_size: int | None = option(None, "The batch size of every stage.")
    answer_template: str | None = option(
        None, "The final span's wording, as in 'The answer is {}.' Default: inferred."
    )
    bf16: bool | None = option(None, "Mixed precision. Default: on where it is fast.")
    use_cpu: bool = option(False, "Leave an accelerator unused.")
    seed: int = option(42, "Seeds the weights, the order of the data and every draw.")
    save_steps: float = option(250, "Steps between checkpoints.")
    disable_tqdm: bool = option(False, "Print log lines instead of progress bars.")

    def __post_init__(self) -> None:
        lowest = {"max_steps": 1, "planner_steps": 0, "renderer_steps": 0, "rl_steps": 0}
        for name, minimum in lowest.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")
        if self.planner_steps == 0:
            if unused := [f.name for f in fields(PlannerOptions) if getattr(self, f.name) != f.default]:
                raise ValueError(f"`{unused[0]}` is for training a planner. Leave it out, or raise `planner_steps`.")
            if self.learning_rate is not None:
                raise ValueError("`learning_rate` is the planner's. For the renderer, set `renderer_learning_rate`.")

    def for_stage(self, arguments_class: Any, folder: str, steps: int | None, **own: Any) -> Any:
        """A stage's training arguments: these options where the names agree, then `own`. `None` keeps a default."""
        shared = {f.name: getattr(self, f.name) for f in fields(arguments_class) if hasattr(self, f.name)}
        settings = shared | {"output_dir": folder, "max_steps": steps or self.max_steps} | own
        return arguments_class(**{name: value for name, value in settings.items() if value is not None})
