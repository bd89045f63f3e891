"""Post-train a planner from final answers, or from a reward function of your own.

accelerate launch examples/train_tracerl.py --model_name_or_path runs/model --dataset_name answers.jsonl \
    --answer_template "The answer is {}." --output_dir runs/tracerl
accelerate launch examples/train_tracerl.py --model_name_or_path runs/countdown --dataset_name countdown \
    --reward_funcs vdlm_hf.rewards.countdown_reward --output_dir runs/countdown-rl
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from vdlm_hf import LatentTraceRLTrainer, LatentTraceRLTrainingArguments
from vdlm_hf.cli.scripts import ScriptOptions, parse_script_options, train_and_save


@dataclass
class TraceRLScriptOptions(ScriptOptions):
    sft_dataset_name: str | None = field(default=None, metadata={"help": "Worked solutions to keep learning from."})
    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "Import paths such as my_module.my_reward, or answer, which is the default."}
    )


if __name__ == "__main__":
    script, args = parse_script_options(TraceRLScriptOptions, LatentTraceRLTrainingArguments)
    # A reward's module may lie in the working directory, as in TRL's scripts.
    sys.path.append(str(Path.cwd()))
    train_rows, eval_rows = script.datasets(optional=("completion", "steps"))
    solutions = None
    if script.sft_dataset_name:
        solutions = script.read(script.sft_dataset_name, "train", optional=("answer", "choices"))
        script.note_training_on(solutions)
    trainer = LatentTraceRLTrainer(
        script.model_name_or_path, script.reward_funcs, args, train_rows, eval_rows, solutions, script.peft_config()
    )
    train_and_save(trainer, script)
