"""What interfaces.py measures: a feature gives a case for each workload and number of rows."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from meter import ProductClock, Seconds

from vdlm_hf import SSMMDLM, SSMMDLMConfig
from vdlm_hf.data.examples import distinct_spans, read_examples
from vdlm_hf.data.reading import load_rows
from vdlm_hf.models.hardware import default_device
from vdlm_hf.models.loading import load_model
from vdlm_hf.models.ssm_mdlm.prompts import token_settings

PRODUCTS = "its products"
TOKEN_MODEL = {"hidden_size": 192, "num_hidden_layers": 2, "num_attention_heads": 3}


class Case(NamedTuple):
    """`yardsticks` names, for each of our sides, the side that it is compared with.

    `core` is the model and the name of its method that the other interfaces call.
    """

    sides: dict[str, Callable]
    yardsticks: dict[str, str]
    core: tuple[object, str] | None = None


class Feature(NamedTuple):
    """`case(workload, rows, batch)` is a context manager. `batch` is 0 for a feature that takes no rows."""

    case: Callable
    batch: int


def products_of(work):
    def side():
        with ProductClock() as clock:
            work()
        return Seconds(clock.read())

    return side


class Workload:
    def __init__(self, name, folder, file, batch_divisor, scratch):
        self.name, self.folder, self.batch_divisor, self.scratch = name, folder, batch_divisor, scratch
        self.device = default_device()
        self.model = load_model(folder).to(self.device)
        # Only our side would skip a repeat.
        rows = load_rows(file).select_columns(["prompt", "completion"]).to_list()
        self.rows = list({row["prompt"]: row for row in rows}.values())
        self.prompts = [row["prompt"] for row in self.rows]
        self.spans = distinct_spans(read_examples(self.rows, 4, 160))
        scratch.mkdir()

    def batch(self, default):
        """Small enough that ten batches have no repeats."""
        return max(1, min(default // self.batch_divisor, len(self.rows) // 10, len(self.spans) // 10))

    @cached_property
    def token_model(self):
        """A small `SSMMDLM` with the renderer's tokenizer. Its weights are random, which costs the same time."""
        tokenizer = copy.deepcopy(self.model.renderer.tokenizer)
        model = SSMMDLM(SSMMDLMConfig(**TOKEN_MODEL, **token_settings(tokenizer)), tokenizer)
        torch.nn.init.normal_(model.lm_head.weight, std=0.02)
        return model.to(self.device).eval()
