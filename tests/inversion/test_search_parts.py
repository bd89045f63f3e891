"""The search's edits, surrogate, gradients and spelling, each against an independent computation."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from vdlm_hf.models.inversion import surrogate
from vdlm_hf.models.inversion.edits import edits_of
from vdlm_hf.models.inversion.oracle import Oracle
from vdlm_hf.models.inversion.surrogate import Metric, StringKernel, Surrogate


@pytest.fixture(scope="module")
def oracle(search):
    return Oracle(search.encoder)


@given(text=st.lists(st.integers(4, 12), max_size=7).map(tuple), may_grow=st.booleans())
def test_edits_are_all_the_single_edits(oracle, text, may_grow):
    size, tokens = len(text), (20, 21)
    expected = {text[:a] + text[b:c] + text[a:b] + text[c:] for a, b, c in combinations(range(size + 1), 3)}
    expected |= {
        (*text[:a], text[b], *text[a + 1 : b], text[a], *text[b + 1 :]) for a, b in combinations(range(size), 2)
    }
    expected |= {text[:a] + text[a + width :] for width in (1, 2) for a in range(size - width + 1)}
    expected |= {(*text[:a], token, *text[a + 1 :]) for token in tokens for a in range(size)}
    expected |= {(*text[:a], token, *text[a:]) for token in tokens for a in range(size + 1) if may_grow}
    edits = edits_of(text, tokens, oracle.vocabulary, size + may_grow, np.random.default_rng(0))
    assert set(map(oracle.vocabulary.text, edits.rows)) == expected


def test_the_metric_is_the_inverse_covariance():
    torch.manual_seed(0)
    samples, vectors = F.normalize(torch.randn(6, 10)), torch.randn(3, 10)
    matrix = torch.linalg.inv(torch.eye(10) + 30 * samples.T @ samples / 6) + 0.2 * torch.eye(10)
    metric = Metric.against(samples, 30, 0.2)
    torch.testing.assert_close(metric(vectors), vectors @ matrix)
    torch.testing.assert_close(metric.squared_norms(vectors), (vectors @ matrix * vectors).sum(1))


def test_the_surrogate_is_a_gaussian_process(oracle):
    torch.manual_seed(0)
    vocabulary, kernel = oracle.vocabulary, StringKernel(oracle.vocabulary)
    texts, new = [(5, 6, 7), (6, 5, 7, 8), (9, 7)], [(5, 7, 6, 10), (9, 7), (11,)]
    points, atoms, target = torch.randn(3, 8), torch.randn(vocabulary.size, 8), torch.randn(8)
    keys, weights = map(torch.from_numpy, kernel.features(vocabulary.matrix([*texts, (10,), *new])))
    dense = F.normalize(torch.zeros(7, surrogate.HASH_MASK + 1).scatter_add(1, keys.long(), weights))
    gram = dense @ dense.T + surrogate.CONSTANT
    noise = torch.tensor([surrogate.TEXT_NOISE] * 3 + [surrogate.ATOM_NOISE]).diag()
    mixtures = torch.linalg.solve(gram[:4, :4] + noise, gram[:4, 4:]).T
    means, variances = mixtures @ torch.cat([points, atoms[[10]]]), (gram[4:, 4:] - mixtures @ gram[:4, 4:]).diagonal()

    model, rows = Surrogate(kernel, texts, points, [10], atoms), vocabulary.matrix(new)
    model.aim(target, Metric(torch.zeros(0, 8)))
    distances, spreads = model.predict(rows, vocabulary.repeats(rows))
    assert distances == pytest.approx((means - target).square().sum(1).numpy(), rel=1e-3)
    assert spreads / spreads[2] == pytest.approx((variances / variances[2]).numpy(), abs=1e-3)


def test_gradients_agree_with_finite_differences(search):
    torch.manual_seed(0)
    oracle = Oracle(search.encoder, prefix="the ")
    texts, directions, step = [(5, 6, 7, 8), (9, 10)], torch.randn(2, 128), 1e-4 * torch.randn(128)
    gradients, table = oracle.gradients(texts, directions, F.normalize), oracle.token_table
    before, saved = F.normalize(oracle(texts))[1] @ directions[1], table[10].clone()
    table[10] += step
    after = F.normalize(oracle(texts))[1] @ directions[1]
    table[10] = saved
    assert [len(rows) for rows in gradients] == [4, 2]
    assert float(gradients[1][1] @ step) == pytest.approx(float(after - before), rel=0.05)


def test_case_and_spacing_are_copied_from_a_similar_text(oracle):
    (ids,) = oracle.encode(["ava sees the red hat. what colour is it?"])
    assert oracle.decode(ids) == "ava sees the red hat. what colour is it?"
    assert oracle.decode(ids, "Ava has the hat.\nWhat colour is it ?") == "Ava sees the red hat.\nWhat colour is it ?"
    assert oracle.decode((oracle.encode(["42"])[0][1],)) is None


def test_the_prior_knows_what_wordpiece_cannot_write(oracle):
    vocabulary, ((four, two),) = oracle.vocabulary, oracle.encode(["42"])
    rows = vocabulary.matrix([(four, two), (two, four)])
    possible, impossible = vocabulary.surprise(rows, vocabulary.repeats(rows))
    assert impossible > possible + 5
    assert not {0, 2, 3} & set(vocabulary.usable.tolist())
