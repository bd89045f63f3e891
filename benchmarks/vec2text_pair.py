"""Make the pair that vec2text_speed.py times, from a renderer trained with examples/configs/e2e_inversion.yaml.

    python benchmarks/vec2text_pair.py --renderer runs/inversion --data e2e --output_dir runs/pair

Two cores cannot train t5-small's size until corrections matter. So the renderer is grown to that size in a way that
keeps what it learnt: the pair costs what t5-small costs, and its rows settle when a trained model's do.

vec2text's licence asks that weights run with it be open: the pair is offered under Apache-2.0.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from growing import T5_SMALL, grown
from safetensors.torch import save_file
from transformers import AutoModel
from vec2text_layout import EMBEDDING_SIZE, MAX_SEQ_LENGTH, write_json, write_pair

from vdlm_hf import Vec2TextCorrector, vec2text
from vdlm_hf.data.columns import ColumnNames
from vdlm_hf.evaluation.own_data import read_texts
from vdlm_hf.models.vec2text.tokenization import encode_texts

TEST_ROWS, SPAN_CHARS = 256, (4, 160)


def unseen_sentences(renderer: Vec2TextCorrector, data: Path) -> list[str]:
    """Test sentences that no training text has, and that neither tokenizer would cut."""
    seen, texts = (read_texts(data, split, ColumnNames(), SPAN_CHARS) for split in ("train", "test"))
    texts, windows = sorted(set(texts) - set(seen)), renderer.encoder.windows
    lengths = zip(map(windows.frame, windows.ids(texts)), encode_texts(renderer.tokenizer, texts), strict=True)
    short = [text for text, ids in zip(texts, lengths, strict=True) if max(map(len, ids)) < MAX_SEQ_LENGTH]
    return random.Random(0).sample(short, TEST_ROWS)


def write_test_rows(root: Path, texts: list[str]) -> None:
    """The inputs to time, and how the pair as written fares on them over 20 greedy steps."""
    model = vec2text.load_corrector(root / "hypothesizer", root / "corrector")
    embeddings = model.embed(texts)
    save_file({"embeddings": embeddings.cpu()}, root / "test.safetensors")
    steps, _ = vec2text.invert_embeddings_and_return_hypotheses(embeddings, model, num_steps=20)
    right = torch.tensor([[a == b for a, b in zip(step, texts, strict=True)] for step in steps])
    shares = {"at_once": right[0], "later": right.any(0) & ~right[0], "never": ~right.any(0)}
    summary = {
        "shares": {name: rows.float().mean().item() for name, rows in shares.items()},
        "exact_by_step": right.float().mean(1).tolist(),
        "vocab_size": len(model.tokenizer),
        "t5_parameters": model.corrector.t5.num_parameters(),
        "mean_tokens": sum(map(len, encode_texts(model.tokenizer, texts))) / len(texts),
    }
    write_json(root / "test.json", {"summary": summary, "texts": texts})
    print(json.dumps(summary))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--renderer", required=True)
    parser.add_argument("--data", type=Path, required=True, help="E2E's folder")
    parser.add_argument("--output_dir", type=Path, required=True)
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True)
    torch.manual_seed(0)
    renderer = AutoModel.from_pretrained(args.renderer)
    texts = unseen_sentences(renderer, args.data)
    write_pair(args.output_dir, grown(renderer, T5_SMALL, EMBEDDING_SIZE))
    write_test_rows(args.output_dir, texts)


if __name__ == "__main__":
    main()
