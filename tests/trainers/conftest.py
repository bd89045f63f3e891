import pytest
import tiny
from transformers import TrainerCallback

from vdlm_hf import (
    LatentTraceRLTrainer,
    LatentTraceRLTrainingArguments,
    PlannerTrainer,
    PlannerTrainingArguments,
    RendererTrainer,
    RendererTrainingArguments,
)


class Interrupt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@pytest.fixture
def interrupt():
    return Interrupt


@pytest.fixture
def build(tmp_path, encoder_folder):
    """A trainer for a stage, on the colour rows unless others are given. Keywords are training arguments."""

    def build(stage, model=None, rows=None, *, folder="out", extras=None, **settings):
        rows = tiny.colour_rows() if rows is None else rows
        settings = tiny.QUIET | {"output_dir": str(tmp_path / folder), "max_steps": 4} | settings
        data = {"train_dataset": rows} | (extras or {})
        if stage == "rl":
            return LatentTraceRLTrainer(model, args=LatentTraceRLTrainingArguments(**settings), **data)
        if model is None:
            sizes = tiny.PLANNER if stage == "planner" else tiny.RENDERER
            settings = {"encoder": encoder_folder} | sizes | settings
        if stage == "planner":
            return PlannerTrainer(model, PlannerTrainingArguments(**settings), **data)
        return RendererTrainer(model, RendererTrainingArguments(**settings), **data)

    return build
