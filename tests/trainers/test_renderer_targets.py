"""Where a renderer's training targets come from, besides the data's own spans."""

import pytest
import tiny
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from vdlm_hf.data.cache import LiveEncoding
from vdlm_hf.data.examples import read_examples
from vdlm_hf.data.splicing import spliced
from vdlm_hf.trainers.guesses import planner_guesses

SENTENCES = st.lists(st.lists(st.sampled_from("abcd"), min_size=1, max_size=5).map(" ".join), min_size=1, unique=True)


@given(SENTENCES, st.integers(0, 20))
def test_a_splice_is_new_and_joins_a_start_to_an_end(spans, count):
    splices = spliced(spans, count, seed=0)
    assert len(set(splices) - set(spans)) == len(splices) <= count and splices == spliced(spans, count, seed=0)
    for text in splices:
        starts = [cut for cut in range(0, len(text), 2) if any(span.startswith(text[: cut + 1]) for span in spans)]
        assert any(span.endswith(text[cut:]) for cut in starts for span in spans)
        assert len(text) <= max(map(len, spans))


def test_splices_teach_spans_that_the_data_lacks(build):
    rows = [{"text": f"{name} sees the {thing}."} for name, thing in zip(tiny.NAMES, tiny.THINGS, strict=False)]
    unseen = ["Ava sees the hat.", "Ben sees the box.", "Di sees the cup."]

    def exact(count):
        trainer = build("renderer", rows=rows, spliced_spans=count, latent_size=12, max_steps=120, corrector_share=0)
        trainer.train()
        texts = trainer.model.invert(trainer.model.embed(unseen), max_encoder_calls=0).texts
        return sum(map(str.__eq__, texts, unseen))

    assert (exact(0), exact(100)) == (0, 3)
    with pytest.raises(ValueError, match="spliced_spans"):
        build("renderer", rows=Dataset.from_list(rows).to_iterable_dataset(), spliced_spans=5)


def test_a_guess_is_what_generation_predicts_after_the_earlier_spans(model):
    row = next(row for row in tiny.colour_rows() if " hat" in row["prompt"])
    examples = read_examples([row], 4, 160)
    spans = examples[0].target.spans
    guesses = planner_guesses(model.cpu(), examples, LiveEncoding(model.encoder), lambda batch: batch)
    for slot in range(3):
        known = dict(enumerate(spans[:slot]))
        output = model.generate(row["prompt"], fixed_spans=known, render=False, num_steps=1)
        torch.testing.assert_close(guesses[slot], output.latents[0, slot], atol=1e-4, rtol=0)


def test_a_planner_that_knows_nothing_of_the_data_gives_no_guesses(model):
    rows = [{"prompt": "yes and no", "completion": f"zq{number} kx"} for number in range(8)]
    assert not len(planner_guesses(model.cpu(), read_examples(rows, 4, 160), LiveEncoding(model.encoder), lambda b: b))


def test_a_prompt_that_the_planner_cannot_read_names_the_way_out(build, latent_only):
    model = latent_only
    model.config.max_prompt_tokens = 3
    with pytest.raises(ValueError, match="--guess_share 0"):
        build("renderer", model).train()


@pytest.mark.parametrize(("share", "right"), [(0.0, False), (0.9, True)])
def test_guesses_teach_a_renderer_its_planners_habits(build, latent_only, share, right):
    model = latent_only
    # The planner is sure of red here, and the data says pink.
    rows = [
        row | {"completion": row["completion"].replace("red", "pink")}
        for row in tiny.colour_rows()
        if " red " in row["prompt"]
    ]
    build("renderer", model, rows, max_steps=30, guess_share=share, corrector_share=0, learning_rate=2e-3).train()
    steps = model.generate([row["prompt"] for row in rows], num_corrections=0).steps
    assert all(spans[-1] == "The answer is pink." for spans in steps) == right
