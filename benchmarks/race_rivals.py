"""The rivals in race.py: token masked diffusion and an autoregressive T5, each trained until its time is up.

They get the planner's width, and what helps VDLM's own networks: Muon, its rates and schedule, batches of similar
length, and for T5 the renderer's head start. The diffusion model has no soft-mask feedback, which would slow it.
"""

import torch
from datasets import Dataset
from meter import now
from torch.optim.lr_scheduler import LambdaLR
from training import QUIET, timed_training
from transformers import DataCollatorForSeq2Seq, T5Config, Trainer, TrainerCallback

from vdlm_hf import SSMMDLM, SSMMDLMConfig, SSMMDLMTrainer, SSMMDLMTrainingArguments
from vdlm_hf.models.attention import HEAD_SIZE
from vdlm_hf.models.batching import batches_by_length
from vdlm_hf.models.ssm_mdlm.prompts import token_settings
from vdlm_hf.models.vec2text.networks import build_t5, favour_neighbours
from vdlm_hf.models.vec2text.tokenization import encode_texts, train_tokenizer
from vdlm_hf.trainers.arguments import StageArguments
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups
from vdlm_hf.trainers.renderer import SCRATCH_RATE_FACTORS

VOCABULARY, LAYERS, WARM_UP, GENERATION_ROWS = 1024, 4, 0.03, 256
TRAINING = QUIET | {
    "max_steps": 10**9,
    "per_device_train_batch_size": 32,
    "train_sampling_strategy": "group_by_length",
    "logging_steps": 100,
}


class Deadline(TrainerCallback):
    def __init__(self, seconds):
        self.seconds, self.start = seconds, None

    def used(self):
        return 0.0 if self.start is None else (now() - self.start) / self.seconds

    def rate(self, step):
        return max(0.0, min(self.used() / WARM_UP, 1.0, 2 - 2 * self.used()))

    def on_step_end(self, args, state, control, **kwargs):
        self.start = self.start or now()
        control.should_training_stop = self.used() >= 1


def _until(seconds, model, rate, factors=None):
    deadline = Deadline(seconds)
    optimizer = MuonWithAdamW(parameter_groups(model, 0.05, factors), rate, (0.9, 0.98), 1e-8)
    return {"optimizers": (optimizer, LambdaLR(optimizer, deadline.rate)), "callbacks": [deadline]}


def _tokenizer(rows):
    return train_tokenizer((row[column] for row in rows for column in ("prompt", "completion")), VOCABULARY)


def train_token_diffusion(rows, width, seconds, folder):
    tokenizer = _tokenizer(rows)
    shape = {"hidden_size": width, "num_hidden_layers": LAYERS, "num_attention_heads": width // HEAD_SIZE}
    model = SSMMDLM(SSMMDLMConfig(**shape, dropout=0, feedback="none", **token_settings(tokenizer)), tokenizer)
    args = SSMMDLMTrainingArguments(folder, ema_decay=0, **TRAINING)
    trainer = SSMMDLMTrainer(model.to(args.device), args, rows, **_until(seconds, model, 0.8 / width))
    seconds = timed_training(trainer)
    model.save_pretrained(folder)
    return {"seconds": seconds, "steps": trainer.state.global_step}


def train_t5(rows, width, seconds, folder):
    tokenizer = _tokenizer(rows)
    prompts, completions = (encode_texts(tokenizer, [row[name] for row in rows]) for name in ("prompt", "completion"))
    shape = {"d_model": width, "d_kv": HEAD_SIZE, "d_ff": 4 * width, "num_heads": width // HEAD_SIZE}
    config = T5Config(
        vocab_size=len(tokenizer), **shape, num_layers=LAYERS // 2, dropout_rate=0.0, decoder_start_token_id=0
    )
    args = StageArguments(folder, **TRAINING)
    model = build_t5(config, tie_lm_head=True).to(args.device)
    favour_neighbours(model)
    trainer = Trainer(
        model,
        args,
        DataCollatorForSeq2Seq(tokenizer, model),
        Dataset.from_dict({"input_ids": prompts, "labels": completions}),
        **_until(seconds, model, 0.6 / width, SCRATCH_RATE_FACTORS),
    )
    seconds = timed_training(trainer)
    model.generation_config.max_new_tokens = max(map(len, completions))
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return {"seconds": seconds, "steps": trainer.state.global_step}


@torch.no_grad()
def t5_texts(model, tokenizer, prompts, **settings):
    ids, texts = encode_texts(tokenizer, prompts), {}
    for batch in batches_by_length(list(map(len, ids)), GENERATION_ROWS * 1024, GENERATION_ROWS):
        inputs = tokenizer.pad({"input_ids": [ids[row] for row in batch]}, return_tensors="pt").to(model.device)
        written = tokenizer.batch_decode(model.generate(**inputs, **settings), skip_special_tokens=True)
        texts.update(zip(batch, written, strict=True))
    return [texts[row] for row in range(len(prompts))]
