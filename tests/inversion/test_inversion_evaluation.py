"""`vdlm evaluate --task inversion` on stored vectors, with its sweep and its page."""

import json

import numpy as np
import pytest
import torch

import vdlm_command
from vdlm_hf import EncoderSearch
from vdlm_hf.evaluation.recovery import recovery, surviving_neighbours
from vdlm_hf.evaluation.run import evaluate


@pytest.fixture
def files(tmp_path, search, sentences):
    texts = [sentences[0].title(), "<b>", *sentences[2:]]
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    np.save(tmp_path / "vectors.npy", search.embed(texts).half().numpy())
    return {"data": tmp_path / "texts.jsonl", "embeddings": tmp_path / "vectors.npy"}


def test_a_sweep_with_its_page(ordered_encoder, files, tmp_path, capsys, monkeypatch):
    flags = [f"--{name}={path}" for name, path in files.items()] + ["--output_dir", str(tmp_path / "out")]
    flags += ["--limit", "5", "--max_encoder_calls", "200", "--noise_levels", "5,0.01", "--quantizations", "int8"]
    command = ["evaluate", "--task", "inversion", "--encoder", ordered_encoder, *flags]
    assert vdlm_command.main(command) == 0
    results = json.loads(capsys.readouterr().out)
    stored, slight, strong, int8 = results["sweep"]
    assert [entry["setting"] for entry in results["sweep"]] == ["as stored", "noise 0.01", "noise 5", "int8"]
    assert results["score"] == stored["recovered"] >= 0.8 and results["rows"] == 5
    assert min(slight["recovered"], int8["recovered"]) >= 0.8 and strong["recovered"] == 0
    assert min(entry["neighbours_kept"] for entry in (stored, slight, int8)) > 0.9 > 0.4 > strong["neighbours_kept"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "only what this search could not do" in results["note"] and results["note"] in page
    assert page.count("<rect") == 12 and "&lt;b&gt;" in page and "<b>" not in page

    monkeypatch.setattr(EncoderSearch, "invert", lambda *args, **kwargs: pytest.fail("A rerun searched again."))
    assert vdlm_command.main(command) == 0 and json.loads(capsys.readouterr().out) == results


def test_a_model_is_scored_on_an_embedding_column(latent_only, tmp_path):
    texts = ["The answer is red.", "It is a hat."]
    # Swapped, so that the score shows which vectors were inverted.
    vectors = latent_only.encoder(texts[::-1], project=False).tolist()
    rows = [{"text": text, "embedding": vector} for text, vector in zip(texts, vectors, strict=True)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    evaluation = evaluate(latent_only, "inversion", tmp_path / "rows.jsonl")
    assert [row["text"] for row in evaluation.predictions] == texts[::-1] and evaluation.score == 0


def test_a_prefix_that_is_not_named_does_not_hide_the_texts(ordered_encoder, search, sentences, files):
    texts = [json.loads(line)["text"] for line in files["data"].read_text().splitlines()]
    np.save(files["embeddings"], search.embed([f"no {text}" for text in texts]).numpy())
    evaluation = evaluate(task="inversion", encoder=ordered_encoder, limit=1, **files)
    assert evaluation.score == 1 and evaluation.predictions[0]["text"] == f"no {sentences[0]}"
    assert evaluation.results["sweep"][0]["cosine_to_clean"] < 0.999


def test_vectors_of_other_texts_are_refused_and_not_scored_as_safe(ordered_encoder, files):
    vectors = np.load(files["embeddings"])
    for wrong, message in ((np.roll(vectors, 1, 0), "hardly nearer"), (vectors[1:], "95 vectors for the 96 rows")):
        np.save(files["embeddings"], wrong)
        with pytest.raises(ValueError, match=message):
            evaluate(task="inversion", encoder=ordered_encoder, **files)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "file", "sweep": True}, "for the task `inversion`"),
        ({"sweep": True}, "either a model, or --encoder"),
        ({"noise_levels": "0.1;0.2"}, "numbers of at least 0"),
        ({"quantizations": ["int4"]}, "Unknown quantization"),
        ({"encoder": "any", "num_steps": 2}, "Unknown generation option"),
    ],
)
def test_bad_options(files, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"task": "inversion"} | files | options)


def test_recovery_is_by_the_encoders_tokens(search):
    assert recovery(search.encoder, ["Red hat.", "red hat", "a b"], ["red  hat .", "hat red", "a c"]) == (
        [True, False, False],
        [1, 1, 0.5],
    )


def test_neighbours_that_survive():
    def on_a_circle(*angles):
        return torch.stack([torch.tensor(angles).cos(), torch.tensor(angles).sin()], 1)

    # The last row moves beside the first, which costs all but the second row their nearest neighbour.
    assert surviving_neighbours(on_a_circle(0, 0.3, 1, 1.2), on_a_circle(0, 0.3, 1, -0.1)) == 0.25
