"""Rebuild `model_cards/` from finished runs of `vdlm train`.

    python utils/build_model_cards.py runs/quickstart runs/qa1 runs/qa15 runs/qa16 runs/e2e

A run's folder name selects its entry in `REFERENCE_RUNS`, and names its card. Every figure comes from the folder.
"""

import argparse
import json
import re
from pathlib import Path

from vdlm_hf.hub.cards import Run, read_card, render_card
from vdlm_hf.hub.files import METRICS
from vdlm_hf.models.loading import load_model

SETTING_ROW = re.compile(r"^\| ([\w.]+) \| `([^`]*)` \|$", re.MULTILINE)
# What a run's folder does not record: the title of its data, and a prompt in the form of that data.
REFERENCE_RUNS = {
    "quickstart": (None, None),
    "qa1": ("bAbI task 1 (Weston et al., 2015)", "Mary went to the garden. John moved to the office. Where is Mary?"),
    "qa15": (
        "bAbI task 15 (Weston et al., 2015)",
        "Cats are afraid of wolves. Mice are afraid of sheep. Emily is a cat. What is emily afraid of?",
    ),
    "qa16": (
        "bAbI task 16 (Weston et al., 2015)",
        "Lily is a frog. Lily is green. Greg is a frog. What color is Greg?",
    ),
    "e2e": ("E2E NLG (Novikova et al., 2017)", "name[The Mill], eatType[pub], food[Italian], area[riverside]"),
}


def card_of(folder: Path) -> str:
    title, prompt = REFERENCE_RUNS[folder.name]
    # The run's own card is the only record of the settings that were chosen for it.
    settings = {name: json.loads(value) for name, value in SETTING_ROW.findall(read_card(folder))}
    metrics = json.loads((folder / METRICS).read_bytes())
    run = Run(None if title is None else "", metrics, settings, dataset_title=title, example_prompt=prompt)
    return render_card(load_model(str(folder)), folder.name, run)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path(__file__).parents[1] / "model_cards")
    options = parser.parse_args(argv)
    if unknown := [folder.name for folder in options.runs if folder.name not in REFERENCE_RUNS]:
        parser.error(f"{', '.join(unknown)}: not a reference run. Add it to REFERENCE_RUNS.")
    options.output_dir.mkdir(parents=True, exist_ok=True)
    for folder in options.runs:
        (options.output_dir / f"{folder.name}.md").write_text(card_of(folder), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
