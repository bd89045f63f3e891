"""`vdlm train` at its defaults against a T5 that trains for the same minutes, one task and one side at a time.

python benchmarks/own_data.py --work runs/own --task sums --side vdlm
python benchmarks/own_data.py --work runs/own --task sums --side rival
python benchmarks/own_data.py --work runs/own --table

Both sides get the same training and development rows, and neither sees a test row before it is scored. Other flags
go to `vdlm train`. --data is a folder that holds countdown/, e2e/, webnlg/ and babi/en-valid-10k/.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import race_rivals as rivals
import torch
from meter import now
from own_data_tasks import TASKS, WITHOUT_FILES, load_task
from training import fastest_t5_attention
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer, set_seed

from vdlm_hf.models.hardware import default_device, has_fast_bf16

WIDTH, BEAMS, DEVELOPMENT_PROMPTS = 192, (1, 4), 200
# With fewer rows than this for each minute, the rival sees each so often that it needs dropout.
FEW_ROWS, DROPOUT = 500, 0.1


def prompts_of(rows):
    return list(dict.fromkeys(row["prompt"] for row in rows))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def auroc(scores, correct):
    """How often a right text has a higher score than a wrong one. A tie counts half."""
    scores, correct = torch.as_tensor(scores).cpu(), torch.tensor(correct)
    if correct.all() or not correct.any():
        return None
    return ((scores[correct, None] - scores[~correct]).sign().double().mean().item() + 1) / 2


def among_equals(counts):
    """A permutation that gives each place another with the same count, where there is another."""
    rng, groups, order = random.Random(0), defaultdict(list), list(range(len(counts)))
    for place, count in enumerate(counts):
        groups[count].append(place)
    for places in groups.values():
        rng.shuffle(places)
        for place, other in zip(places, places[1:] + places[:1], strict=True):
            order[place] = other
    return order


def vdlm_side(task, options, folder):
    train, development = (write_rows(folder / f"{name}.jsonl", getattr(task, name)) for name in ("train", "dev"))
    command = [str(Path(sys.executable).with_name("vdlm")), "train", "--output_dir", str(folder / "model")]
    command += ["--dataset_name", train, "--eval_dataset_name", development, *options.flags]
    command += ["--renderer_backbone", options.backbone] if options.backbone else []
    with tempfile.TemporaryDirectory() as cache:
        start = now()
        subprocess.run([*command, "--cache_dir", cache], check=True)
        result = {"minutes": (now() - start) / 60, "flags": options.flags}
        result["cpu_minutes"] = (os.times().children_user + os.times().children_system) / 60
    model, prompts = AutoModel.from_pretrained(folder / "model").to(default_device()), prompts_of(task.test)
    output = model.generate(prompts)
    scores, correct = task.score(task.test, dict(zip(prompts, output.texts, strict=True)))
    if correct:
        trust = dict(zip(prompts, map(float, output.scores), strict=True))
        result["auroc"] = auroc([trust[row["prompt"]] for row in task.test], correct)
    if options.task in WITHOUT_FILES:
        order = among_equals(output.span_mask.sum(1).tolist())
        texts = model.generate(prompts, latents=output.latents[order], span_mask=output.span_mask[order]).texts
        result["shuffled"] = task.score(task.test, dict(zip(prompts, texts, strict=True)))[0]["score"]
    return scores | result, output.texts


def rival_side(task, options, folder):
    # With a space on each side, the word after a newline has the pieces that a pretrained T5 knows it by.
    newline = " \n " if options.backbone else "\n"
    rows = [{name: row[name].replace("\n", newline) for name in ("prompt", "completion")} for row in task.train]
    dropout = DROPOUT if len(rows) < FEW_ROWS * options.minutes else 0.0
    set_seed(42)
    train = rivals.fine_tune_t5 if options.backbone else rivals.train_t5
    run = train(rows, options.backbone or WIDTH, 60 * options.minutes, str(folder), dropout)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation=fastest_t5_attention())
    model, tokenizer = model.to(default_device()), AutoTokenizer.from_pretrained(folder)

    def write(prompts, beams):
        spaced = [prompt.replace("\n", newline) for prompt in prompts]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=has_fast_bf16(model.device)):
            texts = rivals.t5_texts(model, tokenizer, spaced, rows_at_once=32, num_beams=beams)
        return {prompt: text.replace(newline, "\n") for prompt, text in zip(prompts, texts, strict=True)}

    prompts = prompts_of(task.dev)
    prompts = random.Random(0).sample(prompts, min(DEVELOPMENT_PROMPTS, len(prompts)))
    development = [row for row in task.dev if row["prompt"] in prompts]
    tried = {beams: task.score(development, write(prompts, beams))[0]["score"] for beams in BEAMS}
    beams = max(tried, key=tried.get)
    text_of = write(prompts_of(task.test), beams)
    result = {"minutes": run["seconds"] / 60, "steps": run["steps"], "dropout": dropout, "beams": beams}
    return task.score(task.test, text_of)[0] | result | {"development": tried}, list(text_of.values())


def table(work):
    def figure(result, name, digits=1):
        return "" if result.get(name) is None else f"{result[name]:.{digits}f}"

    lines = ["| Task | Side | Minutes | Threads | Metric | Score | Latents shuffled | AUROC |", "|---" * 8 + "|"]
    results = [json.loads(path.read_text()) for task in TASKS for path in sorted(work.glob(f"{task}-*.json"))]
    for result in results:
        score = figure(result, "score")
        if "unseen" in result:
            score += f" (seen {figure(result, 'seen')}, unseen {figure(result, 'unseen')})"
        side = ", ".join(filter(None, [result["side"], result["backbone"]]))
        cells = [result["task"], side, figure(result, "minutes"), str(result["threads"]), result["metric"], score]
        lines.append(f"| {' | '.join([*cells, figure(result, 'shuffled'), figure(result, 'auroc', 2)])} |")
    return "\n".join(lines)


def run_name(options, side):
    return "-".join([options.task, side, *([Path(options.backbone).name] if options.backbone else [])])


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--task", choices=TASKS)
    parser.add_argument("--side", choices=["vdlm", "rival"])
    parser.add_argument("--minutes", type=float, help="the rival's time (default: what the vdlm side took)")
    parser.add_argument("--backbone", help="a pretrained T5, for VDLM's renderer or for the rival")
    parser.add_argument("--data", type=Path, help="the folder of the public data sets")
    parser.add_argument("--table", action="store_true", help="print the results that are in --work")
    options, flags = parser.parse_known_args()
    options.flags = flags
    if flags and options.side != "vdlm":
        parser.error(f"{flags[0]} is no flag of this script. Only the vdlm side passes flags on.")
    if not options.table and not (options.task and options.side):
        parser.error("Give --task and --side, or --table.")
    if options.side == "rival" and options.minutes is None:
        if not (ours := options.work / f"{run_name(options, 'vdlm')}.json").exists():
            parser.error("Run the vdlm side first, or give --minutes.")
        options.minutes = json.loads(ours.read_text())["minutes"]
    return options


def main():
    options = parse()
    if options.task and options.side:
        task, name = load_task(options.task, options.data), run_name(options, options.side)
        (folder := options.work / name).mkdir(parents=True, exist_ok=True)
        scores, texts = (vdlm_side if options.side == "vdlm" else rival_side)(task, options, folder)
        pairs = zip(prompts_of(task.test), texts, strict=True)
        write_rows(folder / "predictions.jsonl", [{"prompt": prompt, "text": text} for prompt, text in pairs])
        result = {key: getattr(options, key) for key in ("task", "side", "backbone")}
        result |= {"threads": torch.get_num_threads(), "rows": len(task.train), **task.notes, **scores}
        (options.work / f"{name}.json").write_text(json.dumps(result, indent=2))
        print(json.dumps(result))
    if options.table:
        print(table(options.work))


if __name__ == "__main__":
    main()
