"""Time and peak memory of SSMMDLM's sampling and training steps against the dense ones, at real size.

Both sides share one process, model, precision and thread count, and take turns.
"""

import argparse
import json
from collections.abc import Callable

import torch
from meter import Meter
from ssm_dense import DenseSampler, dense_loss

from vdlm_hf.models.ssm_mdlm import SSMMDLM, SSMMDLMConfig
from vdlm_hf.models.ssm_mdlm.choices import TokenChooser
from vdlm_hf.models.ssm_mdlm.denoising import Denoiser
from vdlm_hf.models.ssm_mdlm.objective import add_noise, token_losses


def random_model(args: argparse.Namespace) -> SSMMDLM:
    with torch.device(args.device):
        model = SSMMDLM(SSMMDLMConfig(num_hidden_layers=args.num_hidden_layers, max_position_embeddings=args.length))
    # A fresh model's gates and logits are zero, and sorting equal values is unfairly quick.
    for parameter in model.parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def noisy_batch(model: SSMMDLM, args: argparse.Namespace, times: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    clean = torch.randint(model.config.mask_token_id, (args.batch_size, args.length), device=args.device)
    masked = add_noise(model.config, clean >= 0, None, times, torch.rand(clean.shape, device=args.device)).masked
    return clean, clean.masked_fill(masked, model.config.mask_token_id)


def sample_at(step: int, model: SSMMDLM, args: argparse.Namespace, meter: Meter) -> None:
    """Put both samplers in the state that they would have reached at `step`, and measure that step."""
    config = model.config
    times = torch.full((args.batch_size,), 1 - step / args.num_steps, device=args.device)
    _, ids = noisy_batch(model, args, times)
    layout = model.layout(ids, None)
    meter.measure("backbone", lambda: model.encode(model.embed(ids).embeddings, layout))
    hidden = model.encode(model.embed(ids).embeddings, layout).flatten(0, 1)

    for top_p in (0.9, 1.0):
        settings = model.generation_config.overridden(num_steps=args.num_steps, top_p=top_p)
        chooser, rows = TokenChooser(model, settings, torch.Generator().manual_seed(step)), torch.arange(len(ids))
        no_blanks, lengths = torch.zeros(ids.shape, dtype=torch.bool), torch.full_like(rows, args.length)
        ours = Denoiser(chooser, ids.cpu(), lengths, torch.full_like(rows, -1), no_blanks)
        block = ours.next_block()
        block.turns = torch.rand(ids.shape)
        if config.feeds_back_at(1 - step / args.num_steps):
            masks = block.masked().flatten().nonzero()[:, 0]
            block.prediction = model.predict(hidden, masks.to(args.device))._replace(positions=masks)
        now = torch.tensor([[1 - step / args.num_steps, max(1, round(args.length / args.num_steps)), 0]] * len(ids))
        meter.measure(f"ours {top_p}", ours.advance, block, rows, now, now[:, 0] - 1 / args.num_steps)

        dense = DenseSampler(model, ids, args.num_steps, top_p)
        dense.log_probs = model.lm_head(hidden).float().log_softmax(-1).unflatten(0, ids.shape)
        meter.measure(f"dense {top_p}", dense.advance, step)
        del dense


@torch.no_grad()
def benchmark_sampling(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    model = random_model(args).to(getattr(torch, args.dtype)).eval()
    meter = Meter(model.device)
    steps = [int((point + 0.5) / args.points * args.num_steps) for point in range(args.points)]
    for step in steps if meter.on_cuda else []:
        sample_at(step, model, args, Meter(model.device))  # Kernels are loaded and tuned on first use.
    for step in steps:
        sample_at(step, model, args, meter)
    return {
        "sampling, top-p 0.9": meter.compare("ours 0.9", "dense 0.9"),
        "sampling, no top-p": meter.compare("ours 1.0", "dense 1.0"),
        "sampling, top-p 0.9, against the bare backbone": meter.compare("ours 0.9", "backbone"),
    }


def our_loss(model: SSMMDLM, clean: torch.Tensor, noisy: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
    labels = clean.masked_fill(noisy == clean, -100)
    output = model(noisy, labels=labels, feedback_rows=model.config.feeds_back_at(times), return_logits=False)
    return token_losses(output.token_nll, times).mean()


def benchmark_training(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Two-pass steps with AdamW. Every row is inside the band, so both sides compute the same loss."""
    model = random_model(args).train()
    if args.activation_checkpointing:
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)

    def step(loss_function: Callable[..., torch.Tensor], *batch: torch.Tensor) -> None:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            loss = loss_function(model, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    meter, sides = Meter(model.device), {"ours": our_loss, "dense": dense_loss}
    count = args.batch_size * args.points
    times_in_band = 0.2 + 0.6 * (torch.arange(count, device=args.device) + 0.5) / count
    batches = [(*noisy_batch(model, args, times), times) for times in times_in_band.view(-1, args.points).T]
    # The first steps allocate the optimiser's state and load kernels. On a CPU, a few tokens are enough for that.
    clean, noisy, times = batches[0]
    width = args.length if meter.on_cuda else 16
    for loss_function in sides.values():
        step(loss_function, clean[:, :width], noisy[:, :width], times)
    for batch in batches:
        for name, loss_function in sides.items():
            meter.measure(name, step, loss_function, *batch)
    return {"training step": meter.compare("ours", "dense")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sampling", "training"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--points", type=int, default=5, help="Steps to measure, spread over the schedule.")
    parser.add_argument("--num_steps", type=int, default=256, help="Length of the sampling schedule.")
    parser.add_argument("--activation_checkpointing", action="store_true", help="In training, on both sides.")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--num_hidden_layers", type=int, default=12)
    args = parser.parse_args()

    torch.manual_seed(0)
    idle = Meter(torch.device(args.device))
    idle.measure("libraries", lambda: None)
    results = benchmark_sampling(args) if args.what == "sampling" else benchmark_training(args)
    print("| What | Ours, s | Baseline, s | Speed-up | Ours, MiB | Baseline, MiB | Memory |\n" + "|---" * 7 + "|")
    for name, figures in results.items():
        print("| {} | {:.4g} | {:.4g} | {:.2f} | {:.0f} | {:.0f} | {:.2f} |".format(name, *figures.values()))
    print(f"Before any model is built, the process holds {idle.peak_mib['libraries']:.0f} MiB.")
    print(json.dumps({**vars(args), "threads": torch.get_num_threads(), "results": results}))


if __name__ == "__main__":
    main()
