"""`vdlm generate`."""

import argparse
import json
from typing import Any

from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModel
from transformers.utils import logging

from ..models.hardware import default_device
from ..models.vdlm import VDLMConfig
from ..models.vdlm.sampling import ORDERS

ROWS_PER_UPDATE = 1024


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="vdlm generate", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("model", help="a folder or Hub id")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", default=None, help="print this prompt's text")
    source.add_argument("--input", default=None, help="a file of prompts; print JSON Lines")
    parser.add_argument("--prompt_column", default=None, help="the file's column of prompts (default: prompt)")
    parser.add_argument("--device", default=str(default_device()))
    sampling = parser.add_argument_group("sampling", "Each defaults to the model's saved setting.")
    sampling.add_argument("--order", choices=ORDERS)
    sampling.add_argument("--anchor", action=argparse.BooleanOptionalAction)
    for name in ("num_steps", "num_revisions", "num_corrections", "seed", "batch_size"):
        sampling.add_argument(f"--{name}", type=int)
    settings = vars(parser.parse_args(argv))
    name, prompt, file, column, device = map(settings.pop, ("model", "prompt", "input", "prompt_column", "device"))

    prompts = [prompt] if file is None else _read_prompts(file, column)
    model = _load(name).to(device)
    if file is None:
        print(model.generate(prompts, **settings).texts[0])
        return
    # An over-long prompt is found now, not after hours of output.
    for start in range(0, len(prompts), ROWS_PER_UPDATE):
        model.prompt_ids(prompts[start : start + ROWS_PER_UPDATE])
    with tqdm(total=len(prompts), desc="Generating") as progress:
        for start in range(0, len(prompts), ROWS_PER_UPDATE):
            chunk = prompts[start : start + ROWS_PER_UPDATE]
            output = model.generate(chunk, **settings)
            for prompt, text, steps in zip(chunk, output.texts, output.steps, strict=True):
                print(json.dumps({"prompt": prompt, "text": text, "steps": steps}))
            progress.update(len(chunk))


def _read_prompts(file: str, column: str | None) -> list[str]:
    # Imported here because `datasets` takes a second to load, and --prompt does not need it.
    from ..data.columns import ColumnNames
    from ..data.examples import read_prompts
    from ..data.reading import load_rows

    is_plain_text = file.lower().removesuffix(".gz").endswith(".txt")
    return read_prompts(ColumnNames(prompt_column="text" if is_plain_text else column).apply(load_rows(file, "test")))


def _load(name: str) -> Any:
    logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not isinstance(config, VDLMConfig):
        raise ValueError(f"{name} is a {config.model_type} model, which `vdlm generate` does not run.")
    return AutoModel.from_pretrained(name)
