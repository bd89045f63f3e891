"""Every feature through every interface, each beside a yardstick measured in the same run.

python benchmarks/interfaces.py --short runs/arc arc.jsonl --long runs/gsm8k gsm8k.jsonl

Each pair is a model from `vdlm train`, and rows with `prompt` and `completion`. Inputs are one row, a feature's
default batch, and ten times that. Long rows get an eighth of that batch. The sides take turns, and medians count.
The last column compares an interface with the model's calls inside it, so a machine's drift cannot move it.
On a GPU, a product's time includes its launch.
"""

import argparse
import ctypes
import gc
import os
import statistics
import tempfile
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import datasets
import inference_cases
import torch
import training_cases
import transformers
from cases import Workload
from meter import Meter, call_times, now

FEATURES = inference_cases.FEATURES | training_cases.FEATURES
LONG_BATCH_DIVISOR = 8
# A case gets further rounds until it has had this many, or has taken this long.
MOST_ROUNDS, ENOUGH_SECONDS = 9, 6
HEADER = (
    "| Feature | Interface | Rows | ms for a batch | Time at ten times | Added MiB | Yardstick | Time over its "
    "| Over its model calls |\n" + "|---" * 9 + "|"
)


def held_mib(device):
    """What the process holds once it has given back what it can."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    idle = Meter(device)
    idle.measure("idle", lambda: None)
    return idle.peak_mib["idle"]


def measure(case, device):
    """By side: the median seconds, the most memory that it added, and its time over that of its calls of `core`."""
    meter, added, over_core, spent = Meter(device), {}, defaultdict(list), 0.0
    for _ in range(MOST_ROUNDS):
        for name, side in case.sides.items():
            held = None if name in added else held_mib(device)
            start = now()
            with call_times(case.core) as core_seconds:
                meter.measure(name, side)
            spent += now() - start
            if core_seconds:
                over_core[name].append(meter.seconds[name][-1] / sum(core_seconds))
            added.setdefault(name, max(0, meter.peak_mib[name] - (held or 0)))
        if spent > ENOUGH_SECONDS:
            break
    return medians(meter.seconds), added, medians(over_core)


def medians(figures):
    return {name: statistics.median(values) for name, values in figures.items()}


def lines(title, feature, workload):
    batch = workload.batch(feature.batch)
    counts, results = [1, batch, 10 * batch] if feature.batch else [1], []
    for count in counts:
        with feature.case(workload, count, batch) as case:
            # Each side loads its imports and packs its weights on one row. The first readies a batch's kernels.
            for side in list(case.sides.values())[: {batch: 1, 1: None}.get(count, 0)]:
                side()
            results.append(measure(case, workload.device))
    seconds, added, over_core = zip(*results, strict=True)
    for name, yardstick in case.yardsticks.items():
        usual = seconds[len(seconds) // 2][name]
        cells = [
            f"{title}, {workload.name}",
            name,
            ", ".join(map(str, counts)),
            f"{1e3 * usual:.1f}",
            f"{seconds[-1][name] / usual:.1f}" if feature.batch else "",
            ", ".join(f"{mib[name]:.0f}" for mib in added),
            yardstick,
            ", ".join(f"{taken[name] / taken[yardstick]:.2f}" for taken in seconds),
            ", ".join(f"{ratios[name]:.2f}" for ratios in over_core if name in ratios),
        ]
        yield f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for length in ("short", "long"):
        parser.add_argument(f"--{length}", nargs=2, metavar=("MODEL", "ROWS"))
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    options = parser.parse_args()
    if not (options.short or options.long):
        parser.error("Give --short, --long or both.")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    # Every collection would walk the libraries' objects again.
    gc.freeze()
    print(f"{torch.get_num_threads()} threads\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch, Path(os.devnull).open("w") as nowhere:
        workloads = [
            Workload(length, *pair, divisor, Path(scratch, length))
            for length, divisor in (("short", 1), ("long", LONG_BATCH_DIVISOR))
            if (pair := getattr(options, length))
        ]
        for title in options.features:
            for workload in workloads:
                with redirect_stdout(nowhere), redirect_stderr(nowhere):
                    table = list(lines(title, FEATURES[title], workload))
                print(*table, sep="\n", flush=True)


if __name__ == "__main__":
    main()
