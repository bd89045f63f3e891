"""The rivals in race.py and own_data.py: token masked diffusion and a T5, each trained until its time is up.

The T5 gets the planner's width, and what helps VDLM's own networks: Muon, its rates and schedule, batches of similar
length and the renderer's head start. The diffusion model is the S-SM recipe's, without the feedback that slows it.
"""

import torch
from datasets import Dataset
from meter import now
from torch.optim.lr_scheduler import LambdaLR
from training import QUIET, fastest_t5_attention, timed_training
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    T5Config,
    Trainer,
    TrainerCallback,
)
from trl.trainer.utils import disable_dropout_in_model

from vdlm_hf import SSMMDLMTrainer
from vdlm_hf.data.packing import longest_completion, tokenize_rows
from vdlm_hf.models.attention import HEAD_SIZE
from vdlm_hf.models.batching import IGNORED, batches_by_length
from vdlm_hf.models.ssm_mdlm.prompts import boundary_ids, encode_literally
from vdlm_hf.models.vec2text.networks import build_t5, favour_neighbours
from vdlm_hf.models.vec2text.tokenization import encode_texts, tokenizer_that_writes, train_tokenizer
from vdlm_hf.recipes.ssm_defaults import SSMOptions, starting_model, training_arguments
from vdlm_hf.trainers.arguments import StageArguments
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups
from vdlm_hf.trainers.renderer import SCRATCH_RATE_FACTORS

VOCABULARY, LAYERS, WARM_UP, GENERATION_ROWS = 1024, 4, 0.03, 256
# T5's embeddings are some twenty times as large as its other weights, and would hardly move at their rate.
PRETRAINED_RATE, EMBEDDING_RATE, PRETRAINED_ROWS = 1e-3, 2e-2, 16
CAUSAL_RATE, CAUSAL_ROWS = 2e-4, 8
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


def _until(seconds, optimizer):
    deadline = Deadline(seconds)
    return {"optimizers": (optimizer, LambdaLR(optimizer, deadline.rate)), "callbacks": [deadline]}


def _muon(model, rate, factors=None):
    return MuonWithAdamW(parameter_groups(model, 0.05, factors), rate, (0.9, 0.98), 1e-8)


def _texts(rows):
    return [row[column] for row in rows for column in ("prompt", "completion")]


def train_token_diffusion(rows, backbone, seconds, folder):
    """The model, rates and batches of `vdlm train --model_type ssm_mdlm`."""
    options = SSMOptions(
        output_dir=folder, model_name_or_path=backbone, feedback="none", max_steps=10**9, disable_tqdm=True
    )
    texts = [(row["prompt"], row["completion"]) for row in rows]
    model = starting_model(options, texts)
    args = training_arguments(options, model, texts, folder)
    args.save_strategy = "no"
    trainer = SSMMDLMTrainer(model.to(args.device), args, rows)
    deadline = Deadline(seconds)
    trainer.lr_scheduler = LambdaLR(trainer.create_optimizer(), deadline.rate)
    trainer.add_callback(deadline)
    seconds = timed_training(trainer)
    model.save_pretrained(folder)
    return {"seconds": seconds, "steps": trainer.state.global_step}


def train_t5(rows, width, seconds, folder, dropout=0.0):
    tokenizer = train_tokenizer(_texts(rows), VOCABULARY, for_copying=True)
    shape = {"d_model": width, "d_kv": HEAD_SIZE, "d_ff": 4 * width, "num_heads": width // HEAD_SIZE}
    config = T5Config(
        vocab_size=len(tokenizer), **shape, num_layers=LAYERS // 2, dropout_rate=dropout, decoder_start_token_id=0
    )
    args = StageArguments(folder, **TRAINING)
    model = build_t5(config, tie_lm_head=True).to(args.device)
    favour_neighbours(model)
    return _fit_t5(model, tokenizer, rows, args, _until(seconds, _muon(model, 0.6 / width, SCRATCH_RATE_FACTORS)))


def fine_tune_t5(rows, backbone, seconds, folder, dropout=0.0):
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    known, tokenizer = len(tokenizer), tokenizer_that_writes(tokenizer, _texts(rows))
    args = StageArguments(folder, **TRAINING | {"per_device_train_batch_size": PRETRAINED_ROWS})
    model = AutoModelForSeq2SeqLM.from_pretrained(
        backbone, attn_implementation=fastest_t5_attention(), dropout_rate=dropout
    ).to(args.device)
    table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight
    # The bytes start as far apart as the known pieces are. Started at the mean, they could not be told apart.
    spread, mean = torch.std_mean(table.data[:known], 0)
    table.data[known:] = mean + spread * torch.randn_like(table[known:])
    others = [weight for weight in model.parameters() if weight is not table]
    groups = [{"params": others}, {"params": [table], "lr": EMBEDDING_RATE}]
    optimizer = torch.optim.AdamW(groups, PRETRAINED_RATE, (0.9, 0.98), weight_decay=0, fused=True)
    return _fit_t5(model, tokenizer, rows, args, _until(seconds, optimizer))


def _fit_t5(model, tokenizer, rows, args, schedule):
    prompts, completions = (encode_texts(tokenizer, [row[name] for row in rows]) for name in ("prompt", "completion"))
    dataset = Dataset.from_dict({"input_ids": prompts, "labels": completions})
    # Few distinct shapes mean few kernels to compile, as in VDLM's own batches.
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8), dataset, **schedule)
    seconds = timed_training(trainer)
    model.generation_config.max_new_tokens = max(map(len, completions))
    for part in (model, tokenizer):
        part.save_pretrained(args.output_dir)
    return {"seconds": seconds, "steps": trainer.state.global_step}


@torch.no_grad()
def t5_texts(model, tokenizer, prompts, rows_at_once=GENERATION_ROWS, **settings):
    ids, texts = encode_texts(tokenizer, prompts), {}
    for batch in batches_by_length(list(map(len, ids)), rows_at_once * 1024, rows_at_once):
        inputs = tokenizer.pad({"input_ids": [ids[row] for row in batch]}, return_tensors="pt").to(model.device)
        written = tokenizer.batch_decode(model.generate(**inputs, **settings), skip_special_tokens=True)
        texts.update(zip(batch, written, strict=True))
    return [texts[row] for row in range(len(prompts))]


def fine_tune_causal(rows, backbone, seconds, folder):
    """A causal LM, left to right, with the loss on the completions and the S-SM recipe's rate and batches."""
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(backbone, dtype="float32")
    disable_dropout_in_model(model)
    pairs = tokenize_rows(rows, tokenizer, model.config.max_position_embeddings)
    model.generation_config.max_new_tokens = longest_completion(pairs)
    dataset = pairs.map(
        lambda ids, start: {"labels": [IGNORED] * start + ids[start:]},
        input_columns=["input_ids", "prompt_length"],
        remove_columns="prompt_length",
    )
    args = StageArguments(folder, **TRAINING | {"per_device_train_batch_size": CAUSAL_ROWS})
    optimizer = torch.optim.AdamW(
        model.to(args.device).parameters(), CAUSAL_RATE, (0.9, 0.98), weight_decay=0, fused=True
    )
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), dataset, **_until(seconds, optimizer))
    return model, tokenizer, {"seconds": timed_training(trainer), "steps": trainer.state.global_step}


@torch.no_grad()
def causal_texts(model, tokenizer, prompts, rows_at_once=32):
    start, texts = boundary_ids(tokenizer)[0], []
    for first in range(0, len(prompts), rows_at_once):
        rows = [[start, *ids] for ids in encode_literally(tokenizer, prompts[first : first + rows_at_once])]
        inputs = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(model.device)
        written = model.generate(**inputs, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        texts += tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return texts
