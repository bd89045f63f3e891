"""The paper-size planner's training step, as a share of the device's bf16 matrix rate in the same run.

python benchmarks/planner_step.py [--compile]

Weights and inputs are random, and prompt states are given, as they are when cached.
"""

import argparse
import time

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig

from vdlm_hf import VDLMConfig, VDLMForLatentDiffusion
from vdlm_hf.models.encoder import SpanEncoderConfig
from vdlm_hf.models.hardware import default_device
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups

SLOTS, MASKS, PROMPT_TOKENS = 32, 2, 256
PAPER = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 4}


def seconds(function, repeats):
    for _ in range(3):
        function().item()
    start = time.perf_counter()
    for _ in range(repeats):
        result = function()
    result.item()
    return (time.perf_counter() - start) / repeats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--compile", action="store_true")
    options, device = parser.parse_args(), default_device()
    encoder = SpanEncoderConfig(text_config=LlamaConfig(), stored=False, embedding_size=4096, latent_size=1024)
    with torch.device(device):
        model = VDLMForLatentDiffusion(
            VDLMConfig(encoder_config=encoder, num_hidden_layers=options.layers, num_slots=SLOTS, **PAPER)
        )
        square, plans = torch.randn(8192, 8192, dtype=torch.bfloat16), options.batch_size * MASKS
        batch = {
            "prompt_states": torch.randn(options.batch_size, PROMPT_TOKENS, 4096, dtype=torch.bfloat16),
            "latents": torch.randn(plans, SLOTS, 1024),
            "masked": torch.rand(plans, SLOTS) < 0.5,
            "span_mask": torch.rand(plans, SLOTS) < 0.8,
        }
    peak = 2 * 8192**3 / seconds(lambda: (square @ square)[0, 0], 20)

    def gradients():
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        return loss

    with FlopCounterMode(display=False) as counter:
        gradients()
    for layer in model.planner.layers if options.compile else ():
        layer.compile()
    print(f"{model.planner.num_parameters():,} parameters; matrix rate {peak / 1e12:.0f} TFLOP/s")
    optimizers = {
        "AdamW": lambda: torch.optim.AdamW(model.planner.parameters(), 1e-4, fused=True),
        "Muon": lambda: MuonWithAdamW(parameter_groups(model.planner, 0.05), 1e-4, (0.9, 0.98), 1e-8),
    }
    for name, build in optimizers.items():

        def step(optimizer=build()):  # noqa: B008
            optimizer.zero_grad()
            loss = gradients()
            torch.nn.utils.clip_grad_norm_(model.planner.parameters(), 1)
            optimizer.step()
            return loss

        taken = seconds(step, 8)
        print(
            f"{name}: {1e3 * taken:.0f} ms a step, {counter.get_total_flops() / taken / peak:.0%} of the matrix rate"
        )


if __name__ == "__main__":
    main()
