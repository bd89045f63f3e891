"""Train a masked diffusion model with soft-masking: from scratch, from a checkpoint or from a pretrained LM.

accelerate launch examples/train_ssm.py --config examples/configs/ssm_small.yaml --dataset_name corpus.txt
"""

from transformers import set_seed

from vdlm_hf import SSMMDLMTrainer, SSMMDLMTrainingArguments
from vdlm_hf.cli.scripts import ScriptOptions, parse_script_options, train_and_save
from vdlm_hf.trainers.ssm.model_init import SSMModelOptions

if __name__ == "__main__":
    script, options, args = parse_script_options(ScriptOptions, SSMModelOptions, SSMMDLMTrainingArguments)
    set_seed(args.seed)
    model = options.load_model(script.model_name_or_path, for_adapter=script.use_peft)
    train_and_save(SSMMDLMTrainer(model, args, *script.datasets(), peft_config=script.peft_config()), script)
