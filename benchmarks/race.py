"""VDLM's generation against token masked diffusion and an autoregressive T5, all trained for the same time.

python benchmarks/race.py --work runs/race [--data TRAIN DEV TEST]

Without --data it runs on the word problems and scores whole solutions; with it, BLEU. VDLM trains first, from an
empty cache, and the rivals get its time. Each side takes its cheapest setting that comes within a point of its best
on development prompts. Models and settings are kept in --work, so a second run only times them.
"""

import argparse
import json
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import race_rivals as rivals
import torch
from meter import Meter, now
from training import QUIET, fastest_t5_attention, timed_training
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer, set_seed

from vdlm_hf import PlannerTrainer, PlannerTrainingArguments, RendererTrainer, RendererTrainingArguments
from vdlm_hf.data.reading import load_rows
from vdlm_hf.data.word_problems import word_problems
from vdlm_hf.evaluation.metrics import bleu, match_rate
from vdlm_hf.models.hardware import default_device, has_fast_bf16

DEVELOPMENT_PROMPTS, TOLERANCE = 300, 1.0
GREEDY_UNMASKING = {"order": "confidence", "temperature": 0, "batch_size": rivals.GENERATION_ROWS}
# Cheapest first.
SETTINGS = {
    "VDLM": [
        *({"num_steps": steps, "num_corrections": 0} for steps in (1, 2, None)),
        {"num_corrections": 10},
        {"num_corrections": 0, "sequence_beam_width": 4},
    ],
    "SSMMDLM": [
        *(GREEDY_UNMASKING | {"num_steps": steps} for steps in (1, 2)),
        *(GREEDY_UNMASKING | {"threshold": threshold} for threshold in (0.3, 0.5, 0.7, 0.9, None)),
    ],
    "T5": [{"num_beams": beams} for beams in (1, 4)],
}


def kept(path, work):
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def train_vdlm(rows, options, folder):
    with tempfile.TemporaryDirectory() as cache:
        common, start = QUIET | {"output_dir": str(folder), "cache_dir": cache}, now()
        args = PlannerTrainingArguments(max_steps=options.planner_steps, **common)
        timed_training(planner := PlannerTrainer(None, args, rows))
        own = {
            "max_steps": options.renderer_steps,
            "corrector_share": options.corrector_share,
            "renderer_context": False,
        }
        timed_training(RendererTrainer(planner.model, RendererTrainingArguments(**own, **common), rows))
        seconds = now() - start
    planner.model.save_pretrained(folder)
    return {"seconds": seconds, "steps": options.planner_steps + options.renderer_steps}


def train_all(rows, options):
    work = options.work
    runs = {"VDLM": kept(work / "VDLM.json", partial(train_vdlm, rows, options, work / "VDLM"))}
    width = AutoConfig.from_pretrained(work / "VDLM").hidden_size
    for name, train, start in (
        ("SSMMDLM", rivals.train_token_diffusion, options.backbone),
        ("T5", rivals.train_t5, width),
    ):
        set_seed(42)
        runs[name] = kept(
            work / f"{name}.json", partial(train, rows, start, runs["VDLM"]["seconds"], str(work / name))
        )
    return runs


def writer(folder):
    """A function from prompts and settings to texts."""
    if folder.name == "T5":
        t5 = AutoModelForSeq2SeqLM.from_pretrained(
            folder, attn_implementation=fastest_t5_attention(), use_kernels=False
        )
        return partial(rivals.t5_texts, t5.to(default_device()), AutoTokenizer.from_pretrained(folder))
    model = AutoModel.from_pretrained(folder).to(default_device())
    return lambda prompts, **settings: model.generate(prompts, **settings).texts


class Course:
    """Rows to answer, and how the answers are scored."""

    def __init__(self, rows, by_bleu):
        self.rows, self.by_bleu = rows, by_bleu
        self.prompts = list(dict.fromkeys(row["prompt"] for row in rows))

    def sample(self, count):
        chosen = set(random.Random(0).sample(self.prompts, min(count, len(self.prompts))))
        return Course([row for row in self.rows if row["prompt"] in chosen], self.by_bleu)

    def texts(self, write, settings, bf16):
        with torch.autocast(default_device().type, torch.bfloat16, enabled=bf16):
            return write(self.prompts, **settings)

    def score(self, texts):
        text_of = dict(zip(self.prompts, texts, strict=True))
        columns = zip(*((row["prompt"], row["completion"], text_of[row["prompt"]]) for row in self.rows), strict=True)
        return bleu(*columns) if self.by_bleu else 100 * match_rate(*columns)


def development_scores(course, write, candidates):
    return [course.score(course.texts(write, settings, has_fast_bf16(default_device()))) for settings in candidates]


def race(course, entries, rounds):
    """For each side and precision: prompts a second, and the score. The sides take turns."""
    meter, texts = Meter(default_device()), {}
    precisions = [False, *[True] * has_fast_bf16(default_device())]
    runners = {(name, bf16): (*entry, bf16) for name, entry in entries.items() for bf16 in precisions}

    def run(key):
        texts[key] = course.texts(*runners[key])

    for runner in runners.values():
        course.sample(8).texts(*runner)
    for key in list(runners) * rounds:
        meter.measure(key, run, key)
    return {
        key: (len(course.prompts) / statistics.median(meter.seconds[key]), course.score(texts[key])) for key in texts
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--data", nargs=3, metavar=("TRAIN", "DEV", "TEST"), help="files of prompts and completions")
    parser.add_argument("--backbone", help="a pretrained LM for the token diffusion rival (default: a new model)")
    parser.add_argument("--planner_steps", type=int, default=1000)
    parser.add_argument("--renderer_steps", type=int, default=400)
    parser.add_argument("--corrector_share", type=float, default=RendererTrainingArguments.corrector_share)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each side; 0 only trains and chooses")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if options.data:
        train, development, test = (load_rows(file).to_list() for file in options.data)
    else:
        train, test = word_problems().values()
        train, development = train[DEVELOPMENT_PROMPTS:], train[:DEVELOPMENT_PROMPTS]
    development, entries = Course(development, bool(options.data)).sample(DEVELOPMENT_PROMPTS), {}
    for name, run in train_all(train, options).items():
        write, candidates = writer(options.work / name), SETTINGS[name]
        scores = kept(
            options.work / f"{name}-scores.json", partial(development_scores, development, write, candidates)
        )
        chosen = next(s for s, score in zip(candidates, scores, strict=True) if score >= max(scores) - TOLERANCE)
        entries[name] = write, chosen
        print(
            f"{name}: {run['steps']} steps in {run['seconds']:.0f} s; development",
            *(f"{s:.1f}" for s in scores),
            chosen,
        )
    if options.rounds:
        results = race(Course(test, bool(options.data)), entries, options.rounds)
        for (name, bf16), (rate, score) in results.items():
            print(f"{name}, {'bf16' if bf16 else 'fp32'}: {rate:.1f} prompts a second, test score {score:.1f}")
        best = {name: max(rate for (side, _), (rate, _) in results.items() if side == name) for name in entries}
        print(
            f"{torch.get_num_threads()} threads.",
            *(f"Over {n}: {best['VDLM'] / best[n]:.2f}." for n in list(best)[1:]),
        )


if __name__ == "__main__":
    main()
