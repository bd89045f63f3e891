"""Exact inversion of public texts, by search alone and after a trained inverter.

    python benchmarks/inversion.py nq --data DATA
    python benchmarks/inversion.py e2e --data DATA --output_dir runs/e2e-inverter

DATA holds nq_open/NQ-open.dev.jsonl, commongen/dev.jsonl.gz (sentences in `completion`), wikitext2/test.txt, and
e2e/trainset.csv.gz with testset_w_refs.csv. A text counts if the encoder's tokenizer reads it as the original. The
search was tuned on other rows: NQ-open's from the 2,001st on, and CommonGen's training set. Times leave out loading,
and the one reading of the vocabulary, which is timed apart and is quick once it is cached.
"""

import argparse
import json
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import AutoModel

import vdlm_command
from vdlm_hf import EncoderSearch, SpanEncoder, VDLMConfig
from vdlm_hf.data.columns import ColumnNames
from vdlm_hf.data.reading import load_rows
from vdlm_hf.evaluation.own_data import read_texts
from vdlm_hf.evaluation.recovery import recovery
from vdlm_hf.models.encoder import DEFAULT_ENCODER
from vdlm_hf.models.inversion.quantization import quantize
from vdlm_hf.writing import json_lines

BUDGETS = (250, 500, 1000, 2000)


def shuffled(texts: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(texts))
    return random.Random(0).sample(distinct, len(distinct))


def questions(data: Path, encoder: SpanEncoder) -> list[str]:
    return load_rows(data / "nq_open" / "NQ-open.dev.jsonl")["question"][:2000]


def everyday_sentences(data: Path, encoder: SpanEncoder) -> list[str]:
    return shuffled(load_rows(data / "commongen" / "dev.jsonl.gz")["completion"][:])


def wikipedia_sentences(most_tokens: int, data: Path, encoder: SpanEncoder) -> list[str]:
    """Whole sentences, with WikiText's marks around hyphens undone. Those that lost a word to <unk> are left out."""
    text = re.sub(r" @(.)@ ", r"\1", (data / "wikitext2" / "test.txt").read_text(encoding="utf-8"))
    parts = (part.strip() for line in text.splitlines() for part in re.split(r"(?<= \.) ", line))
    sentences = [part for part in parts if part[:1].isupper() and part.endswith(" .") and "<unk>" not in part]
    lengths = map(len, encoder.windows.ids(sentences))
    return shuffled([sentence for sentence, length in zip(sentences, lengths, strict=True) if length <= most_tokens])


def restaurant_sentences(path: Path) -> list[str]:
    return shuffled(read_texts(path, "train", ColumnNames(), (VDLMConfig.min_span_chars, VDLMConfig.max_span_chars)))


def unseen_restaurant_sentences(data: Path, encoder: SpanEncoder) -> list[str]:
    seen = set(map(tuple, encoder.windows.ids(restaurant_sentences(data / "e2e" / "trainset.csv.gz"))))
    texts = restaurant_sentences(data / "e2e" / "testset_w_refs.csv")
    return [text for text, ids in zip(texts, encoder.windows.ids(texts), strict=True) if tuple(ids) not in seen]


class Case(NamedTuple):
    texts: Callable[[Path, SpanEncoder], list[str]]
    rows: int
    encoder: str = DEFAULT_ENCODER
    quantization: str | None = None


CASES = {
    "nq": Case(questions, 200),
    # The search is not told the ranges.
    "nq-int8": Case(questions, 200, quantization="int8"),
    "nq-binary": Case(questions, 200, quantization="binary"),
    "commongen": Case(everyday_sentences, 100),
    "commongen-e5": Case(everyday_sentences, 100, "intfloat/e5-small-v2"),
    "commongen-mpnet": Case(everyday_sentences, 100, "sentence-transformers/all-mpnet-base-v2"),
    **{f"wikitext-{tokens}": Case(partial(wikipedia_sentences, tokens), 100) for tokens in (8, 16, 32)},
    "e2e": Case(unseen_restaurant_sentences, 500),
}


@contextmanager
def timed(figures: dict[str, object], name: str, rows: int = 1) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    figures[f"{name}_cpu_seconds"] = round((time.process_time() - cpu) / rows, 2)
    figures[f"{name}_wall_seconds"] = round((time.perf_counter() - wall) / rows, 2)


def trained_inverter(args: argparse.Namespace, flags: list[str]) -> torch.nn.Module:
    args.output_dir.mkdir(parents=True, exist_ok=True)
    sentences = restaurant_sentences(args.data / "e2e" / "trainset.csv.gz")[: args.train_rows]
    (rows := args.output_dir / "sentences.jsonl").write_text(json_lines({"text": text} for text in sentences))
    places = ["--dataset_name", str(rows), "--output_dir", str(args.output_dir / "model")]
    # With no search in the run's own scoring, its time is that of training.
    if vdlm_command.main(["train", "--model_type", "vec2text_corrector", "--max_encoder_calls", "0", *places, *flags]):
        raise SystemExit(1)
    return AutoModel.from_pretrained(args.output_dir / "model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, help="fewer than the case's own number")
    parser.add_argument("--max_encoder_calls", type=int, help="default: the library's")
    parser.add_argument("--output_dir", type=Path, help="keeps the results and every text, and e2e's model")
    parser.add_argument("--train_rows", type=int, help="e2e: train on fewer sentences. Other flags go to vdlm train")
    args, flags = parser.parse_known_args()
    if (args.case == "e2e" and not args.output_dir) or (args.case != "e2e" and (flags or args.train_rows)):
        parser.error("e2e needs --output_dir, and it alone takes training flags")
    case, figures = CASES[args.case], {"case": args.case, "threads": torch.get_num_threads()}
    search = EncoderSearch(case.encoder)
    every = case.texts(args.data, search.encoder)[: case.rows]
    # Quantised together, so that fewer rows are not stored more finely.
    vectors = quantize(search.embed(every), case.quantization) if case.quantization else search.embed(every)
    texts, vectors = every[: args.rows], vectors[: args.rows]
    with timed(figures, "vocabulary"):
        search.invert(search.embed("a"), max_encoder_calls=2)

    budget = {} if args.max_encoder_calls is None else {"max_encoder_calls": args.max_encoder_calls}
    invert = partial(search.invert, **budget)
    if args.case == "e2e":
        with timed(figures, "training"):
            model = trained_inverter(args, flags)
        figures["recovered_without_search"] = fmean(recovery(search.encoder, texts, model.invert(vectors).texts)[0])
        invert = partial(model.invert, max_encoder_calls=args.max_encoder_calls)
    with timed(figures, "row", len(texts)):
        output = invert(vectors)

    recovered, f1 = recovery(search.encoder, texts, output.texts)
    outcomes = list(zip(recovered, output.encoder_calls, strict=True))
    figures |= budget | {
        "rows": len(texts),
        "mean_tokens": fmean(map(len, search.encoder.windows.ids(texts))),
        "recovered": fmean(recovered),
        "token_f1": fmean(f1),
        "wrongly_called_exact": sum(exact and not right for exact, right in zip(output.exact, recovered, strict=True)),
        "mean_encoder_calls": fmean(output.encoder_calls),
        "recovered_within": {most: fmean(right and calls <= most for right, calls in outcomes) for most in BUDGETS},
    }
    print(json.dumps(figures, indent=2))
    if args.output_dir:
        args.output_dir.mkdir(parents=True, exist_ok=True)
        rows = zip(texts, output.texts, output.encoder_calls, strict=True)
        (args.output_dir / f"{args.case}.json").write_text(json.dumps(figures | {"texts": list(rows)}, indent=1))


if __name__ == "__main__":
    main()
