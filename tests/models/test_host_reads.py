"""On a GPU each read of a tensor makes the host wait, so their number must not grow with a batch's rows."""

import pytest
import tiny
import tiny_diffusion
from torch.overrides import TorchFunctionMode

from vdlm_hf.models.vec2text import lean_t5

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class ReadCounter(TorchFunctionMode):
    def __init__(self, names=READS):
        super().__init__()
        self.names, self.count = names, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.names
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
def test_unmasking_fetches_its_results_once_a_pass_whatever_the_rows(order):
    """Its bookkeeping is on the host, which must learn each pass's tokens and figures to know where a text ends."""
    model, counts = tiny_diffusion.masked_model(), {}
    for rows, steps in ((2, 2), (32, 2), (32, 4)):
        with ReadCounter({"cpu"}) as counter:
            model.generate(num_return_sequences=rows, num_steps=steps, order=order, temperature=0, seed=0)
        counts[rows, steps] = counter.count
    assert counts[2, 2] == counts[32, 2] == counts[32, 4] - 2 * 2
