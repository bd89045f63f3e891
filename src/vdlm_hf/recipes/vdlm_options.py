"""The options of `vdlm train` for a VDLM."""

from dataclasses import dataclass, fields

from ..options import option, require_at_least
from ..trainers.options import EncoderOptions, PlannerOptions, RendererOptions
from .options import RecipeOptions


@dataclass(kw_only=True)
class VDLMOptions(RendererOptions, PlannerOptions, EncoderOptions, RecipeOptions):
    model_name_or_path: str | None = option(None, "A planner or renderer to continue from.")
    renderer_name_or_path: str | None = option(None, "A renderer for that planner, in place of its own.")
    planner_steps: int | None = option(
        None, "Steps for the planner. 0 keeps a trained one, and trains a renderer alone."
    )
    renderer_steps: int | None = option(None, "Steps for the renderer. 0 keeps a trained one as it is.")
    rl_steps: int | None = option(None, "Steps of latent RL, for data with an `answer` column. 0 skips it.")
    learning_rate: float | None = option(None, "The planner's peak rate.")
    renderer_learning_rate: float | None = option(None, "The renderer's peak rate.")
    answer_template: str | None = option(
        None, "The final span's wording, as in 'The answer is {}.' Default: inferred."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, planner_steps=0, renderer_steps=0, rl_steps=0)
        if self.planner_steps == 0:
            if unused := [f.name for f in fields(PlannerOptions) if getattr(self, f.name) != f.default]:
                raise ValueError(f"`{unused[0]}` is for training a planner. Leave it out, or raise `planner_steps`.")
            if self.learning_rate is not None:
                raise ValueError("`learning_rate` is the planner's. For the renderer, set `renderer_learning_rate`.")
