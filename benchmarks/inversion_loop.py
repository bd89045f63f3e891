"""`invert` at t5-base's size, against a plain loop over transformers' `generate`. It is meant for a GPU.

python benchmarks/inversion_loop.py --renderer runs/inversion --data e2e

The renderer is grown as in vec2text_pair.py, so its rows settle when a trained model's do. Both sides get the same
weights, inputs and precision, and return each row's closest hypothesis. The plain loop takes every step for every row.
"""

import argparse
import statistics
from pathlib import Path

import torch
from growing import T5_BASE, grown
from meter import Meter
from training import fastest_t5_attention
from transformers import AutoModel
from vec2text_pair import unseen_sentences

from vdlm_hf.models.hardware import default_device, has_fast_bf16
from vdlm_hf.models.vec2text.tokenization import decode_texts


@torch.no_grad()
def plain_loop(model, targets, num_steps):
    network, arguments = model.hypothesizer, (targets,)
    best = [(-2.0, "")] * len(targets)
    for _ in range(num_steps + 1):
        inputs, mask = network(*arguments)
        limit = model.config.max_text_tokens
        ids = network.t5.generate(inputs_embeds=inputs, attention_mask=mask.long(), max_new_tokens=limit)[:, 1:]
        texts = decode_texts(model.tokenizer, ids.tolist())
        latents = model.embed(texts)
        best = list(map(max, best, zip(torch.cosine_similarity(latents, targets).tolist(), texts, strict=True)))
        network, arguments = model.corrector, (targets, latents, ids)
    return [text for _, text in best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--renderer", required=True)
    parser.add_argument("--data", type=Path, required=True, help="E2E's folder")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--num_steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options, device = parser.parse_args(), default_device()
    torch.manual_seed(0)
    renderer = AutoModel.from_pretrained(options.renderer)
    sentences, model = unseen_sentences(renderer, options.data), grown(renderer, T5_BASE).to(device).eval()
    for network in (model.hypothesizer, model.corrector):
        network.t5.set_attn_implementation(fastest_t5_attention())
        network.to(torch.bfloat16 if has_fast_bf16(device) else torch.float32)
    sides = {
        "ours": lambda targets, steps: (
            model.invert(targets, num_steps=steps, check_scale=False, max_encoder_calls=0).texts
        ),
        "plain": lambda targets, steps: plain_loop(model, targets, steps),
    }
    print("| Batch | Ours, s | Plain, s | Speed-up | Exact, ours and plain |\n" + "|---" * 5 + "|")
    for size in options.batch_sizes:
        meter, exact, targets = Meter(device), {}, model.embed(sentences[:size])

        def run(name, steps, targets=targets, exact=exact):
            exact[name] = sum(map(str.__eq__, sides[name](targets, steps), sentences))

        for name in sides:
            run(name, 1)
        for name in list(sides) * options.rounds:
            meter.measure(name, run, name, options.num_steps)
        ours, plain = (statistics.median(meter.seconds[name]) for name in sides)
        print(f"| {size} | {ours:.3f} | {plain:.3f} | {plain / ours:.1f} | {exact['ours']}, {exact['plain']} |")


if __name__ == "__main__":
    main()
