"""Time vdlm_hf against the real vec2text on the same weights, inputs and cores. Linux only.

    python -m venv runs/reference && runs/reference/bin/pip install -r benchmarks/vec2text_requirements.txt
    python benchmarks/vec2text_speed.py --pair runs/pair --output_dir runs/speed \\
        --reference_python runs/reference/bin/python

Each side of each case has a process of its own. A second run into the same folder skips what has finished.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from vec2text_side import megabytes

# Rows differ in how soon they settle, so a batch size of 1 is timed on this many, one after another.
MIN_ROWS = 8


class Case(NamedTuple):
    steps: int
    beam_width: int
    batch_size: int
    threads: int

    @property
    def name(self) -> str:
        return f"steps{self.steps}-beam{self.beam_width}-batch{self.batch_size}"

    @property
    def sides(self) -> list[str]:
        return ["drop_in", *["defaults"] * (self.steps == 20), "vec2text"]


# In starting order. Cases share out the cores, and the last is so slow in vec2text that it takes eight.
CASES = [
    Case(20, 0, 256, threads=3),
    Case(10, 4, 32, threads=2),
    Case(10, 4, 1, threads=1),
    Case(20, 0, 32, threads=1),
    Case(20, 0, 1, threads=1),
    Case(1, 0, 256, threads=1),
    Case(1, 0, 32, threads=1),
    Case(1, 0, 1, threads=1),
    Case(10, 4, 256, threads=8),
]


def read_result(folder: Path, case: Case, side: str) -> dict[str, Any]:
    path = folder / f"{case.name}.{side}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def run_side(args: argparse.Namespace, case: Case, side: str, cores: list[int], deadline: float) -> None:
    output = args.output_dir.resolve() / f"{case.name}.{side}.json"
    python = shlex.split(args.reference_python) if side == "vec2text" else [sys.executable]
    python[0] = str(Path(python[0]).absolute()) if "/" in python[0] else python[0]
    task = case._asdict() | {"rows": max(MIN_ROWS, case.batch_size), "device": args.device}
    script = Path(__file__).resolve().with_name("vec2text_side.py")
    command = ["taskset", "-c", ",".join(map(str, cores)), *python, script, side, json.dumps(task), output]
    environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(len(cores)))
    # Huge pages spare vec2text much of the cost of copying its caches at every token.
    environment |= {"HF_HUB_OFFLINE": "1", "THP_MEM_ALLOC_ENABLE": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if args.device == "cpu" else {}
    output.unlink(missing_ok=True)
    with output.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(command, cwd=args.pair, env=os.environ | environment, stdout=log, stderr=log)
    extra: dict[str, Any] = {"threads": len(cores)}
    try:
        if process.wait(deadline - time.time()):
            print(f"{case.name}, {side} failed:\n{output.with_suffix('.log').read_text()[-1500:]}", flush=True)
            return
    except subprocess.TimeoutExpired:
        if started := read_result(args.output_dir, case, side).get("started"):
            peak = megabytes("VmHWM", process.pid) if args.device == "cpu" else 0.0
            extra |= {"seconds": time.time() - started, "peak_mb": peak}
        process.kill()
        process.wait()
    result = read_result(args.output_dir, case, side) | extra
    output.write_text(json.dumps(result))
    print(case.name, side, f"{result['seconds']:.2f} s" if "texts" in result else "ran out of time", flush=True)


def run_case(args: argparse.Namespace, case: Case, cores: list[int], deadline: float) -> list[int]:
    for side in case.sides:
        result = read_result(args.output_dir, case, side)
        if ("texts" not in result or result["threads"] != len(cores)) and time.time() < deadline:
            run_side(args, case, side, cores, deadline)
    return cores


def report(folder: Path, pair: Path) -> str:
    """Markdown. A ">" marks a lower bound, from a vec2text run that the time limit stopped."""
    test = json.loads((pair / "test.json").read_text())
    columns = "Case,Ours,Threads,vec2text s,Ours s,Speed-up,Same strings,Exact: vec2text / ours,Peak (idle) MB"
    lines = ["| " + columns.replace(",", " | ") + " |", "|---" * 9 + "|"]
    for case in sorted(CASES):
        theirs = read_result(folder, case, "vec2text")
        for side in case.sides[:-1]:
            if "texts" not in (ours := read_result(folder, case, side)) or "seconds" not in theirs:
                continue
            bound, rows = "" if "texts" in theirs else ">", len(ours["texts"])
            same = "" if bound else f"{sum(map(str.__eq__, ours['texts'], theirs['texts']))} of {rows}"
            exact = [sum(map(str.__eq__, r["texts"], test["texts"])) if "texts" in r else "?" for r in (theirs, ours)]
            memory = " / ".join(f"{r['peak_mb']:.0f} ({r['idle_mb']:.0f})" for r in (theirs, ours))
            lines.append(
                f"| {case.name} | {side} | {ours['threads']} | {bound}{theirs['seconds']:.2f} | {ours['seconds']:.2f} "
                f"| {bound}{theirs['seconds'] / ours['seconds']:.1f} | {same} | {exact[0]} / {exact[1]} of {rows} "
                f"| {bound}{memory} |"
            )
    for side in ("vec2text", "drop_in"):
        if results := [result for case in CASES if "versions" in (result := read_result(folder, case, side))]:
            load, first = (median(result[key] for result in results) for key in ("load_seconds", "first_call_seconds"))
            lines.append(f"\n{side} {results[0]['versions']}: import and load {load:.2f} s, first call {first:.2f} s")
    return "\n".join([*lines, f"\nPair: {test['summary']}\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pair", type=Path, required=True, help="the output of vec2text_train.py")
    parser.add_argument("--reference_python", required=True, help="the command that starts vec2text's Python")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0))[:8])
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES], help="default: all")
    parser.add_argument("--seconds", type=float, default=86400, help="stop after this long")
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    deadline, free = time.time() + args.seconds, list(args.cores)
    running: set[Future] = set()
    with ThreadPoolExecutor(len(free)) as pool:
        for case in (case for case in CASES if args.cases is None or case.name in args.cases):
            # Taking every core gives a case the GPU to itself.
            count = min(case.threads, len(args.cores)) if args.device == "cpu" else len(args.cores)
            while len(free) < count:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                free += [core for future in done for core in future.result()]
            running.add(pool.submit(run_case, args, case, free[:count], deadline))
            free = free[count:]
        for future in running:
            future.result()
    text = report(args.output_dir, args.pair)
    (args.output_dir / "report.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
