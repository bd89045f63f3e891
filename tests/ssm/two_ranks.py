"""Run under torchrun: trains with a gate that closes on some steps, and writes what each rank ends with."""

import json
import sys
from pathlib import Path

from datasets import Dataset

from vdlm_hf import SSMMDLM, SSMMDLMTrainer, SSMMDLMTrainingArguments

folder = Path(sys.argv[1])
args = SSMMDLMTrainingArguments(
    folder / "run",
    use_cpu=True,
    bf16=False,
    max_steps=6,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    feedback_probability=0.5,
    save_strategy="no",
)
rows = Dataset.from_dict({"input_ids": [list(range(length)) for length in range(5, 20)]})
trainer = SSMMDLMTrainer(SSMMDLM.from_pretrained(folder / "start"), args, rows, rows)
trainer.train()
result = {
    "ranks": trainer.accelerator.num_processes,
    "head": trainer.denoiser.lambda_head.raw_scale.item(),
    "bias": trainer.denoiser.lm_head.bias.tolist(),
    "nll": trainer.evaluate()["eval_nll"],
}
(folder / f"{args.process_index}.json").write_text(json.dumps(result))
trainer.save_model()
trainer.end()
