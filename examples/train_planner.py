"""Train a planner: Stage I on plain text, or supervised fine-tuning on prompts and completions.

accelerate launch examples/train_planner.py --output_dir runs/planner
"""

from vdlm_hf import PlannerTrainer, PlannerTrainingArguments
from vdlm_hf.cli.scripts import ScriptOptions, parse_script_options, train_and_save

if __name__ == "__main__":
    script, args = parse_script_options(ScriptOptions, PlannerTrainingArguments)
    trainer = PlannerTrainer(script.model_name_or_path, args, *script.datasets(), peft_config=script.peft_config())
    train_and_save(trainer, script)
