"""`vdlm evaluate`."""

import argparse
import json

from ..evaluation.answering import NOT_SETTINGS
from ..evaluation.inversion_options import InversionOptions
from ..evaluation.options import EvaluationOptions
from ..evaluation.posing import TASK_NAMES
from ..evaluation.run import evaluate
from ..models.ssm_mdlm.settings import SSMMDLMGenerationConfig
from ..models.vdlm.settings import VDLMGenerationConfig
from ..models.vec2text.generation import InversionConfig
from .flags import add_flags


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="vdlm evaluate", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("model", nargs="?", default=None, help="the folder or Hub id of a model or of a PEFT adapter")
    parser.add_argument("--task", metavar="NAME", help=f"one of {', '.join(TASK_NAMES)} (the default)")
    parser.add_argument(
        "--data", metavar="PATH", help="a file or the data set's folder (default: the Hub's copy, or generated rows)"
    )
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        help="score these JSON Lines with `text`, and perhaps `prompt`, instead of a model",
    )
    add_flags(parser, [EvaluationOptions], skipped=("steps_column",))
    add_flags(parser.add_argument_group("inversion"), [InversionOptions], skipped=())
    sampling = parser.add_argument_group("generation", "Each defaults to the model's saved setting.")
    add_flags(sampling, [VDLMGenerationConfig, InversionConfig, SSMMDLMGenerationConfig], NOT_SETTINGS)
    options = vars(parser.parse_args(argv))
    print(json.dumps(evaluate(**options).results, indent=2))
