"""`vdlm train`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.utils import validate_repo_id

from ..hub import push_folder, require_private
from ..options import option, refuse_unused
from ..recipes.base import Recipe
from ..recipes.inverter import InverterOptions, InverterRecipe
from ..recipes.options import RecipeOptions
from ..recipes.ssm import SSMRecipe
from ..recipes.ssm_defaults import SSMOptions
from ..recipes.vdlm import VDLMRecipe
from ..recipes.vdlm_options import VDLMOptions
from .parsing import parse_options, peek_options

RECIPES: dict[str, tuple[type[RecipeOptions], type[Recipe[Any]]]] = {
    "vdlm": (VDLMOptions, VDLMRecipe),
    "ssm_mdlm": (SSMOptions, SSMRecipe),
    "vec2text_corrector": (InverterOptions, InverterRecipe),
}
SAMPLES_SHOWN = 3


@dataclass
class ModelTypeOptions:
    model_type: str = option("vdlm", f"One of {', '.join(RECIPES)}. With --help, it shows that kind's options.")

    def __post_init__(self) -> None:
        if self.model_type not in RECIPES:
            raise ValueError(f"`model_type` must be one of {', '.join(RECIPES)}, but is {self.model_type!r}.")


@dataclass
class PushOptions:
    push_to_hub: bool = option(False, "Upload the finished model.")
    hub_model_id: str | None = option(None, "Its repository. Default: the folder's name.")
    hub_private_repo: bool | None = option(None, "Make a new repository private, and refuse a public one.")

    def __post_init__(self) -> None:
        if not self.push_to_hub:
            refuse_unused(self, ["hub_model_id", "hub_private_repo"], "--push_to_hub is not given")


def main(argv: list[str]) -> None:
    options_class, recipe_class = RECIPES[peek_options(ModelTypeOptions, argv).model_type]
    _, options, push = parse_options([ModelTypeOptions, options_class, PushOptions], argv, prog="vdlm train")
    repository = push.hub_model_id or Path(options.output_dir).resolve().name
    if push.push_to_hub:
        validate_repo_id(repository)
    if push.hub_private_repo:
        require_private(repository)
    metrics, predictions = recipe_class(options).run()
    try:
        for row in list({row["prompt"]: row for row in predictions}.values())[:SAMPLES_SHOWN]:
            print(f"> {row['prompt']}\n{row['text']}\n")
        print(json.dumps(metrics, indent=2))
    finally:
        # Also when the output's reader has gone.
        if push.push_to_hub:
            print(push_folder(options.output_dir, repository, private=push.hub_private_repo).commit_url)
