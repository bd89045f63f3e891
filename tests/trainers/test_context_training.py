"""Training a renderer in its context, and ending a stage by held-out rows."""

import json
import random
import string

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

import vdlm_command
from vdlm_hf.data.examples import read_examples
from vdlm_hf.data.renaming import Renamer
from vdlm_hf.models.batching import length_mask, padded_size
from vdlm_hf.models.draws import RowDraws
from vdlm_hf.trainers.context import covariance, draw_steps
from vdlm_hf.trainers.stopping import LOSS, Check, has_converged

ROWS = tiny.colour_rows()


def test_letter_case_that_the_encoder_cannot_see_is_copied_from_new_prompts(build):
    rng = random.Random(0)
    codes = list(dict.fromkeys("".join(rng.choices("abcABC", k=4)) for _ in range(700)))
    rows = [{"prompt": f"Ava has {code}.", "completion": f"It is {code}.\nThe answer is yes."} for code in codes]
    planner = build("planner", rows=rows[40:], max_steps=20)
    planner.train()
    sizes = {"renderer_hidden_size": 64, "renderer_num_layers": 1, "renderer_vocab_size": 258, "renderer_dropout": 0}
    build("renderer", planner.model, rows[40:], max_steps=200, **sizes).train()
    texts = planner.model.generate([row["prompt"] for row in rows[:40]]).texts
    assert sum(text == row["completion"] for text, row in zip(texts, rows, strict=False)) >= 32


def test_a_planner_that_only_knows_its_rows_by_heart_is_not_trusted(build, model):
    rng = random.Random(0)
    rows = [row | {"completion": rng.choice(tiny.NAMES) + " sees."} for row in rng.sample(ROWS, len(ROWS))]
    trusts = []
    for planner, data in ((build("planner", rows=rows[:48], max_steps=150), rows), (None, ROWS)):
        if planner:
            planner.train()
        trainer = build("renderer", planner.model if planner else model, data[:48], max_steps=1)
        trainer.learn_from_held_out(data[48:])
        trainer.train()
        trusts.append(float(trainer.model.context().trust))
    assert trusts[0] < 0.2 and trusts[1] > 0.7


def test_covariance_is_that_of_numpy_within_each_slot():
    latents, predicted = torch.randn(2, 30, 1, 1, generator=torch.Generator().manual_seed(0))
    expected = torch.cov(torch.stack([latents.flatten(), predicted.flatten()]))[0, 1]
    shifted = torch.cat([latents, latents + 5], 1), torch.cat([predicted, predicted + 5], 1)
    assert covariance(*shifted[::-1], torch.ones(30, 2, dtype=torch.bool)) == pytest.approx(float(expected), abs=1e-4)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.floats(0, 1))
def test_every_span_gets_a_step_before_the_pads(lengths, share):
    mask = length_mask(torch.tensor(lengths), 6)
    steps = draw_steps(mask, RowDraws(0, range(len(lengths))), share)
    assert (steps[~mask] == 6).all() and ((steps < torch.tensor(lengths)[:, None]) | ~mask).all()


@given(st.integers(0, 10**6))
def test_padded_sizes_waste_at_most_a_quarter(size):
    assert size <= padded_size(size) <= max(size + 7, 1.25 * size) and padded_size(padded_size(size)) == padded_size(
        size
    )


def test_only_copied_words_are_renamed_and_alike_on_both_sides():
    names = [f"{first}{last}ton" for first in string.ascii_uppercase[:8] for last in "aeiou"]
    rows = [
        {"prompt": f"name[{name}], cheap[yes], 42", "completion": f"{name} is cheap. It has 42."} for name in names
    ]
    examples = read_examples(rows, 4, 160)
    renamer, rng = Renamer(examples, 1.0), random.Random(0)
    renamed = [texts for example in examples if (texts := renamer(example, rng))]
    assert renamer.words == names and len(renamed) > 10
    for prompt, *spans in renamed:
        name = spans[0].removesuffix(" is cheap.")
        assert name not in names and name.istitle()
        assert (prompt, spans[1]) == (f"name[{name}], cheap[yes], 42", "It has 42.")


@pytest.mark.parametrize(
    ("losses", "errors", "converged"),
    [
        ([5, 4, 3, 2.9, 2.8, 2.7], [1] * 6, False),
        ([5, 4, 3, 3.1, 2.99, 3.0], [1] * 6, True),
        ([3, 4, 5, 6, 7, 8], [0.9, 0.8, 0.7, 0.6, 0.7, 0.7], False),
        ([3, 3, 3], [1] * 3, False),
    ],
)
def test_a_plateau_needs_both_figures_to_be_flat(losses, errors, converged):
    assert has_converged(list(map(Check, losses, errors)), 0.02) == converged


def test_a_stage_ends_by_its_held_out_rows_and_a_resumed_one_ends_alike(build, interrupt):
    def planner(folder, **extras):
        trainer = build("planner", rows=ROWS[1::2], folder=folder, max_steps=-1, save_steps=10, extras=extras)
        # Nothing that it learns helps with these.
        trainer.learn_from_held_out([row | {"completion": "no yes no"} for row in ROWS[::8]])
        return trainer

    whole = planner("whole")
    whole.train()
    end, checks = whole.state.global_step, [log["step"] for log in whole.state.log_history if LOSS in log]
    assert checks[-1] < end < whole.args.max_steps and whole.lr_scheduler.get_last_lr()[0] == 0
    with pytest.raises(KeyboardInterrupt):
        planner("resumed", callbacks=[interrupt(end - 15)]).train()
    (resumed := planner("resumed")).train(resume_from_checkpoint=True)
    assert resumed.state.global_step == end
    torch.testing.assert_close(resumed.model.planner.state_dict(), whole.model.planner.state_dict(), atol=0, rtol=0)


def test_planner_steps_0_trains_a_renderer_alone(model, latent_only, latent_only_folder):
    torch.testing.assert_close(latent_only.planner.state_dict(), model.planner.state_dict(), atol=0, rtol=0)
    assert model.renders_in_context and not latent_only.renders_in_context
    assert json.loads((latent_only_folder / "metrics.json").read_text())["exact_match"] > 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--planner_steps", "0"], "needs a trained planner"),
        (["--planner_steps", "0", "--flow_head", "true"], "would have no effect, since `planner_steps` is 0"),
        (["--renderer_context", "true", "--paper_noise", "0.01"], "--renderer_context false"),
    ],
)
def test_options_that_would_do_nothing_are_refused(rows_file, tmp_path, capsys, flags, message):
    assert vdlm_command.main(["train", "--dataset_name", rows_file, "--output_dir", str(tmp_path / "out"), *flags])
    assert message in capsys.readouterr().err


def test_a_latent_only_renderer_can_learn_to_read_its_context(build, latent_only, tmp_path):
    trainer = build("renderer", latent_only, max_steps=80, renderer_context=True)
    trainer.train()
    trainer.save_model()
    model = AutoModel.from_pretrained(tmp_path / "out")
    texts = model.generate([row["prompt"] for row in ROWS]).texts
    assert model.renders_in_context and sum(t == row["completion"] for t, row in zip(texts, ROWS, strict=True)) > 80


def test_a_pretrained_t5_reads_its_context_and_keeps_what_it_learnt(build, model, tmp_path):
    renderer = model.renderer
    for part in (renderer.hypothesizer.t5, renderer.tokenizer):
        part.save_pretrained(tmp_path / "t5")
    model.detach_renderer()
    prompts = [row["prompt"] for row in ROWS]
    trainer = build("renderer", model, max_steps=150, learning_rate=5e-3, renderer_backbone=str(tmp_path / "t5"))

    def right(model):
        return sum(text == row["completion"] for text, row in zip(model.generate(prompts).texts, ROWS, strict=True))

    before = right(model)
    trainer.train()
    trainer.save_model()
    loaded = AutoModel.from_pretrained(tmp_path / "out")
    assert isinstance(trainer.optimizer.optimizer, torch.optim.AdamW)
    assert loaded.tokenizer.decode([loaded.renderer.config.continuation_token_id]) == "."
    assert right(loaded) == right(model) > before + 30
