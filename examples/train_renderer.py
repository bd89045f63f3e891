"""Train a renderer, alone or for the planner named by --model_name_or_path.

accelerate launch examples/train_renderer.py --model_name_or_path runs/planner --output_dir runs/model
"""

from vdlm_hf import RendererTrainer, RendererTrainingArguments
from vdlm_hf.cli.scripts import ScriptOptions, parse_script_options, train_and_save

if __name__ == "__main__":
    script, args = parse_script_options(ScriptOptions, RendererTrainingArguments)
    trainer = RendererTrainer(script.model_name_or_path, args, *script.datasets(), peft_config=script.peft_config())
    train_and_save(trainer, script)
