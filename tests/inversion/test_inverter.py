"""`vdlm train --model_type vec2text_corrector`, and the search as the last stage of its `invert`."""

import json

import pytest
import tiny
import torch
from transformers import AutoModel, pipeline

import vdlm_command
from vdlm_hf import RendererTrainer, RendererTrainingArguments
from vdlm_hf.models.draws import RowDraws
from vdlm_hf.models.inversion.quantization import quantize
from vdlm_hf.models.inversion.search import Searcher
from vdlm_hf.models.inversion.targets import stored_targets
from vdlm_hf.models.vec2text import last_stage

ROWS = [f"{n} has a {c} {t}. It is {c}." for n in tiny.NAMES for c in tiny.COLOURS for t in tiny.THINGS]
UNLIKE = ["Ava has a red cup. It is blue.", "what colour"]


def train(folder, rows, encoder, **settings):
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = {"model_type": "vec2text_corrector", "dataset_name": data, "output_dir": folder / "run", "encoder": encoder}
    return vdlm_command.main(["train", *tiny.as_flags(run, tiny.RENDERER, tiny.QUIET, settings)])


def trainer_for(rows, encoder, folder, **settings):
    args = RendererTrainingArguments(output_dir=folder, encoder=encoder, **tiny.RENDERER, **tiny.QUIET, **settings)
    return RendererTrainer(None, args, rows)


@pytest.fixture(scope="module")
def run(tmp_path_factory, ordered_encoder):
    folder = tmp_path_factory.mktemp("inverter")
    assert train(folder, [{"text": text} for text in ROWS], ordered_encoder, max_steps=300, spliced_spans=0) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def inverter(run):
    return AutoModel.from_pretrained(run)


def test_rows_of_two_sentences_are_learnt_whole(run):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["recovered"] == 1 and metrics["recovered_without_search"] > 0.3


def test_a_whitened_inverter_takes_the_encoders_vectors_and_its_own_latents(inverter, search):
    raw, latents = search.embed(ROWS[:8]), inverter.embed(ROWS[:8])
    assert inverter.encoder.config.latent_size == 128 and not torch.allclose(raw, latents)
    for vectors in (raw, latents):
        output = inverter.invert(vectors)
        assert [text.lower() for text in output.texts] == [text.lower() for text in ROWS[:8]] and all(output.exact)
        assert torch.cosine_similarity(output.embeddings, vectors).min() > 0.9999
    greedy = inverter.invert(latents, max_encoder_calls=0).texts
    assert inverter.invert(raw, embedder=search.embed).texts == greedy
    assert [row["text"] for row in pipeline("embedding-inversion", model=inverter)(raw, max_encoder_calls=0)] == greedy


def test_it_takes_quantised_vectors(inverter, search):
    output = inverter.invert(quantize(search.embed(ROWS), "int8")[::4], max_encoder_calls=300)
    assert sum(a.lower() == b.lower() for a, b in zip(output.texts, ROWS[::4], strict=True)) >= 22


def test_the_search_finishes_what_the_corrector_cannot_write(inverter, search):
    vectors = search.embed(UNLIKE)
    before, after = inverter.invert(vectors, max_encoder_calls=0), inverter.invert(vectors, output_trace=True)
    assert (before.exact, before.encoder_calls, after.exact) == ([False] * 2, [0] * 2, [True] * 2)
    assert after.texts == UNLIKE == [trace[-1].text for trace in after.trace]


def test_no_search_runs_unasked_where_it_would_cost_much(inverter, latent_only, search, monkeypatch):
    monkeypatch.setattr(Searcher, "run", lambda *args: pytest.fail("The search ran."))
    vectors = search.embed(UNLIKE)
    assert inverter.invert(vectors, embedder=search.embed).exact == [False] * 2
    with pytest.raises(ValueError, match="own local encoder"):
        inverter.invert(vectors, embedder=search.embed, max_encoder_calls=100)
    output = latent_only.generate(["What colour is it?"])
    assert latent_only.render(["What colour is it?"], output.latents + 1, output.span_mask)[0]
    monkeypatch.setattr(last_stage, "MOST_CPU_WORK", 1)
    assert inverter.invert(vectors).encoder_calls == [0, 0]


def test_a_hypothesis_that_reaches_the_length_limit_says_so(inverter, search, monkeypatch):
    vectors = search.embed(ROWS[:1])
    assert inverter.invert(vectors, max_encoder_calls=0).truncated == [False]
    monkeypatch.setattr(inverter.config, "max_text_tokens", 3)
    assert inverter.invert(vectors, max_encoder_calls=0).truncated == [True]


def test_a_model_without_a_corrector_makes_no_corrections(model):
    vectors, settings = model.renderer.embed("Flo is no cup."), {"max_encoder_calls": 0, "output_trace": True}
    assert model.renderer.invert(vectors, num_steps=3, **settings).trace == (
        model.renderer.invert(vectors, num_steps=0, **settings).trace
    )


def test_an_embedding_column_is_what_the_trainer_learns_from(ordered_encoder, search, tmp_path):
    stored = search.embed(ROWS) + 0.01 * torch.randn(96, 128, generator=torch.Generator().manual_seed(0))
    rows = [{"text": text, "embedding": vector} for text, vector in zip(ROWS, stored.tolist(), strict=True)]
    trainer = trainer_for(rows, ordered_encoder, tmp_path)
    batch = trainer.train_dataset.collate([0, 95])
    torch.testing.assert_close(batch["embeddings"], stored[[0, 95]])
    assert trainer.model.tokenizer.decode(batch["labels"][1].clamp(min=0), skip_special_tokens=True) == ROWS[95]


def test_the_recipe_trains_and_scores_on_an_int8_column(ordered_encoder, search, tmp_path):
    codes = quantize(search.embed(ROWS), "int8").tolist()
    rows = [{"text": text, "embedding": row} for text, row in zip(ROWS, codes, strict=True)]
    assert train(tmp_path, rows, ordered_encoder, max_steps=150, max_encoder_calls=100) == 0
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["token_f1"] > 0.9
    assert AutoModel.from_pretrained(tmp_path / "run").generation_config.max_encoder_calls == 100


def test_an_embedding_column_that_cannot_be_used_is_refused(ordered_encoder, search, model, tmp_path):
    vectors = search.embed(ROWS)[torch.randperm(96, generator=torch.Generator().manual_seed(0))].tolist()
    rows = [{"text": text, "embedding": vector} for text, vector in zip(ROWS, vectors, strict=True)]
    with pytest.raises(ValueError, match="hardly nearer to their own texts"):
        trainer_for(rows, ordered_encoder, tmp_path)
    with pytest.raises(ValueError, match="--model_type vec2text_corrector"):
        RendererTrainer(model, RendererTrainingArguments(output_dir=tmp_path), rows)


def test_training_sees_what_storage_does(ordered_encoder, tmp_path):
    def targets(**settings):
        trainer = trainer_for([{"text": text} for text in ROWS], ordered_encoder, tmp_path, noise_level=0, **settings)
        batch = trainer.train_dataset.collate(list(range(24)))
        return trainer._noisy_targets(batch, False, RowDraws(0, batch["visits"])), batch["embeddings"], trainer.model

    noisy, clean, _ = targets(embedding_noise=0.3)
    assert float(((noisy - clean).norm(dim=1) / clean.norm(dim=1)).mean()) == pytest.approx(0.3, rel=0.1)
    signs, clean, model = targets(quantization="binary")
    torch.testing.assert_close(signs, stored_targets(quantize(clean, "binary"), model.encoder, None).vectors)
    rounded, clean, _ = targets(quantization="int8")
    assert 0 < (rounded - clean).abs().max() < (clean.max() - clean.min()) / 255


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("red hat. " * 20, {}, "Cut the texts as they were cut"),
        ("red hat.", {"max_span_chars": 20}, "rows are not split"),
        ("red hat.", {"quantization": "int4"}, "Unknown quantization"),
    ],
)
def test_what_the_recipe_refuses(ordered_encoder, tmp_path, capsys, text, settings, message):
    assert train(tmp_path, [{"text": own} for own in (*ROWS, text)], ordered_encoder, **settings) != 0
    assert message in capsys.readouterr().err
