"""`vdlm invert`."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..models.encoder.openai_api import openai_embeddings
from ..models.hardware import available_device, default_device
from ..models.loading import load_model, renderer_of
from ..models.vec2text.generation import InversionConfig
from .flags import add_flags


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="vdlm invert", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("model", help="the folder or Hub id of a renderer, or of a planner that has one")
    parser.add_argument("--embeddings", required=True, type=Path, help="a .npy or .safetensors file")
    parser.add_argument("--tensor", default=None, help="which tensor of a .safetensors file that has several")
    parser.add_argument("--json", action="store_true", default=False, help="print JSON Lines with cosines and traces")
    parser.add_argument("--openai", action="store_true", default=False, help="let a model call its OpenAI embedder")
    parser.add_argument("--revision", default=None, help="a branch, tag or commit on the Hub")
    parser.add_argument("--device", default=str(default_device()))
    search = parser.add_argument_group("search", "Each defaults to the model's saved setting.")
    add_flags(search, [InversionConfig], ("output_trace",))
    settings = vars(parser.parse_args(argv))
    own = ("model", "embeddings", "tensor", "json", "openai", "device")
    name, path, tensor, as_json, may_call_api, device = map(settings.pop, own)

    embeddings = _read_embeddings(path, tensor)
    renderer = _load_renderer(name, settings.pop("revision")).to(available_device(device))
    if api := renderer.encoder.config.api:
        if not may_call_api:
            raise ValueError(f"{name} must send its hypotheses to OpenAI's {api}. Allow that with --openai.")
        renderer.encoder.call_api = partial(openai_embeddings, api)
    output = renderer.invert(embeddings, output_trace=as_json, **settings)
    for row, (text, cosine) in enumerate(zip(output.texts, output.cosines.tolist(), strict=True)):
        if as_json:
            print(json.dumps({"text": text, "cosine": cosine, "trace": [h._asdict() for h in output.trace[row]]}))
        else:
            print(text.replace("\r", "\\r").replace("\n", "\\n"))


def _read_embeddings(path: Path, tensor: str | None) -> Any:
    if path.suffix not in (".npy", ".safetensors"):
        raise ValueError(f"{path} must be a .npy or .safetensors file. Save the vectors with numpy.save.")
    try:
        if path.suffix == ".npy":
            return np.load(path, allow_pickle=False)
        with safe_open(path, "pt") as file:
            names = file.keys()
            if len(chosen := [name for name in names if tensor in (None, name)]) == 1:
                return file.get_tensor(chosen[0])
    except (OSError, EOFError, ValueError, SafetensorError) as error:
        raise ValueError(f"Cannot read an array of floats from {path}. Check the path, or save it again.") from error
    raise ValueError(f"Choose one of the tensors in {path} with --tensor: {', '.join(names)}.")


def _load_renderer(name: str, revision: str | None) -> Any:
    remedy = "Give a model that has one, or turn a vec2text pair into one with `vdlm convert`."
    try:
        model = load_model(name, revision)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read a renderer from {name}: {error}. {remedy}") from error
    if renderer := renderer_of(model):
        return renderer
    raise ValueError(f"{name} is a {model.config.model_type} model with no renderer. {remedy}")
