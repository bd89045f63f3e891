"""The S-SM model card's experiment from pretrained weights, on WikiText-2, over several seeds.

python benchmarks/ssm_card.py --work runs/card --data DATA/wikitext2

The backbone first learns masked diffusion without feedback, once. For each seed, every variant then continues from
there on the same batches and masks. Finished runs are kept in --work, so the same command continues a stopped one.
"""

import argparse
import json
import math
from functools import cache, partial
from pathlib import Path
from statistics import fmean, stdev

from race import kept
from ssm_ablation import describe_samples, measure, trainer_for

from vdlm_hf import SSMMDLM
from vdlm_hf.data.packing import tokenize_rows
from vdlm_hf.data.reading import load_rows
from vdlm_hf.evaluation.sample_quality import Scorer, mauve_score
from vdlm_hf.recipes.ssm import FREE_TEXT

COLUMNS = {"ppl": "PPL", "generative_perplexity": "Generative PPL", "entropy": "Entropy", "mauve": "MAUVE"}
KINDS = ("none", "lerp", "slerp")


def adapted_model(args):
    """The folder of the model that every variant starts from, and the training and validation rows."""
    folder = args.work / "adapted"
    model = SSMMDLM.from_backbone(args.backbone, feedback="none", max_position_embeddings=args.length)
    model.generation_config = model.generation_config.overridden(**FREE_TEXT, block_size=None)
    texts = [load_rows(next(args.data.glob(f"{split}.txt*"))) for split in ("train", "valid")]
    train, validation = (tokenize_rows(split, model.tokenizer, args.length) for split in texts)
    rows = [train, validation.select(range(min(len(validation), args.validation_rows)))]
    if not (folder / "config.json").exists():
        settings = {"max_steps": args.adapt_steps, "learning_rate": args.learning_rate}
        trainer_for(model, rows, args, str(args.work / "scratch"), **settings).train()
        model.save_pretrained(folder)
    return folder, rows, describe_samples(validation[: args.samples]["input_ids"], model.tokenizer)["samples"]


def run_variant(folder, rows, references, scorer, args, feedback):
    model = SSMMDLM.from_pretrained(folder, **feedback)
    settings = {"max_steps": args.fine_tune_steps, "learning_rate": args.learning_rate, "seed": args.seed}
    trainer = trainer_for(model, rows, args, str(args.work / "scratch"), **settings)
    trainer.train()
    figures = measure(trainer, args)
    figures["generative_perplexity"] = scorer().perplexity(scorer().encode(figures["samples"]))
    return figures | mauve_score(figures["samples"], references, scorer())


def mean_and_error(values):
    return f"{fmean(values):.3f}" + (f" ± {stdev(values) / math.sqrt(len(values)):.3f}" if len(values) > 1 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="a folder with train.txt[.gz] and valid.txt")
    parser.add_argument("--backbone", default="distilbert/distilroberta-base")
    parser.add_argument("--scorer", default="distilbert/distilgpt2")
    parser.add_argument("--feedback_lambda", type=float, help="a fixed λ, such as the card's 0.3 (default: learned)")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    numbers = {"seeds": 3, "length": 128, "batch_size": 8, "adapt_steps": 300, "fine_tune_steps": 100}
    for name, default in (numbers | {"validation_rows": 256, "samples": 64, "num_steps": 32, "workers": 0}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    start, scorer, results = adapted_model(args), cache(partial(Scorer, args.scorer)), {kind: [] for kind in KINDS}
    for seed in range(1, args.seeds + 1):
        args.seed = seed
        for kind, runs in results.items():
            feedback = {"feedback": kind, "feedback_lambda": None if kind == "none" else args.feedback_lambda}
            path = args.work / f"{kind}-{feedback['feedback_lambda']}-{args.seed}.json"
            runs.append(kept(path, partial(run_variant, *start, scorer, args, feedback)))
    table = {kind: [[run[key] for run in runs] for key in COLUMNS] for kind, runs in results.items()}
    # The card's claim. Runs of one seed share their batches, so their differences are paired.
    table["slerp minus lerp"] = [
        [ours - theirs for ours, theirs in zip(*pair, strict=True)]
        for pair in zip(table["slerp"], table["lerp"], strict=True)
    ]
    print("| Feedback | " + " | ".join(COLUMNS.values()) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for name, columns in table.items():
        print(f"| {name} | " + " | ".join(map(mean_and_error, columns)) + " |")
    print("Errors are standard errors over seeds.", json.dumps(vars(args), default=str))


if __name__ == "__main__":
    main()
