import math
import random

import evaluate
import pytest
import torch
from platforms import apple_limits
from transformers import GPT2Config, GPT2LMHeadModel

from vdlm_hf.evaluation.sample_quality import Scorer, generative_perplexity, metric_path, token_entropy

END = 95


@pytest.fixture
def judge(tokenizer, tmp_path):
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=96, bos_token_id=END, eos_token_id=END, **sizes)).eval()
    model.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    model.folder = str(tmp_path / "judge")
    return model


def nll(model, ids):
    return [
        -model(torch.tensor([ids[:end]])).logits[0, -1].log_softmax(-1)[ids[end]].item() for end in range(1, len(ids))
    ]


def test_entropy():
    assert token_entropy([7, 7, 7]) == 0
    assert token_entropy([1, 1, 2, 3]) == pytest.approx(1.5 * math.log(2))


def test_perplexity_pools_tokens_and_skips_later_end_tokens(judge, tmp_path):
    metric = evaluate.load(metric_path("generative_perplexity"), cache_dir=tmp_path)
    result = metric.compute(predictions=["w1 w2 <end> w3 <end>", "w4 w4"], model_id=judge.folder)
    losses = nll(judge, [1, 2, END, 3]) + nll(judge, [4, 4])
    assert result["generative_perplexity"] == pytest.approx(math.exp(sum(losses) / 4), rel=1e-4)
    assert result["entropy"] == pytest.approx((math.log(5) - 0.4 * math.log(2)) / 2)


def test_a_text_beyond_the_context_is_scored_whole(judge):
    ids = list(range(12))
    result = generative_perplexity([" ".join(f"w{id}" for id in ids)], Scorer(judge.folder), torch.tensor([[1, 2]]))
    losses = nll(judge, ids[:8]) + nll(judge, ids[7:])
    assert result == pytest.approx({"generative_perplexity": math.exp(sum(losses) / 11), "entropy": math.log(2)}, 1e-4)


@pytest.mark.parametrize("texts", [[], ["w1 w2", ""], ["w1"], "w1 w2"])
def test_texts_with_nothing_to_score_are_refused(judge, texts):
    with pytest.raises(ValueError, match="texts"):
        generative_perplexity(texts, Scorer(judge.folder))


def test_mauve_tells_like_from_unlike(judge, tmp_path):
    pytest.importorskip("mauve")
    draw = random.Random(0)

    def texts(words):
        return [" ".join(f"w{word}" for word in draw.choices(words, k=4)) for _ in range(100)]

    metric, references = evaluate.load(metric_path("mauve_score"), cache_dir=tmp_path), texts(range(3))
    like, unlike = (
        metric.compute(predictions=texts(words), references=references, model_id=judge.folder)["mauve"]
        for words in (range(3), range(50, 53))
    )
    assert like > 0.8 and unlike < like / 2


def test_perplexity_needs_no_float64_on_the_device(judge):
    scorer = Scorer(judge.folder)
    with apple_limits():
        assert scorer.perplexity([[1, 2, 3]]) == pytest.approx(math.exp(sum(nll(judge, [1, 2, 3])) / 2), rel=1e-4)
