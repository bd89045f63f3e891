"""The cases of interfaces.py that do not train."""

import tempfile
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
from cases import PRODUCTS, Case, Feature, products_of
from nltk.tokenize.punkt import PunktSentenceTokenizer
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer, pipeline

import vdlm_command
from vdlm_hf.data.cache import EncodingCache
from vdlm_hf.data.splitting import split_text
from vdlm_hf.evaluation.run import evaluate
from vdlm_hf.models.hardware import has_fast_bf16
from vdlm_hf.writing import json_lines

PYTHON, PIPELINE, COMMAND = "Python", "pipeline", "command"
SAMPLING = {"num_steps": 4, "max_new_tokens": 32, "seed": 0}


def command(loader, model, *arguments):
    """`vdlm` with its start-up aside: the imports are done, and `loader` is handed the model that it would load."""

    def side():
        with mock.patch(f"vdlm_hf.{loader}.load_model", return_value=model):
            if vdlm_command.main(list(map(str, arguments))):
                raise RuntimeError(f"This failed: vdlm {arguments}")

    return side


def rows_file(workload, rows):
    path = workload.scratch / f"{len(rows)}.jsonl"
    path.write_text(json_lines(rows))
    return path


def three_interfaces(core, inputs, piped, commanded):
    python = partial(getattr(*core), inputs)
    sides = {PYTHON: python, PIPELINE: partial(piped, inputs), COMMAND: commanded, PRODUCTS: products_of(python)}
    return Case(sides, {PYTHON: PRODUCTS, PIPELINE: PYTHON, COMMAND: PYTHON}, core)


@contextmanager
def splitting(workload, count, batch):
    texts, punkt = [f"{r['prompt']}\n{r['completion']}" for r in workload.rows[:count]], PunktSentenceTokenizer()
    sides = {PYTHON: lambda: list(map(split_text, texts)), "Punkt": lambda: punkt.tokenize_sents(texts)}
    yield Case(sides, {PYTHON: "Punkt"})


@contextmanager
def encoding(workload, count, batch):
    encoder, bf16 = workload.model.encoder, has_fast_bf16(workload.device)
    lengths = zip(workload.prompts, map(len, encoder.windows.ids(workload.prompts)), strict=True)
    fitting = [text for text, length in lengths if length <= encoder.windows.capacity]
    texts, peer = fitting[:count], SentenceTransformer(encoder.config.source, device=str(workload.device))

    def cached(folder):
        return EncodingCache(encoder, folder, bf16, 0, progress=False).spans(texts).stack(range(len(texts)))

    def cached_afresh():
        with tempfile.TemporaryDirectory(dir=workload.scratch) as folder:
            cached(folder)

    cached(workload.scratch)
    ours = {
        PYTHON: partial(encoder, texts),
        "empty cache": cached_afresh,
        "full cache": partial(cached, workload.scratch),
    }
    yield Case(ours | {"SentenceTransformer": partial(peer.encode, texts)}, dict.fromkeys(ours, "SentenceTransformer"))


def prompted(model, workload, count, batch, settings):
    prompts, generate = workload.prompts[:count], pipeline("diffusion-generation", model=model)
    model.generation_config = model.generation_config.overridden(batch_size=batch, **settings)
    source = ["--input", rows_file(workload, workload.rows[:count])] if count > 1 else ["--prompt", *prompts]
    commanded = command("cli.generate", model, "generate", "model", *source)
    return three_interfaces((model, "generate"), prompts, generate, commanded)


@contextmanager
def generation(workload, count, batch):
    yield prompted(workload.model, workload, count, batch, {})


@contextmanager
def sampling(workload, count, batch):
    yield prompted(workload.token_model, workload, count, batch, SAMPLING)


@contextmanager
def inversion(workload, count, batch):
    renderer, path = workload.model.renderer, workload.scratch / "embeddings.npy"
    renderer.generation_config = renderer.generation_config.overridden(batch_size=batch, max_encoder_calls=0)
    np.save(path, embeddings := renderer.embed(workload.spans[:count]).cpu().numpy())
    yield three_interfaces(
        (renderer, "invert"),
        embeddings,
        pipeline("embedding-inversion", model=renderer),
        command("cli.invert", renderer, "invert", "model", "--embeddings", path),
    )


@contextmanager
def evaluation(workload, count, batch):
    model, path = workload.model, rows_file(workload, workload.rows[:count])
    model.generation_config.batch_size = batch
    sides = {
        PYTHON: partial(evaluate, model, data=path),
        COMMAND: command("evaluation.run", model, "evaluate", "model", "--data", path),
        "generate": partial(model.generate, workload.prompts[:count]),
    }
    yield Case(sides, {PYTHON: "generate", COMMAND: PYTHON}, (model, "generate"))


@contextmanager
def storing(workload, count, batch):
    """The yardsticks are transformers on the encoder alone, which has most of a small model's weights."""
    source, folder = workload.model.encoder.config.source, workload.scratch / "encoder"

    def load_encoder(source=folder):
        return AutoModel.from_pretrained(source, use_kernels=False), AutoTokenizer.from_pretrained(source)

    def save_encoder(parts=load_encoder(source)):  # noqa: B008
        for part in parts:
            part.save_pretrained(folder)

    sides = {
        "save": partial(workload.model.save_pretrained, workload.scratch / "model"),
        "saving its encoder": save_encoder,
        "load": partial(AutoModel.from_pretrained, workload.folder),
        "loading its encoder": load_encoder,
    }
    yield Case(sides, {"save": "saving its encoder", "load": "loading its encoder"})


FEATURES = {
    "splitting": Feature(splitting, 256),
    "encoding": Feature(encoding, 256),
    "generation": Feature(generation, 256),
    "inversion": Feature(inversion, 256),
    "sampling": Feature(sampling, 32),
    "evaluation": Feature(evaluation, 256),
    "storing": Feature(storing, 0),
}
