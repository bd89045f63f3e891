"""`invert` and `vdlm invert`, on the golden pair."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from vdlm_hf.cli.invert import main
from vdlm_hf.models.encoder import packing
from vdlm_hf.models.hardware import has_fast_bf16


def test_the_closest_hypothesis_is_kept(corrector, golden, targets):
    output = corrector.invert(targets, num_steps=5)
    cosines, steps = golden.tensors["greedy_cosine"].max(0)
    assert output.texts == [golden.greedy_steps[step][row] for row, step in enumerate(steps)]
    assert output.texts != golden.greedy_steps[5]
    torch.testing.assert_close(output.cosines.cpu(), cosines, atol=1e-5, rtol=0)
    torch.testing.assert_close(output.embeddings, corrector.embed(output.texts), atol=1e-5, rtol=0)
    assert output.trace is None


def test_a_row_stops_at_an_exact_match_or_a_repeat(corrector, golden, targets):
    traces = corrector.invert(targets, num_steps=5, output_trace=True).trace
    for row, trace in enumerate(traces):
        texts, cosines = [step[row] for step in golden.greedy_steps], golden.tensors["greedy_cosine"][:, row]
        last = next((i for i, text in enumerate(texts) if text in texts[:i] or cosines[i] > 1 - 1e-6), 5)
        assert [hypothesis.text for hypothesis in trace] == texts[: last + 1]
        assert [hypothesis.cosine for hypothesis in trace] == pytest.approx(cosines[: last + 1].tolist(), abs=1e-5)
    assert len({len(trace) for trace in traces}) > 2


def test_zero_steps_run_the_hypothesizer_alone(corrector, golden, targets):
    greedy, beam = (corrector.invert(targets, num_steps=0, sequence_beam_width=width) for width in (1, 4))
    assert greedy.texts == golden.greedy_steps[0]
    assert beam.cosines.mean() > greedy.cosines.mean()


def test_a_beam_recovers_more_texts(corrector, golden, targets):
    greedy, beam = (corrector.invert(targets, sequence_beam_width=width).texts for width in (1, 4))
    assert set(greedy) & set(golden.texts) < set(beam) & set(golden.texts)


@pytest.mark.parametrize("width", [1, 3])
def test_rows_do_not_depend_on_their_batch(corrector, targets, width):
    def texts(rows, **options):
        return corrector.invert(rows, num_steps=3, sequence_beam_width=width, **options).texts

    together = texts(targets)
    assert texts(targets, batch_size=1) == texts(targets.flip(0), batch_size=4)[::-1] == together


def test_chunks_bound_what_is_corrected_at_once_and_no_work_is_repeated(corrector, targets):
    calls, projected = [], []

    def record(module, args):
        calls.append([(t[0].item(), *ids[ids > 0].tolist()) for t, ids in zip(args[0], args[2], strict=True)])

    with (
        corrector.corrector.register_forward_pre_hook(record),
        corrector.corrector.target.register_forward_pre_hook(lambda module, args: projected.append(len(args[0]))),
    ):
        texts = corrector.invert(targets.repeat(3, 1), sequence_beam_width=2, batch_size=4).texts
    assert texts == texts[:10] * 3
    assert max(map(len, calls)) <= 4
    assert set(Counter(job for call in calls for job in call).values()) == {1}
    assert sum(projected) <= 10


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.double(),
        lambda rows: rows.half(),
        lambda rows: rows.bfloat16(),
        lambda rows: rows.requires_grad_(),
        lambda rows: rows.numpy().astype(">f8"),
        lambda rows: rows.numpy().astype(np.longdouble),
        lambda rows: rows.flip(0).numpy()[::-1],
        lambda rows: rows.tolist(),
        list,
    ],
)
def test_any_float_container(corrector, golden, targets, convert):
    assert corrector.invert(convert(targets[:2]), num_steps=0).texts == golden.greedy_steps[0][:2]


def test_one_vector_and_none(corrector, golden, targets):
    assert corrector.invert(targets[0].numpy()).texts == golden.texts[:1]
    for nothing in ([], targets[:0], corrector.embed([])):
        output = corrector.invert(nothing, sequence_beam_width=2, output_trace=True)
        assert (output.texts, output.trace, output.cosines.shape, output.embeddings.shape) == ([], [], (0,), (0, 768))


def test_an_embedder_is_called_in_batches_and_once_for_each_text(corrector, targets):
    calls = []

    def embedder(texts):
        calls.append(texts)
        return corrector.embed(texts).tolist()

    options = {"sequence_beam_width": 2, "batch_size": 4}
    assert corrector.invert(targets, embedder=embedder, **options).texts == corrector.invert(targets, **options).texts
    assert max(map(len, calls)) == 4
    assert set(Counter(text for call in calls for text in call).values()) == {1}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows[:, :384], {}, r"size 768.*gtr-t5-base.*\(10, 384\)"),
        (lambda rows: rows[None], {}, r"\(1, 10, 768\)"),
        (lambda rows: rows.index_fill(0, torch.tensor(3), torch.nan), {}, "row 3 holds NaN"),
        (lambda rows: (rows * 1e5).long(), {}, "Give floats, int8"),
        (lambda rows: ["a text"], {}, "`embed` it first"),
        (torch.nn.functional.normalize, {}, "normalised to length 1.*mean pooling"),
        (lambda rows: rows * 12, {}, "row 0 has norm"),
        (lambda rows: rows.index_fill(0, torch.tensor(2), 0), {}, "row 2 has norm 0"),
        (torch.clone, {"num_steps": -1}, "num_steps"),
        (torch.clone, {"sequence_beam_width": -1}, "sequence_beam_width"),
        (torch.clone, {"sequence_beam_width": 100_000}, "over the limit"),
        (torch.clone, {"max_encoder_calls": 10**9}, "over the limit"),
        (torch.clone, {"generation_config": {"num_steps": 1}}, "must be an InversionConfig"),
        (torch.clone, {"precision": "int4"}, "Unknown precision"),
        (torch.clone, {"steps": 3}, "Unknown generation option steps"),
        (torch.clone, {"embedder": lambda texts: np.ones((len(texts), 5))}, "embedder outputs of size 768"),
        (torch.clone, {"embedder": lambda texts: np.ones((1, 768))}, "gave 1 vectors for 10 texts"),
    ],
)
def test_bad_input(corrector, targets, change, options, message):
    with pytest.raises(ValueError, match=message):
        corrector.invert(change(targets), **options)


def test_the_scale_check_can_be_turned_off(corrector, targets):
    assert len(corrector.invert(targets / 20, num_steps=0, check_scale=False).texts) == 10


def test_bf16_finds_the_same_texts_with_exact_cosines(corrector, golden, targets, monkeypatch):
    if not has_fast_bf16(corrector.device):
        pytest.skip("This device has no bf16 products.")
    monkeypatch.setattr(packing, "MIN_PACKED_WEIGHTS", 1)
    output = corrector.invert(targets, sequence_beam_width=4, precision="bfloat16")
    assert packing._PRODUCTS[corrector.corrector.t5.lm_head][1].dtype == torch.bfloat16
    assert sum(a == b for a, b in zip(output.texts, golden.texts, strict=True)) >= 7
    torch.testing.assert_close(
        output.cosines.cpu(), torch.cosine_similarity(corrector.embed(output.texts).cpu(), targets)
    )


@pytest.fixture(scope="module")
def saved(corrector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    corrector.save_pretrained(folder)
    return str(folder)


def test_the_command_prints_a_line_for_each_row(saved, golden, targets, tmp_path, capsys):
    np.save(tmp_path / "rows.npy", targets.double().numpy())
    main([saved, "--embeddings", str(tmp_path / "rows.npy"), "--num_steps", "0"])
    assert capsys.readouterr().out.splitlines() == golden.greedy_steps[0]


def test_the_command_gives_cosines_and_traces(saved, golden, capsys):
    path = str(golden.folder / "expected.safetensors")
    main([saved, "--embeddings", path, "--tensor", "embeddings", "--num_steps", "1", "--json"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["cosine"] for row in rows] == pytest.approx(golden.tensors["greedy_cosine"][:2].amax(0), abs=1e-5)
    assert [row["trace"][0]["text"] for row in rows] == golden.greedy_steps[0]


def test_the_command_refuses_bad_files(saved, targets, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    save_file({"a": targets, "b": targets.clone()}, tmp_path / "two.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"12345")
    (tmp_path / "empty.npy").touch()
    (tmp_path / "rows.pt").touch()
    messages = {
        "objects.npy": "Cannot read",
        "absent.npy": "Cannot read",
        "empty.npy": "Cannot read",
        "cut.safetensors": "Cannot read",
        "two.safetensors": "--tensor: a, b",
        "rows.pt": r"\.npy, \.safetensors, \.parquet",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            main([saved, "--embeddings", str(tmp_path / name)])
