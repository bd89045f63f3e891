"""What the benchmarks that train have in common."""

from meter import now
from transformers import PrinterCallback

QUIET = {"disable_tqdm": True, "save_strategy": "no"}


def timed_training(trainer):
    """The seconds that training takes. It leaves the model as it would load."""
    trainer.remove_callback(PrinterCallback)
    start = now()
    trainer.train()
    seconds = now() - start
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    return seconds
