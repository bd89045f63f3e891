"""The S-SM model card's experiment, small: pre-train on WikiText-2, fine-tune five ways, and compare.

`train` needs no network, and writes validation figures and samples to a JSON file. `score` adds generative
perplexity to that file, under a causal language model.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback, set_seed

from vdlm_hf.data.packing import tokenize_rows
from vdlm_hf.data.reading import load_rows
from vdlm_hf.evaluation.sample_quality import Scorer, token_entropy
from vdlm_hf.models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.prompts import boundary_ids, token_settings
from vdlm_hf.models.vec2text.tokenization import train_tokenizer
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups
from vdlm_hf.trainers.ssm import SSMMDLMTrainer, SSMMDLMTrainingArguments

VARIANTS = {
    "plain": {"feedback": "none"},
    "LERP, λ = 0.3": {"feedback": "lerp", "feedback_lambda": 0.3},
    "SLERP, λ = 0.3": {"feedback": "slerp", "feedback_lambda": 0.3},
    "LERP, learned λ": {"feedback": "lerp"},
    "SLERP, learned λ": {"feedback": "slerp"},
}
COLUMNS = {
    "ppl": "PPL",
    "generative_perplexity": "Generative PPL",
    "entropy": "Entropy",
    "feedback_lambda": "Mean λ",
    "feedback_norm_ratio": "Norm over the mask's",
}


class TimeLimit(TrainerCallback):
    """Pre-training has a constant rate and averaged weights, so it can end at any step."""

    def __init__(self, seconds: float) -> None:
        self.end = time.monotonic() + seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= time.monotonic() > self.end


def trainer_for(
    model: SSMMDLM, rows: list[Dataset], args: argparse.Namespace, folder: str, **settings: Any
) -> SSMMDLMTrainer:
    training = SSMMDLMTrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        dataloader_num_workers=args.workers,
        dataloader_persistent_workers=args.workers > 0,
        save_strategy="no",
        logging_steps=200,
        logging_nan_inf_filter=False,  # The filter waits for the device at every step.
        disable_tqdm=True,
        **settings,
    )
    return SSMMDLMTrainer(model, training, *rows)


def describe_samples(rows: list[list[int]], tokenizer: Any) -> dict[str, Any]:
    # A document here is a line of the corpus, so its end token reads as a line break.
    start, end = tokenizer.convert_ids_to_tokens(list(boundary_ids(tokenizer)))
    texts = [tokenizer.decode(row).replace(end, "\n").replace(start, "") for row in rows]
    return {"entropy": fmean(map(token_entropy, rows)), "samples": texts}


def measure(trainer: SSMMDLMTrainer, args: argparse.Namespace) -> dict[str, Any]:
    figures = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    model = trainer.denoiser
    with torch.autocast(model.device.type, torch.bfloat16, enabled=trainer.args.bf16):
        output = model.generate(
            num_return_sequences=args.samples,
            batch_size=args.samples,
            num_steps=args.num_steps,
            top_p=0.9,
            seed=args.seed,
        )
    return (
        figures | {"steps": trainer.state.global_step} | describe_samples(output.sequences.tolist(), model.tokenizer)
    )


def train(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    set_seed(args.seed)
    texts = [load_rows(next(args.data.glob(f"{split}.txt*"))) for split in ("train", "valid")]
    if args.tokenizer:
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    else:
        tokenizer = train_tokenizer(list(texts[0]["text"]), args.vocab_size - 1)
    config = SSMMDLMConfig(
        **token_settings(tokenizer),
        hidden_size=args.hidden_size,
        num_hidden_layers=args.num_hidden_layers,
        num_attention_heads=max(1, args.hidden_size // 64),
        max_position_embeddings=args.length,
        feedback="none",
    )
    rows = [tokenize_rows(split, tokenizer, args.length) for split in texts]
    model = SSMMDLM(config, tokenizer)
    trainer = trainer_for(model, rows, args, folder, max_steps=args.pretrain_steps, seed=args.seed)
    # With AdamW, a model this small spends its whole budget at the unigram entropy.
    trainer.optimizer = MuonWithAdamW(parameter_groups(model, 0.01), args.pretrain_rate, (0.9, 0.98), 1e-8)
    trainer.add_callback(TimeLimit(args.pretrain_seconds))
    trainer.train()
    model.save_pretrained(folder)

    settings = {name: value for name, value in vars(args).items() if not isinstance(value, Path)}
    hardware = torch.cuda.get_device_name() if model.device.type == "cuda" else "CPU"
    results = {
        "validation text": describe_samples(rows[1][: args.samples]["input_ids"], tokenizer),
        "pre-trained": measure(trainer, args),
    }
    report = {"settings": settings, "parameters": model.num_parameters(), "hardware": hardware, "results": results}
    for name, feedback in VARIANTS.items():
        # All five see the same batches and masks.
        model = SSMMDLM.from_pretrained(folder, **feedback)
        trainer = trainer_for(model, rows, args, folder, max_steps=args.fine_tune_steps, seed=args.seed + 1)
        trainer.train()
        results[name] = measure(trainer, args)
        args.report.write_text(json.dumps(report, indent=1))
    return report


def score(args: argparse.Namespace) -> dict[str, Any]:
    report, scorer = json.loads(args.report.read_text()), Scorer(args.scorer)
    for figures in report["results"].values():
        rows = scorer.encode(figures["samples"][: args.samples])
        nlls = [math.log(scorer.perplexity([row])) for row in rows]
        perplexity = math.exp(fmean(nlls, weights=[len(row) - 1 for row in rows]))
        figures["generative_perplexity"] = perplexity
        figures["generative_perplexity_stderr"] = perplexity * stdev(nlls) / math.sqrt(len(nlls))
    report["scoring"] = {"scorer": args.scorer, "samples": args.samples}
    args.report.write_text(json.dumps(report, indent=1))
    return report


def print_report(report: dict[str, Any]) -> None:
    print("| Model | " + " | ".join(COLUMNS.values()) + " |\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for name, figures in report["results"].items():
        cells = [f"{figures[key]:.2f}" if key in figures else "" for key in COLUMNS]
        errors = [f" ± {figures[f'{key}_stderr']:.2f}" if f"{key}_stderr" in figures else "" for key in COLUMNS]
        print(f"| {name} | " + " | ".join(map(str.__add__, cells, errors)) + " |")
        del figures["samples"]
    print(json.dumps(report, ensure_ascii=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    training, scoring = commands.add_parser("train"), commands.add_parser("score")
    for command in (training, scoring):
        command.add_argument("--report", type=Path, required=True, help="The JSON file of figures and samples.")
    training.add_argument("--data", type=Path, required=True, help="A folder with train.txt[.gz] and valid.txt.")
    training.add_argument("--tokenizer", help="A folder or id. Default: a BPE trained on the corpus.")
    training.add_argument("--pretrain_rate", type=float, default=2e-3)
    numbers = {
        "vocab_size": 8192,
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "length": 256,
        "batch_size": 128,
        "pretrain_steps": 4000,
        "pretrain_seconds": 170,
        "fine_tune_steps": 300,
        "samples": 128,
        "num_steps": 64,
        "workers": 1,
        "seed": 0,
    }
    for name, default in numbers.items():
        training.add_argument(f"--{name}", type=int, default=default)
    scoring.add_argument("--scorer", default="distilbert/distilgpt2", help="A folder or id.")
    scoring.add_argument("--samples", type=int, default=48, help="How many of each model's samples to score.")
    args = parser.parse_args()

    if args.command == "train" and args.report.exists():
        parser.error(f"{args.report} exists. Choose another report file.")
    with tempfile.TemporaryDirectory() as folder:
        print_report(train(args, folder) if args.command == "train" else score(args))


if __name__ == "__main__":
    main()
