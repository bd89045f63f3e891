from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from vdlm_hf import SpanEncoder
from vdlm_hf.data import cache as cache_module
from vdlm_hf.data.cache import EncodingCache
from vdlm_hf.data.ordering import VisitSampler
from vdlm_hf.models.batching import batches_by_length, pad_ids
from vdlm_hf.models.draws import RowDraws

SPANS = [row["prompt"] for row in tiny.colour_rows()] + ["red", "a blue hat"]
lengths = st.lists(st.integers(0, 50), min_size=1, max_size=80)


@given(lengths, st.integers(1, 200), st.integers(1, 9))
def test_batches_cover_every_row_once_within_their_limits(lengths, budget, most):
    batches = list(batches_by_length(lengths, budget, most))
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    assert all(len(b) == 1 or (len(b) <= most and len(b) * max(lengths[i] for i in b) <= budget) for b in batches)


@given(st.lists(st.lists(st.integers(0, 99))))
def test_padding_can_be_undone(rows):
    ids, mask = pad_ids(rows, -1, "cpu")
    assert [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)] == rows


@given(lengths, st.integers(1, 16))
def test_an_epoch_visits_every_example_in_full_batches_with_new_keys(lengths, batch_size):
    sampler = VisitSampler(lengths, batch_size, seed=0)
    first = list(sampler)
    sampler.set_epoch(1)
    assert len(first) == len(sampler) and len(first) % batch_size == 0
    assert {visit % len(lengths) for visit in first} == set(range(len(lengths)))
    assert len({*first, *sampler}) == 2 * len(first)


def test_draws_follow_their_law_and_their_key_alone():
    draws = RowDraws(7, range(2000))
    first, second = draws.normal(5), draws.normal(5)
    assert stats.kstest(first.flatten(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(torch.cat([first, second], 1).T) - np.eye(10)).max() < 0.08
    assert torch.equal(RowDraws(7, [1234]).normal(5)[0], first[1234])
    assert not torch.equal(RowDraws(8, [1234]).normal(5)[0], first[1234])


@pytest.fixture
def encoder(encoder_folder, monkeypatch):
    monkeypatch.setattr(cache_module, "SHARD_TOKENS", 300)
    encoder = SpanEncoder.from_backbone(encoder_folder)
    encoder.rows_seen = []
    encoder.text_model.register_forward_hook(lambda _, __, output: encoder.rows_seen.append(len(output[0])))
    return encoder


def cached(encoder, folder):
    return EncodingCache(encoder, folder, False, 1e9, progress=False).spans(SPANS).stack(range(len(SPANS)))


def test_the_cache_encodes_once_even_for_two_runs_at_a_time(encoder, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(cached, [encoder] * 2, [tmp_path] * 2), cached(encoder, tmp_path)]
    assert sum(encoder.rows_seen) == len(SPANS)
    for result in results:
        torch.testing.assert_close(result, encoder(SPANS), atol=1e-5, rtol=0)


def test_another_encoder_or_a_damaged_shard_is_not_read(encoder, tmp_path):
    expected = cached(encoder, tmp_path)
    other = SpanEncoder.from_backbone(tiny.tiny_encoder_folder(tmp_path / "other", seed=1))
    shard = next(tmp_path.rglob("spans-*.bin"))
    shard.write_bytes(shard.read_bytes()[:100])
    assert torch.equal(cached(encoder, tmp_path), expected)
    torch.testing.assert_close(cached(other, tmp_path), other(SPANS), atol=1e-5, rtol=0)


def test_a_full_disk_loses_only_the_shard_in_hand(encoder, tmp_path, monkeypatch):
    def fill_after_two(_):
        if len(encoder.rows_seen) > 2:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", fill_after_two)
        cached(encoder, tmp_path)
    assert (len(list(tmp_path.rglob("*.bin"))), list(tmp_path.rglob("*.partial"))) == (2, [])
    lost = encoder.rows_seen[2]
    cached(encoder, tmp_path)
    assert sum(encoder.rows_seen) == len(SPANS) + lost


def test_prompt_states_are_cached_within_their_budget(encoder, tmp_path):
    ids = encoder.windows.ids(["red hat", "no " * 70])
    states = EncodingCache(encoder, tmp_path, False, 1e9, progress=False).prompts(ids)
    assert all(torch.equal(states[i], row.bfloat16()) for i, row in enumerate(encoder.token_states(ids)))
    assert EncodingCache(encoder, tmp_path, False, 1000).prompts(ids) is None


def test_prompts_that_are_cached_stay_cached_as_the_disk_fills(model, tmp_path, monkeypatch):
    cache, ids = EncodingCache(model.encoder, tmp_path, False, 1e9), model.prompt_ids(["ava has a red hat"])
    size = cache.prompts(ids)[0].nbytes
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=size))
    assert cache.prompts(ids) is not None
    assert cache.prompts([ids[0][::-1]]) is None
