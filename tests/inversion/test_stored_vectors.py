"""Vectors as people store them: files, and sentence-transformers' precisions."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from safetensors.numpy import save_file

from vdlm_hf.data.vectors import read_vectors
from vdlm_hf.models.inversion.quantization import as_stored, quantize
from vdlm_hf.models.inversion.targets import Moments, stored_targets

ROWS = np.array([[0.5, -1.25, 3.0], [1e-3, 2.0, -4.0]])


@pytest.fixture(scope="module")
def quantize_embeddings():
    return pytest.importorskip("sentence_transformers").quantize_embeddings


@pytest.fixture(scope="module")
def embeddings(search, sentences):
    return search.embed(sentences).numpy()


@pytest.mark.parametrize("precision", ["int8", "binary"])
def test_quantisation_is_that_of_sentence_transformers(quantize_embeddings, embeddings, precision):
    assert np.array_equal(quantize(torch.tensor(embeddings), precision), quantize_embeddings(embeddings, precision))


@pytest.mark.parametrize("precision", ["int8", "uint8", "binary", "ubinary"])
def test_a_quantised_row_matches_its_own_text_alone(quantize_embeddings, search, embeddings, precision):
    # Some of the other rows lie outside these ranges, and are clipped.
    ranges = embeddings[:20] if "int8" in precision else None
    codes = quantize_embeddings(embeddings, precision, calibration_embeddings=ranges)
    for stored in (codes, codes.tolist(), codes.astype(np.float32)):
        targets, own = stored_targets(stored, search.encoder, ranges), torch.tensor(embeddings)
        assert targets.matches(range(96), own).all() and not targets.matches(range(96), own.roll(1, 0)).any()


def test_int8_rounded_toward_zero_matches_too(search, embeddings):
    low, high = embeddings.min(0), embeddings.max(0)
    codes = ((embeddings - low) / ((high - low) / 255) - 128).astype(np.int8)
    assert stored_targets(codes, search.encoder, [low, high]).matches(range(96), torch.tensor(embeddings)).all()


def test_int8_is_inverted_with_its_ranges_or_without(quantize_embeddings, search):
    rng = random.Random(0)
    sentences = [
        " ".join(rng.sample([*tiny.COLOURS, *tiny.THINGS, "ava", "ben", "sees", "too"], 2)) for _ in range(24)
    ]
    embeddings = search.embed(sentences).numpy()
    codes = quantize_embeddings(embeddings, "int8", calibration_embeddings=embeddings)
    for count, ranges in ((3, embeddings), (24, None)):
        output = search.invert(codes[:count], ranges=ranges, max_encoder_calls=400)
        assert (output.texts, output.exact) == (sentences[:count], [True] * count)
    with pytest.raises(ValueError, match=r"16 distinct rows.*`ranges`"):
        search.invert(codes[:3])


def test_estimated_ranges_do_not_make_wrong_texts_match(search, embeddings):
    own = torch.tensor(embeddings[:16])
    targets = stored_targets(quantize(own, "int8"), search.encoder, None)
    for _ in range(30):
        targets.learn(range(16), own.roll(1, 0))
    assert not targets.matches(range(16), own.roll(1, 0)).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_matched_exactly(search, sentences, dtype):
    output = search.invert(search.embed(sentences[:2]).to(dtype))
    assert (output.texts, output.exact) == (sentences[:2], [True, True])


def test_sign_bits_give_away_the_words(search, sentences):
    texts = search.invert(quantize(search.embed(sentences[:4]), "binary"), max_encoder_calls=150).texts
    assert sum(word in text.split() for text, own in zip(texts, sentences, strict=False) for word in own.split()) >= 10


def test_a_sign_is_restored_to_its_conditional_mean():
    draws = 0.3 + 2 * torch.randn(400_000, generator=torch.Generator().manual_seed(0))
    restored = Moments(torch.tensor(0.3), torch.tensor(2.0)).given_signs(torch.tensor([True, False]))
    assert restored.tolist() == pytest.approx(
        [float(draws[side].mean()) for side in (draws > 0, draws <= 0)], abs=0.02
    )


def test_noise_has_the_stated_length(embeddings):
    clean = torch.tensor(embeddings)
    lengths = (as_stored(clean, 0.2, None)[0] - clean).norm(dim=1) / clean.norm(dim=1)
    assert float(lengths.mean()) == pytest.approx(0.2, rel=0.03)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


WRITERS = {
    "rows.npy": lambda path: np.save(path, ROWS.astype(">f4")),
    "rows.safetensors": lambda path: save_file({"any": ROWS}, path),
    "rows.parquet": lambda path: pq.write_table(pa.table({"id": [1, 2], "vector": ROWS.tolist()}), path),
    "fixed.parquet": lambda path: pq.write_table(
        pa.table({"embedding": pa.FixedSizeListArray.from_arrays(ROWS.flatten().astype(np.float32), 3)}), path
    ),
    "rows.jsonl": lambda path: path.write_text(lines({"ids": [1], "Embedding": row} for row in ROWS.tolist())),
    "bare.jsonl": lambda path: path.write_text("\ufeff" + lines(ROWS.tolist()) + "\n", "utf-8", newline="\r\n"),
    "bare.jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines(ROWS.tolist()).encode())),
    "rows.json": lambda path: path.write_text(json.dumps(ROWS.tolist(), indent=1)),
    "rows.csv": lambda path: path.write_text("id,embedding\n" + "".join(f'1,"{row}"\n' for row in ROWS.tolist())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.testing.assert_allclose(read_vectors(tmp_path / name), ROWS, rtol=1e-6)


def test_parquet_keeps_the_type(tmp_path):
    pq.write_table(pa.table({"embedding": pa.array([[1, 2]], pa.list_(pa.uint8()))}), tmp_path / "rows.parquet")
    assert read_vectors(tmp_path / "rows.parquet").dtype == np.uint8


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1.5, 2]\n[1.5]\n", "Row 2 .* has 1 numbers"),
        ("[1.5, 2]\n[1.5, \n", "Row 2 .* not a list"),
        ("[null, 2]\n[1.5, 2]\n", "Row 1 .* not a list"),
        (lines([{"embedding": [1.5]}, {"id": 2}]), "Row 2 .* is 'None'"),
        (lines([{"embedding": [1.5, None]}]), "Row 1 .* not a list"),
        (lines([{"a": [1.5], "b": [2.5]}]), "--column: a, b"),
        ("[" * 100_000 + "1", "nests lists"),
    ],
    ids=range(7),
)
def test_bad_json(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_vectors(tmp_path / "rows.jsonl")


def test_a_npy_header_that_promises_terabytes(tmp_path):
    with (tmp_path / "rows.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**10, 384)})
    with pytest.raises(ValueError, match="Cannot read"):
        read_vectors(tmp_path / "rows.npy")
