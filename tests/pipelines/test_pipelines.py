import subprocess
import sys

import pytest
import tiny
from datasets import Dataset
from tiny_diffusion import PROMPT, masked_model, with_random_adapter
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

import vdlm_hf.pipelines  # noqa: F401

PROMPTS = [row["prompt"] for row in tiny.colour_rows()[::14]]
SPANS = ["Ava sees the cup.", "The answer is red.", "It is a hat."]


def test_importing_the_package_is_enough(trained_folder, model):
    script = f"""
import vdlm_hf
from transformers import pipeline
generate = pipeline("diffusion-generation", model={str(trained_folder)!r})
assert generate.model.uploader
print(generate({PROMPT!r})[0]["generated_text"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == model.generate(PROMPT).texts[0] + "\n", done.stderr


def test_every_kind_of_input_gives_what_generate_gives(trained_folder, model):
    generate, output = pipeline("diffusion-generation", model=trained_folder), model.generate(PROMPTS)
    expected = [
        [{"generated_text": text, "steps": steps, "score": pytest.approx(score, abs=1e-4)}]
        for text, steps, score in zip(output.texts, output.steps, output.scores.tolist(), strict=True)
    ]
    rows = Dataset.from_dict({"prompt": PROMPTS})
    assert generate(PROMPTS[0]) == expected[0]
    assert generate(PROMPTS, batch_size=3) == expected
    assert generate([]) == []
    for inputs in (rows, rows["prompt"], rows.to_iterable_dataset(), KeyDataset(rows, "prompt"), iter(PROMPTS)):
        assert list(generate(inputs, batch_size=4)) == expected
    assert list(generate(rows.rename_column("prompt", "question"), column="question")) == expected


def test_a_stream_is_read_one_batch_at_a_time(model):
    prompts = iter(PROMPTS)
    next(pipeline("diffusion-generation", model=model, batch_size=3)(prompts))
    assert list(prompts) == PROMPTS[3:]


def test_options_of_a_call_override_those_of_the_pipeline():
    model = masked_model()
    generate = pipeline("diffusion-generation", model=model, max_new_tokens=6, num_steps=2, seed=1)
    expected = model.generate(["ava", "ben"], max_new_tokens=6, num_steps=2, seed=5, num_return_sequences=2).texts
    results = generate(["ava", "ben"], seed=5, num_return_sequences=2)
    assert [[sample["generated_text"] for sample in samples] for samples in results] == [expected[:2], expected[2:]]
    first, second = generate(["ava", "ava"], batch_size=1, temperature=10.0)
    assert first != second


def test_infilling_keeps_the_given_tokens():
    results = pipeline("text-infilling", model=masked_model())(["ava has a [MASK] hat", "ben [MASK] too"], seed=0)
    first, second = (samples[0]["generated_text"] for samples in results)
    assert first.startswith("ava has a") and first.endswith("hat")
    assert second.startswith("ben") and second.endswith("too")
    assert "[MASK]" not in first + second


def test_infilling_keeps_the_given_spans(model):
    rows = [{"prompt": PROMPT, "steps": ["Ben sees the box.", None]}, {"prompt": PROMPT, "steps": [None, None, "No."]}]
    results = pipeline("text-infilling", model=model)(Dataset.from_list(rows))
    expected = model.generate([PROMPT, PROMPT], fixed_spans=[row["steps"] for row in rows]).steps
    assert [samples[0]["steps"] for samples in results] == expected
    assert (expected[0][0], expected[1][2]) == ("Ben sees the box.", "No.")


def test_inversion_takes_tensors_arrays_lists_and_rows(model):
    embeddings = model.renderer.embed(SPANS)
    output, invert = model.renderer.invert(embeddings), pipeline("embedding-inversion", model=model.renderer)
    rows = Dataset.from_dict({"embedding": embeddings.tolist()})
    for inputs in (embeddings, embeddings.cpu().numpy(), embeddings.tolist(), list(embeddings), rows):
        results = list(invert(inputs, batch_size=2))
        assert [result["text"] for result in results] == output.texts
        assert [result["cosine"] for result in results] == pytest.approx(output.cosines.tolist(), abs=1e-4)
    for one in (embeddings[1], embeddings[1].tolist(), rows[1]):
        assert pipeline("embedding-inversion", model=model)(one)["text"] == output.texts[1]


def test_an_adapter_runs_in_memory_and_from_its_folder(model, tmp_path):
    adapted = with_random_adapter(model)
    adapted.save_pretrained(tmp_path)
    for source in (adapted, tmp_path):
        results = pipeline("diffusion-generation", model=source)(PROMPTS)
        assert [samples[0]["generated_text"] for samples in results] == adapted.generate(PROMPTS).texts


def test_a_saved_pipeline_needs_no_trust(model, tmp_path):
    generate = pipeline("diffusion-generation", model=model)
    generate.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.py")] == ["load_vdlm_hf.py"]
    assert pipeline("diffusion-generation", model=tmp_path, trust_remote_code=False)(PROMPT) == generate(PROMPT)


@pytest.mark.parametrize(
    ("task", "inputs", "options", "message"),
    [
        ("diffusion-generation", PROMPT, {"num_stepz": 2}, "num_stepz"),
        ("diffusion-generation", PROMPT, {"batch_size": 0}, "batch_size"),
        ("diffusion-generation", {"question": PROMPT}, {}, "no `prompt`"),
        ("diffusion-generation", None, {}, "must be strings"),
        ("text-infilling", PROMPT, {}, "fills spans"),
        ("embedding-inversion", [0.1, 0.2], {}, "embeddings of size 48"),
        ("embedding-inversion", "text", {}, "embedding of 48 numbers"),
    ],
)
def test_bad_input_is_named(model, task, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        pipeline(task, model=model)(inputs, **options)


def test_a_masked_model_needs_a_blank_and_cannot_invert():
    with pytest.raises(ValueError, match="no blank"):
        pipeline("text-infilling", model=masked_model())("ava has a hat")
    with pytest.raises(ValueError, match="needs a Vec2TextCorrector"):
        pipeline("embedding-inversion", model=masked_model())


def test_a_trace_is_returned_if_asked_for(model):
    (sample,) = pipeline("diffusion-generation", model=model)(PROMPT, output_trace=True)
    assert sorted(commitment["text"] for commitment in sample["trace"]) == sorted(sample["steps"])
    result = pipeline("embedding-inversion", model=model)(model.renderer.embed(SPANS)[0], output_trace=True)
    assert result["text"] in [hypothesis["text"] for hypothesis in result["trace"]]
    masked, options = masked_model(), {"max_new_tokens": 4, "seed": 0, "return_trace": True}
    results = pipeline("diffusion-generation", model=masked)(["ava", "ben"], **options)
    assert results[1][0]["trace"] == masked.generate(["ava", "ben"], **options).trace[:, 1].tolist()


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"tokenizer": tiny.tiny_tokenizer()}, {"render": False}])
def test_a_keyword_without_effect_is_refused(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pipeline("diffusion-generation", model=model, **options)(PROMPT)


def test_a_folder_says_its_own_task(trained_folder, model, tmp_path):
    assert pipeline(model=trained_folder)(PROMPT)[0]["generated_text"].endswith(model.generate(PROMPT).texts[0])
    model.renderer.save_pretrained(tmp_path)
    assert pipeline(model=tmp_path).task == "embedding-inversion"
