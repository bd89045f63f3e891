"""Whether `scores` rank right texts above wrong ones, on a half-trained model and outside the training range.

python benchmarks/scores.py --half_trained runs/sums-half --trained runs/sums

Both models are of the generated task `sums`. Each kind of foreign prompt is mixed with as many test prompts.
"""

import argparse
import random

from own_data import auroc
from transformers import AutoModel

from vdlm_hf.data.tasks import GENERATED_TASKS
from vdlm_hf.data.tasks.sums import chained_sum
from vdlm_hf.data.word_problems import word_problems

ROWS = 200


def outside_the_range():
    rng = random.Random(0)
    return {
        "5 or 6 additions": [chained_sum(rng, 5 + row % 2) for row in range(ROWS)],
        "1 addition": [chained_sum(rng, 1) for _ in range(ROWS)],
        "one-digit numbers": [chained_sum(rng, 2 + row % 3, (1, 9)) for row in range(ROWS)],
        "numbers up to 200": [chained_sum(rng, 2 + row % 3, (10, 200)) for row in range(ROWS)],
        "word problems": word_problems(0, ROWS)["test"],
    }


def graded(model, rows):
    output = model.generate([row["prompt"] for row in rows])
    return [
        (score, text == row["completion"])
        for score, text, row in zip(output.scores.tolist(), output.texts, rows, strict=True)
    ]


def report(name, own, beside=()):
    area = auroc(*zip(*own, *beside, strict=True))
    right, score = (sum(column) / len(own) for column in reversed(list(zip(*own, strict=True))))
    print(f"| {name} | {100 * right:.1f} | {score:.3f} | {'' if area is None else f'{area:.3f}'} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--half_trained", required=True)
    parser.add_argument("--trained", required=True)
    options, test = parser.parse_args(), GENERATED_TASKS["sums"].rows()["test"]
    print("| Prompts | Right, % | Mean score | AUROC |\n|---|---|---|---|")
    report("test prompts, half-trained model", graded(AutoModel.from_pretrained(options.half_trained), test))
    model = AutoModel.from_pretrained(options.trained)
    familiar, foreign = graded(model, test[:ROWS]), []
    report("test prompts", familiar)
    for name, rows in outside_the_range().items():
        report(name, results := graded(model, rows), familiar)
        foreign += results
    report("all foreign prompts, with no test prompts mixed in", foreign)
    print("What is the capital of France?", float(model.generate("What is the capital of France?").scores))


if __name__ == "__main__":
    main()
