"""`vdlm train --model_type ssm_mdlm` on a task; its sampler's speed; and its backbone fine-tuned left to right.

python benchmarks/ssm_tasks.py train --work runs/ssm --task word_problems
python benchmarks/ssm_tasks.py train --work runs/ssm --task e2e --data DATA --backbone distilbert/distilgpt2
python benchmarks/ssm_tasks.py speed --work runs/ssm --task e2e --data DATA --backbone distilbert/distilgpt2
python benchmarks/ssm_tasks.py left_to_right --work runs/ssm --task e2e --data DATA --backbone distilbert/distilgpt2

Other flags of `train`, such as --max_steps, go to `vdlm train`. No side sees a test row before it is scored.
`left_to_right` trains for as long as `train` took. Each result is printed, and kept in --work as JSON.
"""

import argparse
import json
import random
import time
from functools import partial
from pathlib import Path

import race_rivals as rivals
import torch
from meter import now
from own_data import prompts_of, write_rows
from own_data_tasks import TASKS, Task, load_task
from ssm_plain import plain_texts
from transformers import AutoModel, set_seed

import vdlm_command
from vdlm_hf.data.word_problems import word_problems
from vdlm_hf.models.hardware import default_device

DEVELOPMENT_PROMPTS = 100


def sample(rows, count):
    prompts = prompts_of(rows)
    chosen = set(random.Random(0).sample(prompts, min(count or len(prompts), len(prompts))))
    return [row for row in rows if row["prompt"] in chosen]


def scored(task, texts):
    return task.score(task.test, dict(zip(prompts_of(task.test), texts, strict=True)))[0]


def train(task, options, folder):
    rows = {"dataset_name": task.train, "eval_dataset_name": sample(task.dev, DEVELOPMENT_PROMPTS)}
    command = ["train", "--model_type", "ssm_mdlm", "--output_dir", str(folder / "model"), *options.flags]
    command += [
        part for name, own in rows.items() for part in (f"--{name}", write_rows(folder / f"{name}.jsonl", own))
    ]
    command += ["--model_name_or_path", options.backbone] if options.backbone else []
    start, cpu_start = now(), time.process_time()
    if status := vdlm_command.main(command):
        raise SystemExit(status)
    result = {"minutes": (now() - start) / 60, "cpu_minutes": (time.process_time() - cpu_start) / 60}
    model = AutoModel.from_pretrained(folder / "model").to(default_device())
    output = model.generate(prompts_of(task.test))
    result |= {"tokens_per_forward": output.tokens_per_forward.mean().item(), "flags": options.flags}
    return (
        scored(task, output.texts)
        | result
        | {name: getattr(model.generation_config, name) for name in ("order", "threshold")}
    )


def speed(task, options, folder):
    """Both sides get the same batches, of similar lengths, in turns."""
    model = AutoModel.from_pretrained(folder / "model", dtype=options.dtype).to(default_device())
    prompts, clock = prompts_of(task.test), time.process_time if options.cpu_time else now
    writers = {"ours": lambda batch: model.generate(batch).texts, "plain": partial(plain_texts, model)}
    results = {"dtype": options.dtype, "clock": "CPU" if options.cpu_time else "wall"}
    for size in options.batch_sizes:
        ordered = sorted(prompts[: options.single_prompts if size == 1 else None], key=len)
        seconds, texts = dict.fromkeys(writers, 0.0), {name: {} for name in writers}
        for write in writers.values():
            write(ordered[:1])
        for batch in (ordered[start : start + size] for start in range(0, len(ordered), size)):
            for name, write in writers.items():
                start = clock()
                texts[name].update(zip(batch, write(batch), strict=True))
                seconds[name] += clock() - start
        figures = {"prompts": len(ordered)}
        for name, own in texts.items():
            tokens = sum(len(ids) + 1 for ids in model.tokenizer([*own.values()], add_special_tokens=False).input_ids)
            score = task.score([row for row in task.test if row["prompt"] in own], own)[0]["score"]
            figures[name] = {"tokens_a_second": tokens / seconds[name], "score": score}
        ratio = figures["ours"]["tokens_a_second"] / figures["plain"]["tokens_a_second"]
        results[f"batch {size}"] = figures | {"ratio": ratio}
    return results


def cache(task, options, folder):
    model = AutoModel.from_pretrained(folder / "model", dtype="float32").to(default_device())
    cached, uncached = (model.generate(prompts_of(task.test), use_cache=flag).sequences for flag in (True, False))
    same = (cached == uncached).all(-1).sum().item() if cached.shape == uncached.shape else None
    return {"rows": len(cached), "rows_with_the_same_tokens": same}


def left_to_right(task, options, folder):
    minutes = options.minutes or json.loads((folder / "train.json").read_text())["minutes"]
    set_seed(42)
    model, tokenizer, run = rivals.fine_tune_causal(task.train, options.backbone, 60 * minutes, str(folder / "causal"))
    texts = rivals.causal_texts(model, tokenizer, prompts_of(task.test))
    return scored(task, texts) | {"minutes": run["seconds"] / 60, "steps": run["steps"]}


def main():
    actions = {action.__name__: action for action in (train, speed, cache, left_to_right)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("action", choices=actions)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--task", choices=["word_problems", *TASKS], required=True)
    parser.add_argument("--data", type=Path, help="the folder of the public data sets")
    parser.add_argument("--backbone", help="a pretrained masked or causal LM (default: a new model)")
    parser.add_argument("--test_prompts", type=int, help="score a fixed sample of this many (default: all)")
    parser.add_argument("--minutes", type=float, help="left_to_right: its time")
    parser.add_argument("--dtype", default="float32", help="speed: the precision of both sides")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 32], help="speed")
    parser.add_argument("--single_prompts", type=int, default=64, help="speed: how many prompts go one at a time")
    parser.add_argument("--cpu_time", action="store_true", help="speed: for one thread on a busy machine")
    options, flags = parser.parse_known_args()
    options.flags = flags
    if flags and options.action != "train":
        parser.error(f"{flags[0]} is no flag of this script. Only train passes flags on.")
    if options.task == "word_problems":
        rows, test = word_problems().values()
        task = Task(rows[DEVELOPMENT_PROMPTS:], rows[:DEVELOPMENT_PROMPTS], test, "exact")
    else:
        task = load_task(options.task, options.data)
    task.test = sample(task.test, options.test_prompts)
    folder = options.work / "-".join([options.task, *([Path(options.backbone).name] if options.backbone else [])])
    folder.mkdir(parents=True, exist_ok=True)
    result = actions[options.action](task, options, folder)
    result |= {"test_prompts": len(prompts_of(task.test)), "threads": torch.get_num_threads()}
    (folder / f"{options.action}.json").write_text(json.dumps(result, indent=1))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
