"""`vdlm generate`."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..models.conversations import prompt_text
from ..models.generation import seed_of_part
from ..models.hardware import available_device, default_device
from ..models.loading import load_model
from ..models.ssm_mdlm import SSMMDLM
from ..models.ssm_mdlm.prompts import encode_prompts
from ..models.ssm_mdlm.settings import SSMMDLMGenerationConfig
from ..models.vdlm import VDLMForLatentDiffusion
from ..models.vdlm.settings import VDLMGenerationConfig
from ..report import write_trace
from ..report.pages import require_free
from .flags import add_flags

# Prompts between two updates of the output. A planner's seeded samples must not depend on its batch size.
SEEDED_PLANNER_CHUNK, BATCHES_PER_CHUNK = 1024, 4
SAMPLING_HELP = (
    "Each defaults to the model's saved setting. docs/generation.md explains a planner's, and docs/ssm.md those of "
    "masked diffusion, where [MASK] in a prompt is a blank and an empty prompt gives a free sample."
)


def main(argv: list[str]) -> None:
    settings = vars(_parser().parse_args(argv))
    name, revision, device, trace = map(settings.pop, ("model", "revision", "device", "trace"))
    prompt, file, column = map(settings.pop, ("prompt", "input", "prompt_column"))
    if trace is not None:
        require_free(trace)
    if file is None and column is not None:
        raise ValueError("--prompt_column names a column of --input. Leave it out with --prompt.")
    prompts: Callable[[], Iterable[str]] = (
        partial(iter, [prompt_text(prompt)]) if file is None else _prompts_of(file, column)
    )
    model = load_model(name, revision).to(available_device(device))
    if not isinstance(model, VDLMForLatentDiffusion | SSMMDLM):
        raise ValueError(f"{name} is a {model.config.model_type} model, which takes no prompts. Use `vdlm invert`.")
    rows = _generated_rows(model, prompts, settings, trace)
    if file is None:
        samples = list(rows)
        print("\n\n".join(row["text"] for row in samples), flush=True)
        for row in samples:
            print(f"score: {row['score']:.3g}", file=sys.stderr)
    else:
        for row in rows:
            print(json.dumps(row), flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vdlm generate", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("model", help="the folder or Hub id of a model or of a PEFT adapter")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", default=None, help="print this prompt's text, and its score on standard error")
    source.add_argument("--input", default=None, help="a file of prompts; print JSON Lines")
    parser.add_argument("--prompt_column", default=None, help="the file's column of prompts (default: prompt)")
    parser.add_argument("--trace", default=None, metavar="FILE", help="also write an HTML page that replays each step")
    parser.add_argument("--revision", default=None, help="a branch, tag or commit on the Hub")
    parser.add_argument("--device", default=str(default_device()))
    sampling = parser.add_argument_group("sampling", SAMPLING_HELP)
    add_flags(sampling, [VDLMGenerationConfig, SSMMDLMGenerationConfig], ("render", "output_trace", "return_trace"))
    return parser


def _generated_rows(
    model: Any, prompts: Callable[[], Iterable[str]], settings: dict[str, Any], trace: str | None
) -> Iterator[dict[str, Any]]:
    """A row for each sample. The first chunk of prompts is also written to the page `trace`."""
    is_planner = isinstance(model, VDLMForLatentDiffusion)
    config = model.generation_config.overridden(**settings)
    size = SEEDED_PLANNER_CHUNK if is_planner and config.seed is not None else BATCHES_PER_CHUNK * config.batch_size
    total = _count_checked(model, prompts(), size)
    with tqdm(total=total, desc="Generating", disable=total == 1) as progress:
        for index, chunk in enumerate(_chunks(prompts(), size)):
            page = None if index else trace
            own = {"seed": seed_of_part(config.seed, index)}
            own["output_trace" if is_planner else "return_trace"] = page is not None
            output = model.generate(chunk, **settings | own)
            asked = [prompt for prompt in chunk for _ in range(config.num_return_sequences)]
            if page is not None:
                write_trace(page, model, asked, output, total=total * config.num_return_sequences)
            steps = output.steps if is_planner else [[text] for text in output.texts]
            for prompt, text, spans, score in zip(asked, output.texts, steps, output.scores.tolist(), strict=True):
                yield {"prompt": prompt, "text": text, "steps": spans, "score": score}
            progress.update(len(chunk))


def _chunks(prompts: Iterable[str], size: int) -> Iterator[list[str]]:
    remaining = iter(prompts)
    return iter(lambda: list(islice(remaining, size)), [])


def _count_checked(model: Any, prompts: Iterable[str], size: int) -> int:
    """An over-long prompt is found now, not after hours of output."""
    count = 0
    for chunk in _chunks(prompts, size):
        if _refusal(model, chunk):
            for number, prompt in enumerate(chunk, count + 1):
                if error := _refusal(model, [prompt]):
                    raise ValueError(f"Row {number}: {error}" if count + len(chunk) > 1 else error) from error
        count += len(chunk)
    return count


def _refusal(model: Any, prompts: list[str]) -> ValueError | None:
    try:
        if isinstance(model, VDLMForLatentDiffusion):
            model.prompt_ids(prompts)
        else:
            model.check_input(*encode_prompts(model.tokenizer, prompts))
    except ValueError as error:
        return error
    return None


def _prompts_of(file: str, column: str | None) -> Callable[[], Iterator[str]]:
    """A function that reads the prompts, so that a large file's are never all in memory."""
    # Imported here because `datasets` takes a second to load, and --prompt does not need it.
    from ..data.columns import ColumnNames
    from ..data.decoding import suffix_of
    from ..data.examples import iter_prompts, require_prompts
    from ..data.reading import load_rows

    rows = load_rows(file, "test", text_columns=[column] if column else [])
    if column is None and rows.column_names == ["text"] and suffix_of(Path(file)) == ".txt":
        column = "text"
    require_prompts(rows := ColumnNames(prompt_column=column).apply(rows, used=("prompt", "messages")))
    # With the targets gone, no fault in them can stop generation.
    rivals = {"prompt", "messages"} <= set(rows.column_names)
    kept = ("prompt", "messages", "completion") if rivals else ("prompt", "messages")
    return partial(iter_prompts, rows.select_columns([name for name in kept if name in rows.column_names]))
