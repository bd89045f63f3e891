"""The cases of interfaces.py that train. Rows are a step's batch, and times are for one step after the first."""

import copy
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice

import torch
from cases import PRODUCTS, Case, Feature, products_of
from datasets import Dataset
from meter import ProductClock, Seconds, now
from training import QUIET
from transformers import TrainerCallback

import vdlm_hf
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups
from vdlm_hf.trainers.planner import masked_plans

TRAINER, PLAIN = "trainer", "plain loop"
# About this many batches of the usual size are timed.
TIMED_BATCHES = 10


class Pace(TrainerCallback):
    def __init__(self, clock):
        self.clock, self.ends = clock, []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(self.clock())

    def seconds(self):
        return Seconds((self.ends[-1] - self.ends[0]) / (len(self.ends) - 1))


def paced(trainer, clock=now):
    trainer.add_callback(pace := Pace(clock))
    trainer.train()
    trainer.remove_callback(pace)
    return pace.seconds()


def beside_products(trainer):
    def products():
        with ProductClock() as clock:
            return paced(trainer, clock.read)

    return Case({TRAINER: partial(paced, trainer), PRODUCTS: products}, {TRAINER: PRODUCTS})


def beside_plain_loop(trainer, model_inputs):
    """The same model, optimiser, precision and batches. The plain loop's are ready on the device, noise and all."""
    model, parts = own_copy(trainer.model, trainer.trained_parts())
    args, loader = trainer.args, trainer.get_train_dataloader()
    batches = list(map(model_inputs, islice(chain.from_iterable(loader for _ in count()), args.max_steps)))
    parts = torch.nn.ModuleList(parts)

    def plain_loop():
        optimizer = MuonWithAdamW(parameter_groups(parts, args.weight_decay), args.learning_rate, (0.9, 0.98), 1e-8)
        parameters, pace = list(parts.train().parameters()), Pace(now)
        for batch in batches:
            with torch.autocast(args.device.type, torch.bfloat16, enabled=args.bf16):
                loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            pace.on_step_end()
        return pace.seconds()

    return Case({TRAINER: partial(paced, trainer), PLAIN: plain_loop}, {TRAINER: PLAIN})


def settings(workload, rows, batch):
    steps = 1 + min(TIMED_BATCHES, TIMED_BATCHES * batch // rows)
    # As in a run of the default length, few steps write a log line.
    return QUIET | {
        "output_dir": workload.scratch / "out",
        "per_device_train_batch_size": rows,
        "max_steps": steps,
        "logging_steps": TIMED_BATCHES,
    }


def own_copy(model, *parts):
    """A copy that shares the frozen encoder. With `parts`, their copies come too."""
    return copy.deepcopy((model, *parts) if parts else model, {id(model.encoder): model.encoder})


def data(workload, batch):
    """Copies of one usual batch, so that every size has the same lengths and no epoch ends."""
    return workload.rows[:batch] * (2 + 2 * TIMED_BATCHES)


@contextmanager
def planner(workload, rows, batch):
    args = vdlm_hf.PlannerTrainingArguments(**settings(workload, rows, batch), cache_dir=workload.scratch)
    trainer = vdlm_hf.PlannerTrainer(own_copy(workload.model), args, data(workload, batch))
    yield beside_plain_loop(trainer, lambda inputs: inputs["prompts"] | masked_plans(inputs, trainer.model, args))


def renderer_trainer(workload, rows, batch, corrector_share):
    own = {"cache_dir": workload.scratch, "corrector_share": corrector_share}
    args = vdlm_hf.RendererTrainingArguments(**settings(workload, rows, batch), **own, learning_rate=1e-5)
    spans = [{"text": span} for span in workload.spans[: 2 * TIMED_BATCHES * batch]]
    return vdlm_hf.RendererTrainer(own_copy(workload.model.renderer), args, spans)


@contextmanager
def hypothesizer(workload, rows, batch):
    trainer = renderer_trainer(workload, rows, batch, 0)
    project = trainer.model.encoder.project
    yield beside_plain_loop(trainer, lambda x: {"embeddings": project(x["embeddings"]), "labels": x["labels"]})


@contextmanager
def corrector(workload, rows, batch):
    yield beside_products(renderer_trainer(workload, rows, batch, 1))


@contextmanager
def tracerl(workload, rows, batch):
    def first_coordinate(latents):
        return latents[:, 0, 0]

    args = vdlm_hf.LatentTraceRLTrainingArguments(
        **settings(workload, rows, batch), cache_dir=workload.scratch, learning_rate=1e-6
    )
    model = own_copy(workload.model)
    yield beside_products(vdlm_hf.LatentTraceRLTrainer(model, first_coordinate, args, data(workload, batch)))


@contextmanager
def token_diffusion(workload, rows, batch):
    args = vdlm_hf.SSMMDLMTrainingArguments(**settings(workload, rows, batch), feedback_probability=1)
    model = copy.deepcopy(workload.token_model)
    yield beside_products(vdlm_hf.SSMMDLMTrainer(model, args, data(workload, batch)))


@contextmanager
def streaming(workload, rows, batch):
    """Here rows are the stream's length, and the time is that of the whole run."""
    size = min(rows, batch)
    own = {"max_steps": rows // size, "stream_sample_rows": batch, "cache_dir": workload.scratch}
    args = vdlm_hf.PlannerTrainingArguments(**settings(workload, size, batch) | own)
    stream = Dataset.from_list(workload.rows[:rows]).to_iterable_dataset()
    train = vdlm_hf.PlannerTrainer(own_copy(workload.model), args, stream).train
    yield Case({TRAINER: train, PRODUCTS: products_of(train)}, {TRAINER: PRODUCTS})


FEATURES = {
    "planner": Feature(planner, 64),
    "hypothesizer": Feature(hypothesizer, 64),
    "corrector": Feature(corrector, 64),
    "tracerl": Feature(tracerl, 64),
    "ssm": Feature(token_diffusion, 8),
    "streaming": Feature(streaming, 64),
}
