"""On a GPU each read of a tensor makes the host wait, so their number must not grow with a batch's rows."""

import pytest
import tiny
import tiny_diffusion
from torch.overrides import TorchFunctionMode

from vdlm_hf.models.vec2text import lean_t5

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class ReadCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in READS
        return function(*args, **kwargs or {})


def reads(call, inputs):
    with ReadCounter() as counter:
        call(inputs)
    return counter.count


@pytest.mark.parametrize("settings", [{}, {"anchor": False, "output_trace": True}, {"sequence_beam_width": 2}])
@pytest.mark.parametrize("kind", ["model", "latent_only"])
def test_planning_and_rendering(request, kind, settings):
    model = request.getfixturevalue(kind)
    prompts = list(dict.fromkeys(row["prompt"] for row in tiny.colour_rows()))[:4]
    # A token's own latent is computed when it is first met.
    model.generate(prompts)
    few, many = (reads(lambda rows: model.generate(rows, **settings), prompts * copies) for copies in (1, 16))
    assert 0 < many == few


def test_an_accelerators_setting_reads_tokens_less_often(model, monkeypatch):
    embeddings = model.renderer.embed([row["completion"] for row in tiny.colour_rows()[:4]])
    counts = []
    for tokens in (1, 4):
        for device in ("CPU", "ACCELERATOR"):
            monkeypatch.setattr(lean_t5, f"{device}_TOKENS_PER_READ", tokens)
        counts.append(reads(model.renderer.invert, embeddings))
    assert counts[1] < counts[0]


@pytest.mark.parametrize("order", ["ancestral", "confidence"])
def test_unmasking_reads_no_more_for_more_rows_or_steps(order):
    model, settings = tiny_diffusion.masked_model(), {"order": order, "max_new_tokens": 16}
    few = reads(lambda rows: model.generate(rows, num_steps=2, **settings), [tiny_diffusion.PROMPT] * 2)
    assert 0 < reads(lambda rows: model.generate(rows, num_steps=16, **settings), [tiny_diffusion.PROMPT] * 32) == few
