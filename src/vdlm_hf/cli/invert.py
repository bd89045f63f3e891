"""`vdlm invert`."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from ..data.notices import notify
from ..data.vectors import read_vectors
from ..models.encoder.openai_api import openai_embeddings
from ..models.hardware import available_device, default_device
from ..models.inversion import EncoderSearch, SearchConfig
from ..models.inversion.outputs import InversionOutput
from ..models.loading import load_model, renderer_of
from ..models.vec2text import Vec2TextCorrector
from ..models.vec2text.generation import InversionConfig
from .flags import add_flags


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="vdlm invert", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", default=None, help="the folder or Hub id of an inverter, or of a planner")
    source.add_argument("--encoder", help="invert by search alone, against the model that made the vectors")
    parser.add_argument("--embeddings", required=True, type=Path, help="a .npy, .safetensors, .parquet or .jsonl file")
    parser.add_argument("--tensor", "--column", default=None, help="which tensor or column, if the file has several")
    parser.add_argument("--ranges", type=Path, help="int8: a file with its ranges or calibration embeddings")
    parser.add_argument("--prefix", help="with --encoder: what was put before each text, such as 'query: '")
    parser.add_argument("--pooling", help="with --encoder: mean, cls, lasttoken, ... (default: the encoder's own)")
    parser.add_argument("--json", action="store_true", default=False, help="print JSON Lines, with cosines and more")
    parser.add_argument("--openai", action="store_true", help="let a model call its OpenAI embedder")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--device", default=str(default_device()))
    search = parser.add_argument_group("search", "With a model, each defaults to its saved setting.")
    add_flags(search, [SearchConfig, InversionConfig], ("output_trace",))
    settings = vars(parser.parse_args(argv))
    name, path, tensor, as_json, device = map(settings.pop, ("model", "embeddings", "tensor", "json", "device"))

    embeddings = read_vectors(path, tensor)
    ranges = read_vectors(settings.pop("ranges")) if "ranges" in settings else None
    own = ("revision",) + (("encoder", "prefix", "pooling") if name is None else ("openai",))
    loading = {key: settings.pop(key) for key in own if key in settings}
    # Checked before anything is downloaded.
    (SearchConfig if name is None else InversionConfig)().overridden(**settings)
    if name is None:
        output = EncoderSearch(**loading, device=device).invert(embeddings, ranges=ranges, **settings)
    else:
        renderer = _load_renderer(name, **loading).to(available_device(device))
        output = renderer.invert(embeddings, ranges=ranges, output_trace=as_json, **settings)
    _print(output, as_json)


def _print(output: InversionOutput, as_json: bool) -> None:
    for index, (text, cosine) in enumerate(zip(output.texts, output.cosines.tolist(), strict=True)):
        row: dict[str, Any] = {"text": text, "cosine": cosine}
        row |= {name: output[name][index] for name in ("exact", "truncated", "encoder_calls")}
        if as_json:
            print(json.dumps(row | ({"trace": [h._asdict() for h in output.trace[index]]} if output.trace else {})))
        else:
            # A program that reads the lines gets the texts alone.
            remark = f"\t[not exact: cosine {cosine:.4f}]" if sys.stdout.isatty() and not row["exact"] else ""
            print(text.replace("\r", "\\r").replace("\n", "\\n") + remark)
    notify(f"{sum(output.exact)} of {len(output.texts)} texts are exact matches.")
    flags = {"Not exact": [not exact for exact in output.exact], "Stopped at the length limit": output.truncated}
    for label, flagged in flags.items():
        if any(flagged) and not as_json:
            notify(f"{label}: lines {', '.join(str(line) for line, flag in enumerate(flagged, 1) if flag)}")


def _load_renderer(name: str, revision: str | None = None, openai: bool = False) -> Vec2TextCorrector:
    remedy = "To search against an encoder, name it with --encoder. To use a vec2text pair, run `vdlm convert`."
    try:
        model = load_model(name, revision)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read a renderer from {name}: {error}. {remedy}") from error
    if (renderer := renderer_of(model)) is None:
        raise ValueError(f"{name} is a {model.config.model_type} model with no renderer. {remedy}")
    if api := renderer.encoder.config.api:
        if not openai:
            raise ValueError(f"{name} must send its hypotheses to OpenAI's {api}. Allow that with --openai.")
        renderer.encoder.call_api = partial(openai_embeddings, api)
    elif openai:
        raise ValueError(f"{name} has a local encoder, so it calls no API. Leave --openai out.")
    return renderer
