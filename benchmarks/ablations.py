"""The VDLM paper's tables 3 to 6 on the word problems, and this library's departures from the paper.

python benchmarks/ablations.py --work runs/ablations --plots docs/images

The planner stops early, so that its latents are as imperfect as a hard task's. Scores are whole solutions right, on
development prompts. Each is kept in --work, so a stopped run continues and --seeds can spread it over processes.
Plots need `pip install ".[plots]"`.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ablation_patches as patches
from training import QUIET, timed_training

from vdlm_hf import PlannerTrainer, PlannerTrainingArguments, RendererTrainer, RendererTrainingArguments
from vdlm_hf.data.examples import as_dataset
from vdlm_hf.data.word_problems import word_problems
from vdlm_hf.evaluation.scoring import prompted_problems, score

TRAINING_ROWS, DEVELOPMENT_ROWS = 6000, 500
PLANNER_STEPS, HYPOTHESIZER_STEPS, CORRECTOR_STEPS = 300, 300, 150
CORRECTIONS, ALPHAS, LEVELS = (0, 1, 3, 5, 10, 20), (0.001, 0.005, 0.01, 0.02, 0.05), (0.4, 0.8, 1.6)
# These change the latent space, and so need a renderer of their own.
SPACE_OPTIONS = ("encoder", "latent_size")


class Arm(NamedTuple):
    """Options of the two trainers and of `generate`. `variant` holds for the planner's training and for scoring."""

    planner: dict = {}
    renderer: dict = {"guess_share": 0}
    generation: dict = {}
    variant: Callable = nullcontext
    scoring: Callable = nullcontext


def paper_noise(alpha):
    return Arm(renderer={"paper_noise": alpha})


RENDERERS = {
    "plain": paper_noise(0.0),
    "paper's noise, α = 0.01": paper_noise(0.01),
    "latent noise": Arm(),
    "latent noise and guesses": Arm(renderer={}),
}
TABLES = {
    "corrections": {
        (name, steps): arm._replace(generation={"num_corrections": steps})
        for name, arm in RENDERERS.items()
        for steps in CORRECTIONS
    },
    "renderers": RENDERERS,
    "noise": {
        "none": paper_noise(0.0),
        **{f"α = {alpha}": paper_noise(alpha) for alpha in ALPHAS},
        **{f"latent, up to {level}": Arm(renderer={"guess_share": 0, "noise_level": level}) for level in LEVELS},
        **{f"guesses, up to {level}": Arm(renderer={"noise_level": level}) for level in LEVELS[1:]},
    },
    "feedback": {"none": Arm(), "SLERP": Arm(variant=patches.slerp_feedback)},
    "encoders": {
        "all-MiniLM-L6-v2": Arm(),
        "e5-small-v2": Arm({"encoder": "intfloat/e5-small-v2"}),
        "t5-small": Arm({"encoder": "google-t5/t5-small"}),
    },
    "departures": {
        "all of them": Arm(),
        "no anchoring": Arm(generation={"anchor": False}),
        "all slots at once": Arm(generation={"num_steps": 1}),
        "left to right": Arm(generation={"order": "left_to_right"}),
        "last hypothesis": Arm(scoring=partial(patches.last_hypothesis, 10)),
        "no whitening": Arm({"latent_size": 0}),
        "visible pads": Arm(variant=patches.visible_pads),
        "no suffix masks": Arm({"suffix_mask_share": 0}),
        "no convolution": Arm(variant=patches.no_convolution),
        "AdamW": Arm({"use_muon": False}),
    },
}
DEFAULTS = {"noise_level": RendererTrainingArguments.noise_level, "num_corrections": 10}


def key(*parts):
    """The same for arms that differ only in spelling out a default."""
    parts = [{k: v for k, v in p.items() if DEFAULTS.get(k) != v} if isinstance(p, dict) else p for p in parts]
    return json.dumps(parts, sort_keys=True, default=lambda function: getattr(function, "func", function).__name__)


class Experiment:
    def __init__(self, work, seed):
        rows = word_problems()["train"]
        self.rows, seen = rows[:TRAINING_ROWS], {row["prompt"] for row in rows[:TRAINING_ROWS]}
        self.development = prompted_problems(
            as_dataset([r for r in rows if r["prompt"] not in seen][:DEVELOPMENT_ROWS])
        )
        self.common = {"output_dir": str(work / f"seed-{seed}"), "seed": seed, **QUIET}
        self.path, self.models = work / f"seed-{seed}.json", {}
        self.results = json.loads(self.path.read_text()) if self.path.exists() else {}

    def trained(self, name, build):
        if name not in self.models:
            timed_training(trainer := build())
            self.models[name] = trainer.model
        model = self.models[name]
        return copy.deepcopy(model, {id(model.encoder): model.encoder})

    def planner(self, options, variant=nullcontext):
        args = PlannerTrainingArguments(max_steps=PLANNER_STEPS, **self.common, **options)
        with variant():
            return self.trained(key("planner", options, variant), lambda: PlannerTrainer(None, args, self.rows))

    def renderer(self, space, options):
        def trainer(start, steps, corrector_steps, options):
            args = {"max_steps": steps, "corrector_share": corrector_steps / steps, **self.common, **options}
            return RendererTrainer(start, RendererTrainingArguments(**args, renderer_context=False), self.rows)

        def build():
            if "paper_noise" not in options:
                return trainer(self.planner(space), HYPOTHESIZER_STEPS + CORRECTOR_STEPS, CORRECTOR_STEPS, options)
            # The paper's noise is on the corrector alone, so one clean hypothesizer serves every α.
            clean = self.trained("clean", lambda: trainer(self.planner(space), HYPOTHESIZER_STEPS, 0, options))
            return trainer(clean, CORRECTOR_STEPS, CORRECTOR_STEPS, options)

        return self.trained(key("renderer", space, options), build)

    def result(self, arm):
        if (name := key(*arm)) not in self.results:
            model = self.planner(arm.planner, arm.variant)
            space = {option: value for option, value in arm.planner.items() if option in SPACE_OPTIONS}
            model.attach_renderer(self.renderer(space, arm.renderer))
            with arm.variant(), arm.scoring():
                self.results[name] = 100 * score(model, self.development, **arm.generation)[0]["exact_match"]
            self.path.write_text(json.dumps(self.results, indent=1))
        return self.results[name]


def plot(name, scores, path):
    from matplotlib.figure import Figure

    figure = Figure((6.5, 3 if name == "corrections" else 0.9 + 0.28 * len(scores)), layout="constrained")
    axes, label = figure.subplots(), "Whole solutions right, %"
    if name == "corrections":
        for renderer in RENDERERS:
            runs = [scores[renderer, steps] for steps in CORRECTIONS]
            axes.plot(CORRECTIONS, list(map(statistics.mean, runs)), "o-", markersize=3, label=renderer)
            axes.fill_between(CORRECTIONS, list(map(min, runs)), list(map(max, runs)), alpha=0.1)
        axes.set(xlabel="Corrections", ylabel=label, xticks=CORRECTIONS)
        axes.legend(fontsize="small")
    else:
        axes.barh(list(scores), list(map(statistics.mean, scores.values())), color="lightsteelblue")
        for arm, runs in scores.items():
            axes.plot(runs, [arm] * len(runs), "k.")
        axes.set(xlabel=f"{label} (a dot for each seed)", xlim=(0, 100))
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--plots", type=Path, help="a folder for one PNG a table")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    experiments = [Experiment(options.work, seed) for seed in options.seeds]
    for name in options.tables:
        print(f"\n| {name} | mean (lowest to highest) |\n|---|---|")
        scores = {}
        for label, arm in TABLES[name].items():
            runs = scores[label] = [experiment.result(arm) for experiment in experiments]
            print(f"| {label} | {statistics.mean(runs):.1f} ({min(runs):.1f} to {max(runs):.1f}) |", flush=True)
        if options.plots:
            plot(name, scores, options.plots / f"ablation-{name}.png")


if __name__ == "__main__":
    main()
