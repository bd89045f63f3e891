"""Spans are bounded in characters, and the encoder in tokens."""

import pytest
import tiny

from vdlm_hf import PlannerTrainer, PlannerTrainingArguments, RendererTrainer, RendererTrainingArguments, SpanEncoder
from vdlm_hf.data.examples import read_examples
from vdlm_hf.data.fitting import fit_to_slots, slots_to_hold

# A token for each letter, where the window holds 30.
DENSE = "qxzv wkjq zzxq vvkw qqjx, wzzk jxqv kkwz xqjv zwkq jjxv qwzk."


@pytest.fixture(scope="module")
def encoder(encoder_folder):
    return SpanEncoder.from_backbone(encoder_folder)


def examples(*completions):
    return read_examples([{"prompt": "p", "completion": text} for text in completions], 4, 160)


def test_only_a_span_with_too_many_tokens_is_cut(encoder):
    dense, plain = fit_to_slots(
        examples(DENSE, "Ava has a red cup and a blue hat and a green pen too."), 4, 0, encoder
    )
    assert dense.target.spans == tuple(DENSE.replace(", ", ",|").split("|")) and len(plain.target.spans) == 1


def test_merged_spans_fit_the_window_too(encoder):
    # Merged evenly by characters, the first span would have 40 tokens.
    rows = examples(
        "\n".join(["qxzvwkjqzzxqvvkwqqjx"] * 2 + ["the answer is green and the colour is blue"] * 2 + ["yes"])
    )
    assert slots_to_hold(rows, encoder, 2, 32) == 4
    rows = examples("\n".join(["qxzvwkjqzzxqvvkwqqjx"] * 2 + ["the answer is green too"] * 2 + ["yes"]))
    assert slots_to_hold(rows, encoder, 1, 32) == 3
    assert list(map(len, encoder.span_ids(next(fit_to_slots(rows, 3, 0, encoder)).target.spans))) == [20, 30, 1]
    with pytest.raises(ValueError, match=r"does not fit 2 slots of 30 tokens.*num_slots"):
        list(fit_to_slots(rows, 2, 0, encoder))


def test_every_trainer_takes_such_rows(encoder_folder, tmp_path):
    rows = [*tiny.colour_rows(), {"prompt": "p", "completion": f"{DENSE}\n{DENSE}"}]
    shared = tiny.QUIET | {"output_dir": str(tmp_path), "max_steps": 1, "encoder": encoder_folder}
    planner = PlannerTrainer(None, PlannerTrainingArguments(**shared, **tiny.PLANNER), rows, rows[-2:])
    assert planner.model.config.num_slots == 4
    for start in (planner.model, None):
        renderer = RendererTrainer(start, RendererTrainingArguments(**shared, **tiny.RENDERER), rows, rows[-2:])
        assert renderer.evaluate()["eval_loss"] > 0
