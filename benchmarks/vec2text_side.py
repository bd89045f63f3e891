"""Time one side of one case for vec2text_speed.py. Runs in the pair's folder, in either environment."""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

MAX_REPEATS, ENOUGH_SECONDS = 3, 4.0


def megabytes(field: str, process: int | str = "self") -> float:
    """VmRSS is a process's resident memory, and VmHWM its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def load(side: str) -> tuple[Any, Any]:
    package = import_module("vec2text" if side == "vec2text" else "vdlm_hf.vec2text")
    if side == "vec2text":
        # It downloads three metrics that inversion never uses. Sparing it that lets it load offline, and sooner.
        import_module("evaluate").load = lambda name: None
    hypothesizer = package.models.InversionModel.from_pretrained("hypothesizer")
    corrector = package.models.CorrectorEncoderModel.from_pretrained("corrector")
    return package, package.load_corrector(hypothesizer, corrector)


def main(side: str, case: dict[str, Any], output: Path) -> None:
    start = time.perf_counter()
    package, corrector = load(side)
    result: dict[str, Any] = {"load_seconds": time.perf_counter() - start}
    torch = import_module("torch")
    targets = import_module("safetensors.torch").load_file("test.safetensors")["embeddings"].to(case["device"])

    def invert(rows: Any, steps: int) -> list[str]:
        if side == "defaults":
            return corrector.invert(rows, max_encoder_calls=0).texts
        return package.invert_embeddings(rows, corrector, steps, case["beam_width"])

    start = time.perf_counter()
    invert(targets[-1:] * 1.01, 1)
    result |= {"first_call_seconds": time.perf_counter() - start, "idle_mb": megabytes("VmRSS")}
    result["versions"] = {name: import_module(name).__version__ for name in ("torch", "transformers")}
    output.write_text(json.dumps(result | {"started": time.time()}))
    times: list[float] = []
    while len(times) < MAX_REPEATS and sum(times) < ENOUGH_SECONDS:
        start = time.perf_counter()
        batches = targets[: case["rows"]].split(case["batch_size"])
        result["texts"] = [text for batch in batches for text in invert(batch, case["steps"])]
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if case["device"] == "cuda" else megabytes("VmHWM")
    output.write_text(json.dumps(result | {"seconds": min(times), "peak_mb": peak}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
