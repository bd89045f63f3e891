"""Data that the encoder cannot tell apart is learnt by the default renderer, or refused before training."""

import pytest
import tiny
import torch

PAIRS = [("✅", "❌"), ("猫", "狗"), ("5 mW", "5 MW")]


def in_prompts(pair, texts=("It is red.", "It is blue.")):
    return [
        {"prompt": f"{name} has a {thing}: {sign}", "completion": text}
        for name in tiny.NAMES
        for thing in tiny.THINGS
        for sign, text in zip(pair, texts, strict=True)
    ]


def in_completions(pair):
    return in_prompts(("yes", "no"), [f"It is {sign}" for sign in pair])


@pytest.mark.parametrize("rows_with", [in_prompts, in_completions])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_renderer_of_latents_alone_is_refused(build, rows_with, pair):
    planner = build("planner", rows=rows_with(pair)).model
    with pytest.raises(ValueError, match=f"{pair[0]}.*{pair[1]}.*24 of 48 rows.*--renderer_context true"):
        build("renderer", planner, rows_with(pair), renderer_context=False)


def test_unknown_characters_are_found_where_no_two_spans_are_alike(build):
    rows = [{"prompt": f"{number}", "completion": f"It is {number} {'✅❌'[number % 2]}"} for number in range(20)]
    with pytest.raises(ValueError, match="10 of 20 rows"):
        build("renderer", build("planner", rows=rows).model, rows, renderer_context=False)


def test_a_rare_slip_of_case_is_no_obstacle(build, latent_only):
    rows = tiny.colour_rows()
    rows.append(rows[0] | {"completion": rows[0]["completion"].lower()})
    assert not build("renderer", latent_only, rows).model.reads_context


def test_the_default_renderer_learns_what_the_encoder_cannot_see(build):
    rows = in_prompts(PAIRS[0]) + in_completions(PAIRS[1])
    planner = build("planner", rows=rows, max_steps=20)
    planner.train()
    build("renderer", planner.model, rows, max_steps=200, **tiny.RENDERER).train()
    assert planner.model.generate([row["prompt"] for row in rows]).texts == [row["completion"] for row in rows]


def test_a_length_that_depends_on_what_the_planner_cannot_see_is_refused(build):
    with pytest.raises(ValueError, match="differ in their lines"):
        build("planner", rows=in_prompts(PAIRS[0], ("It is red.", "It is blue.\nIt is a hat.")))


def test_a_space_that_was_fitted_to_two_spans_makes_room_for_new_ones_and_keeps_the_old(build):
    few, old = in_prompts(("yes", "no")), ["It is red.", "It is blue."]
    start = build("planner", rows=few, latent_size=8).model
    encoder, before, first = start.encoder, start.encoder(old), start.encoder.config.fingerprint
    build("planner", start, few)
    assert encoder.config.fingerprint == first
    build("planner", start)
    spans = list({line.strip() for row in tiny.colour_rows() for line in row["completion"].splitlines()})
    torch.testing.assert_close(encoder(old), before, atol=1e-3, rtol=0)
    assert encoder.config.fingerprint != first
    # Whitened: the new spans use every new direction alike.
    torch.testing.assert_close(encoder(spans)[:, 1:].square().mean(0).cpu(), torch.ones(7), atol=1e-2, rtol=0)
