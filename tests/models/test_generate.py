import subprocess
import sys

import pytest
import tiny
import torch
from transformers import AutoModel, AutoTokenizer

from vdlm_hf import VDLMForLatentDiffusion

ROWS = tiny.colour_rows()[::7]
PROMPTS = [row["prompt"] for row in ROWS]
HAT = "Ben has a red hat. What colour is it?"


def test_texts_restore_spans_and_indentation(model):
    output = model.generate(PROMPTS)
    assert output.texts == [row["completion"] for row in ROWS]
    assert output.steps == [[line.strip() for line in row["completion"].split("\n")] for row in ROWS]
    assert output.span_mask.sum(1).tolist() == [len(steps) for steps in output.steps]
    assert not output.latents[~output.span_mask].any()


@pytest.mark.parametrize(
    "settings",
    [{"order": "left_to_right"}, {"order": "random"}, {"num_steps": 1}, {"num_revisions": 2}, {"anchor": False}],
)
def test_every_sampler_solves_the_task(model, settings):
    assert model.generate(PROMPTS, **settings).texts == [row["completion"] for row in ROWS]


@pytest.mark.parametrize("settings", [{}, {"order": "random", "seed": 3, "num_revisions": 1, "num_steps": 2}])
def test_a_row_does_not_depend_on_its_batch(model, settings):
    prompts = [*PROMPTS[:4], "", "no " * 70, "a pink box"]
    together = model.generate(prompts, anchor=False, **settings)
    for index, prompt in enumerate(prompts):
        alone = model.generate(prompt, anchor=False, **settings)
        assert alone.texts == [together.texts[index]]
        torch.testing.assert_close(alone.latents[0], together.latents[index], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_ids_give_the_same_plan_as_strings(model, trained_folder, side):
    prompts = [HAT, "", "yes " * 50]
    inputs = AutoTokenizer.from_pretrained(trained_folder, padding_side=side)(
        prompts, padding=True, return_tensors="pt"
    )
    expected = model.generate(prompts, render=False).latents
    assert torch.equal(model.generate(**inputs, render=False).latents, expected)
    assert torch.equal(model.generate(inputs, render=False).latents, expected)
    assert torch.equal(model.generate(inputs.input_ids, render=False).latents, expected)


def test_an_empty_batch(model):
    output = model.generate([])
    assert (output.texts, output.steps, len(output.latents)) == ([], [], 0)


def test_anchoring_feeds_back_the_rendered_text(model):
    output = model.generate(HAT)
    torch.testing.assert_close(output.latents[0], model.renderer.embed(output.steps[0]), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(model.generate(HAT, anchor=False).latents, output.latents, atol=1e-2)


def test_fixed_spans_are_kept_and_a_list_fixes_the_length(model):
    output = model.generate([HAT, HAT, HAT], fixed_spans=[{1: "Kept as {it} is"}, [None], None], num_revisions=1)
    assert output.steps[0] == ["Ben sees the hat.", "Kept as {it} is", "The answer is red."]
    assert [len(steps) for steps in output.steps] == [3, 1, 3]
    assert model.generate(HAT, fixed_spans=["one", "two"]).steps == [["one", "two"]]
    assert len(model.generate(PROMPTS[0], fixed_spans=[None] * 3).steps[0]) == 3


def test_the_trace_follows_the_order_and_the_revisions(model):
    output = model.generate(HAT, order="left_to_right", num_revisions=1, output_trace=True)
    first, revised = output.trace[0][:3], output.trace[0][3:]
    assert [(c.step, c.slot, c.text) for c in first] == [(i, i, text) for i, text in enumerate(output.steps[0])]
    assert [(c.revision, c.slot) for c in revised] == [(1, min(first, key=lambda c: c.confidence).slot)]
    assert all(c.text == max(c.hypotheses, key=lambda h: h.cosine).text for c in first)


def test_the_seed_fixes_the_random_order(model):
    def orders(seed):
        trace = model.generate(PROMPTS, order="random", seed=seed, render=False, output_trace=True).trace
        return [[commitment.slot for commitment in row] for row in trace]

    assert orders(1) == orders(1) != orders(2)


def test_prompt_keys_are_computed_once(model):
    calls = []
    model.planner.prompt_memories[0].k_proj.register_forward_hook(lambda *_: calls.append(1))
    model.generate(PROMPTS, num_revisions=2)
    assert len(calls) == 1


def test_every_window_of_a_long_prompt_is_read(model):
    latents = model.generate(["no " * 80 + "red", "no " * 80 + "blue"], render=False).latents
    assert not torch.allclose(latents[0], latents[1], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "no " * 5000}, "limit of 4096 tokens"),
        ({"prompts": [None]}, "must be strings"),
        ({"input_ids": torch.tensor([[10**6]])}, "this model's tokenizer"),
        ({"prompts": HAT, "num_step": 2}, "Unknown generation option num_step"),
        ({"prompts": HAT, "num_steps": 0}, "at least 1"),
        ({"prompts": HAT, "order": "best"}, "Unknown order"),
        ({"prompts": HAT, "fixed_spans": {9: "x"}}, "slots are 0 to 2"),
        ({"prompts": [HAT], "fixed_spans": [None, None]}, "one entry for each"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**arguments)


def test_a_planner_without_a_renderer_gives_latents_on_request(model):
    bare = VDLMForLatentDiffusion.from_encoder(model.encoder, hidden_size=32, num_attention_heads=2, num_slots=2)
    with pytest.raises(ValueError, match="no renderer"):
        bare.generate(HAT)
    assert bare.generate(HAT, render=False).latents.shape == (1, 2, 24)


def test_generation_settings_are_saved(model, tmp_path):
    model.generation_config.order, model.generation_config.num_revisions = "random", 2
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path).generation_config
    assert (loaded.order, loaded.num_revisions) == ("random", 2)


def test_a_new_offline_process_gives_the_same_texts_with_no_training_library(model, trained_folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = (
        "import sys, vdlm_hf; from transformers import AutoModel;"
        "print(AutoModel.from_pretrained(sys.argv[1]).generate(sys.argv[2:]).texts);"
        "print({'trl', 'datasets', 'evaluate'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, trained_folder, *PROMPTS], text=True)
    assert printed.splitlines() == [str(model.generate(PROMPTS).texts), "set()"]
