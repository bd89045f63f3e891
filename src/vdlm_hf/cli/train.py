"""`vdlm train`."""

import json

from ..trainers.whole_run import WholeRun
from ..trainers.whole_run_options import WholeRunOptions
from .parsing import parse_options, quiet_transformers

SAMPLES_SHOWN = 3


def main(argv: list[str]) -> None:
    (options,) = parse_options([WholeRunOptions], argv, prog="vdlm train")
    quiet_transformers()
    metrics, predictions = WholeRun(options).run()
    for row in list({row["prompt"]: row for row in predictions}.values())[:SAMPLES_SHOWN]:
        print(f"> {row['prompt']}\n{row['text']}\n")
    print(json.dumps(metrics, indent=2))
