"""Encoding a corpus's spans, against `SentenceTransformer.encode` with its defaults.

python benchmarks/encoding.py --dataset_name e2e/devset.csv --text_column ref

Ours is what training does: find the distinct spans, and build their cache in an empty folder.
"""

import statistics
import tempfile
import time
from dataclasses import dataclass

import torch
from sentence_transformers import SentenceTransformer

from vdlm_hf import SpanEncoder
from vdlm_hf.cli.parsing import parse_options
from vdlm_hf.data.cache import EncodingCache
from vdlm_hf.data.examples import read_examples
from vdlm_hf.data.sources import DataOptions
from vdlm_hf.models.encoder import DEFAULT_ENCODER
from vdlm_hf.models.hardware import default_device, has_fast_bf16


@dataclass
class Options(DataOptions):
    encoder: str = DEFAULT_ENCODER
    repeats: int = 3


def main():
    (options,) = parse_options([Options], None)
    spans = [span for example in read_examples(options.load()[0], 4, 160) for span in example.target.spans]
    device = default_device()
    peer = SentenceTransformer(options.encoder, device=str(device))
    encoder = SpanEncoder.from_backbone(options.encoder).to(device)

    def ours(bf16):
        places = {span: place for place, span in enumerate(dict.fromkeys(spans))}
        with tempfile.TemporaryDirectory() as folder:
            rows = EncodingCache(encoder, folder, bf16, 0, progress=False).spans(list(places))
            return rows.stack([places[span] for span in spans])

    sides = {
        "peer": lambda: torch.from_numpy(peer.encode(spans)),
        "default": lambda: ours(has_fast_bf16(device)),
        "fp32": lambda: ours(False),
    }
    seconds, vectors = {name: [] for name in sides}, {}
    for _ in range(options.repeats):
        for name, side in sides.items():
            start = time.perf_counter()
            vectors[name] = side()
            seconds[name].append(time.perf_counter() - start)
    print(f"{len(spans)} spans, {torch.get_num_threads()} threads; duplicates give {len(spans) / len(set(spans)):.2f}")
    for name in sides:
        ratio = statistics.median(a / b for a, b in zip(seconds["peer"], seconds[name], strict=True))
        cosine = torch.cosine_similarity(vectors[name], vectors["peer"]).min()
        print(f"{name}: {statistics.median(seconds[name]):.2f} s, {ratio:.2f} times faster, cosine >= {cosine:.5f}")


if __name__ == "__main__":
    main()
