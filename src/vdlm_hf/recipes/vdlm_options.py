"""The options of `vdlm train` for a VDLM."""

from dataclasses import dataclass, fields

from ..options import option, refuse_unused, require_at_least
from ..trainers.options import EncoderOptions, PlannerOptions, RendererOptions
from .options import RecipeOptions

NEW_RENDERER_OPTIONS = (
    *("renderer_context", "renderer_backbone", "repeat_tokens"),
    *("renderer_hidden_size", "renderer_num_layers", "renderer_vocab_size"),
)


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
            refuse_unused(self, (own.name for own in fields(PlannerOptions)), "`planner_steps` is 0")
            if self.learning_rate is not None:
                raise ValueError("`learning_rate` is the planner's. For the renderer, set `renderer_learning_rate`.")
        if self.renderer_steps == 0:
            # Those that describe a renderer are compared with the one that is kept.
            names = [own.name for own in fields(RendererOptions) if own.name not in NEW_RENDERER_OPTIONS]
            refuse_unused(self, [*names, "renderer_learning_rate"], "`renderer_steps` is 0")
        if self.rl_steps == 0 or (self.planner_steps == 0 and self.rl_steps is None):
            refuse_unused(self, ["answer_template"], "there is no RL stage")
