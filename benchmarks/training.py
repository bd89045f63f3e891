"""What the benchmarks that train have in common."""

from meter import now
from transformers import PrinterCallback

from vdlm_hf.models.hardware import default_device

QUIET = {"disable_tqdm": True, "save_strategy": "no"}


def fastest_t5_attention():
    # On a CPU the fused kernel gains nothing on rows this short, and in bf16 it is far slower.
    return "eager" if default_device().type == "cpu" else "sdpa"


def timed_training(trainer):
    """The seconds that training takes. It leaves the model as it would load."""
    trainer.remove_callback(PrinterCallback)
    start = now()
    trainer.train()
    seconds = now() - start
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    return seconds
