"""Post-train a planner from final answers, with no decoding in the loop.

accelerate launch examples/train_tracerl.py --model_name_or_path runs/model --dataset_name answers.jsonl \
    --answer_template "The answer is {}." --output_dir runs/tracerl
"""

from dataclasses import dataclass, field

from vdlm_hf import LatentTraceRLTrainer, LatentTraceRLTrainingArguments
from vdlm_hf.cli.scripts import ScriptOptions, parse_script_options, train_and_save


@dataclass
class TraceRLScriptOptions(ScriptOptions):
    sft_dataset_name: str | None = field(default=None, metadata={"help": "Worked solutions to keep learning from."})


if __name__ == "__main__":
    script, args = parse_script_options(TraceRLScriptOptions, LatentTraceRLTrainingArguments)
    train_rows, eval_rows = script.datasets(optional=("completion", "steps"))
    solutions = None
    if script.sft_dataset_name:
        solutions = script.read(script.sft_dataset_name, "train", optional=("answer", "choices"))
        script.note_training_on(solutions)
    trainer = LatentTraceRLTrainer(
        script.model_name_or_path, "answer", args, train_rows, eval_rows, solutions, script.peft_config()
    )
    train_and_save(trainer, script)
