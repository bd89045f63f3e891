"""Train the pair that vec2text_speed.py times, on E2E sentences, within a wall-clock budget.

    python benchmarks/vec2text_train.py --data trainset.csv --output_dir runs/pair

vec2text's licence asks that weights run with it be open: the pair is offered under Apache-2.0.
"""

import argparse
import copy
import csv
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer
from vec2text_layout import BACKBONE, EMBEDDER, MAX_SEQ_LENGTH, write_backbone, write_embedder, write_json, write_pair

from vdlm_hf import SpanEncoder, Vec2TextConfig, Vec2TextCorrector, vec2text
from vdlm_hf.models.batching import pad_ids
from vdlm_hf.models.encoder import DEFAULT_ENCODER
from vdlm_hf.models.hardware import default_device
from vdlm_hf.models.vec2text.embedding import HypothesisEmbedder
from vdlm_hf.models.vec2text.tokenization import decode_texts, encode_texts
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups

SHAPES = {
    "toy": {"d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 1, "num_heads": 4},
    "small": {"d_model": 512, "d_kv": 64, "d_ff": 2048, "num_layers": 6, "num_heads": 8},
    "base": {"d_model": 768, "d_kv": 64, "d_ff": 3072, "num_layers": 12, "num_heads": 12},
}
TEST_ROWS, WHITENING_ROWS, GENERATION_ROWS = 256, 8192, 8192
# Shares of the budget at which the hypothesizer and each of the corrector's two rounds end.
PHASE_ENDS = (0.45, 0.7, 0.95)


def read_sentences(path: Path, encoder: SpanEncoder) -> list[str]:
    """Distinct sentences as the embedder sees them, so that no two texts share an embedding."""
    backend = encoder.tokenizer.backend_tokenizer
    with path.open(encoding="utf-8", newline="") as file:
        raw = [sentence for row in csv.DictReader(file) for sentence in re.split(r"(?<=[.!?])\s+", row["ref"])]
    split = (backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text)) for text in raw)
    return short_enough([" ".join(word for word, _ in words) for words in split if len(words) > 3], encoder)


def short_enough(sentences: list[str], encoder: SpanEncoder) -> list[str]:
    sentences, windows = list(dict.fromkeys(sentences)), encoder.windows
    lengths = (len(windows.frame(ids)) for ids in windows.ids(sentences))
    return [sentence for sentence, length in zip(sentences, lengths, strict=True) if length <= MAX_SEQ_LENGTH]


def recombined(sentences: list[str], count: int) -> list[str]:
    """One sentence's start and another's end, joined at a shared word. They keep the pair from memorising."""
    rows, endings = [sentence.split() for sentence in sentences], defaultdict(list)
    for words in rows:
        for place, word in enumerate(words):
            endings[word].append((words, place))
    results = []
    for words in random.choices(rows, k=count):
        cut = random.randrange(len(words))
        other, place = random.choice(endings[words[cut]])
        results.append(" ".join(words[:cut] + other[place:]))
    return results


class Run:
    def __init__(self, model: Vec2TextCorrector, texts: list[str], batch_size: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.truths, self.targets = encode_texts(model.tokenizer, texts), model.embed(texts)
        self.labels = pad_ids(self.truths, -100, model.device)[0]
        self.autocast = torch.autocast(model.device.type, torch.bfloat16)

    def optimizer(self, network: torch.nn.Module) -> MuonWithAdamW:
        matrices, others = parameter_groups(network, weight_decay=0.01)
        # T5's token table starts at unit scale, and so needs larger steps than its matrices.
        groups = [matrices | {"peak": 0.6 / network.t5.config.d_model}, others | {"peak": 1e-2}]
        return MuonWithAdamW(groups, lr=0.0, betas=(0.9, 0.95), eps=1e-8)

    def train(self, optimizer: MuonWithAdamW, batch: Callable[[], tuple], end: float, final_rate: float) -> None:
        start, step = time.monotonic(), 0
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        while (now := time.monotonic()) < end:
            step += 1
            decay = min(1.0, final_rate + (end - now) / (end - start) / 0.6)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(step / 30, decay)
            with self.autocast:
                loss = self.model(*batch()).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 100 == 1:
                print(f"step {step}, {now - start:.0f} s: loss {loss.item():.4f}", flush=True)
        print(f"{step} steps", flush=True)

    def hypothesizer_batch(self) -> tuple:
        rows = torch.randint(len(self.targets), (self.batch_size,), device=self.model.device)
        return self.targets[rows], self.labels[rows]

    def corrector_batches(self, count: int, self_corrected: bool) -> Callable[[], tuple]:
        """Batches from the hypotheses for `count` rows. Half may have been through the corrector already."""
        model, rows = self.model, random.sample(range(len(self.targets)), min(count, len(self.targets)))
        embedder, hypotheses, latents = HypothesisEmbedder(model.encoder), [], []
        for number, start in enumerate(range(0, len(rows), GENERATION_ROWS)):
            chunk = rows[start : start + GENERATION_ROWS]
            with self.autocast:
                ids = model.hypothesize(self.targets[chunk])
            if self_corrected and number % 2 == 0:
                first_latents = embedder(decode_texts(model.tokenizer, ids))
                with self.autocast:
                    ids = model.correct(self.targets[chunk], first_latents, ids)
            hypotheses += ids
            latents.append(embedder(decode_texts(model.tokenizer, ids)))
        right = sum(ids == self.truths[row] for ids, row in zip(hypotheses, rows, strict=True))
        print(f"{right} of {len(rows)} hypotheses are right", flush=True)
        pool = (self.targets[rows], self.labels[rows], torch.cat(latents), model.pad(hypotheses))

        def batch() -> tuple:
            chosen = torch.randint(len(rows), (self.batch_size,), device=model.device)
            return tuple(part[chosen] for part in pool)

        return batch


def new_model(root: Path, repeat_tokens: int) -> Vec2TextCorrector:
    encoder = SpanEncoder.from_backbone(root / EMBEDDER)
    config = Vec2TextConfig(
        encoder_config=copy.deepcopy(encoder.config),
        hypothesizer_config=AutoConfig.from_pretrained(root / BACKBONE),
        corrector_config=AutoConfig.from_pretrained(root / BACKBONE),
        hypothesizer_repeat_tokens=repeat_tokens,
        corrector_repeat_tokens=repeat_tokens,
        max_text_tokens=MAX_SEQ_LENGTH - 1,
    )
    model = Vec2TextCorrector(config, encoder)
    model.tokenizer = AutoTokenizer.from_pretrained(root / BACKBONE)
    return model.to(default_device()).eval()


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
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="E2E's trainset.csv")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--size", choices=SHAPES, default="small")
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--repeat_tokens", type=int, default=4)
    parser.add_argument("--recombined", type=int, default=60_000)
    parser.add_argument("--hypotheses", type=int, default=49_152, help="for each of the corrector's rounds")
    parser.add_argument("--batch_size", type=int, default=512)
    args = parser.parse_args()
    root = args.output_dir
    root.mkdir(parents=True)
    random.seed(0)
    torch.manual_seed(0)
    # cuDNN builds a kernel for every new shape, and decoding has a new one at each token.
    torch.backends.cuda.enable_cudnn_sdp(False)

    encoder = SpanEncoder.from_backbone(args.encoder).to(default_device())
    sentences = read_sentences(args.data, encoder)
    random.shuffle(sentences)
    test, real = sentences[:TEST_ROWS], sentences[TEST_ROWS:]
    texts = sorted(set(real + short_enough(recombined(real, args.recombined), encoder)) - set(test))
    write_backbone(root, real, SHAPES[args.size])
    write_embedder(root, encoder, real[:WHITENING_ROWS])
    model = new_model(root, args.repeat_tokens)
    run = Run(model, texts, args.batch_size)
    print(f"{len(real)} real sentences, {len(texts)} in all, ready after {time.monotonic() - start:.0f} s", flush=True)

    ends = [time.monotonic() + share * args.seconds for share in PHASE_ENDS]
    run.train(run.optimizer(model.hypothesizer), run.hypothesizer_batch, ends[0], final_rate=0.0)
    model.start_corrector_from_hypothesizer()
    optimizer = run.optimizer(model.corrector)
    run.train(optimizer, run.corrector_batches(args.hypotheses, self_corrected=False), ends[1], final_rate=0.4)
    run.train(optimizer, run.corrector_batches(args.hypotheses, self_corrected=True), ends[2], final_rate=0.0)
    write_pair(root, model)
    write_test_rows(root, test)


if __name__ == "__main__":
    main()
