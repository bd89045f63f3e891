"""`vdlm train`."""

import json
from dataclasses import dataclass
from pathlib import Path

from ..hub import push_folder
from ..options import option
from ..recipes.options import RecipeOptions
from ..recipes.vdlm import TrainingRecipe
from .parsing import parse_options

SAMPLES_SHOWN = 3


@dataclass
class PushOptions:
    push_to_hub: bool = option(False, "Upload the finished model.")
    hub_model_id: str | None = option(None, "Its repository. Default: the folder's name.")
    hub_private_repo: bool | None = option(None, "Make a new repository private, and refuse a public one.")


def main(argv: list[str]) -> None:
    options, push = parse_options([RecipeOptions, PushOptions], argv, prog="vdlm train")
    metrics, predictions = TrainingRecipe(options).run()
    for row in list({row["prompt"]: row for row in predictions}.values())[:SAMPLES_SHOWN]:
        print(f"> {row['prompt']}\n{row['text']}\n")
    print(json.dumps(metrics, indent=2))
    if push.push_to_hub:
        name = push.hub_model_id or Path(options.output_dir).resolve().name
        print(push_folder(options.output_dir, name, private=push.hub_private_repo).commit_url)
