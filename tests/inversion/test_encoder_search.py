"""`EncoderSearch` and `vdlm invert --encoder`, on small random encoders."""

import json

import numpy as np
import pytest
import tiny
import torch
from huggingface_hub import cached_assets_path
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, GenerationConfig, PreTrainedTokenizerFast

from vdlm_hf import EncoderSearch, SpanEncoder
from vdlm_hf.cli.invert import main
from vdlm_hf.models.inversion.oracle import Oracle


def test_texts_are_restored_with_their_order_and_pieces(search):
    texts = ["ava sees ben", "ben sees ava", "what colour is the hat?", "cy has 42", "no", ""]
    output = search.invert(search.embed(texts))
    assert output.texts == texts
    assert output.exact == [True] * 6 and output.truncated == [False] * 6
    torch.testing.assert_close(output.embeddings, search.embed(texts), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "pooling"), [("t5", None), ("gpt2", "mean"), ("bert", "mean+cls")])
def test_other_architectures_and_poolings(tmp_path, kind, pooling):
    search = EncoderSearch(tiny.tiny_encoder_folder(tmp_path, kind), pooling=pooling)
    output = search.invert(search.embed(["red hat", "ava has a pen"]), max_encoder_calls=600)
    assert [sorted(text.split()) for text in output.texts] == [["hat", "red"], ["a", "ava", "has", "pen"]]


def test_a_byte_level_tokenizer_gives_back_case_and_spaces(ordered_encoder, tmp_path):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([row["prompt"] for row in tiny.colour_rows()], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend.to_str()))
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(ordered_encoder, vocab_size=len(tokenizer))).save_pretrained(
        tmp_path
    )
    tokenizer.save_pretrained(tmp_path)
    search, texts = EncoderSearch(tmp_path), ["Ava has a hat.", " red\nZ"]
    assert search.invert(search.embed(texts)).texts == texts


def test_a_prefix_is_read_and_left_out(ordered_encoder, search):
    output = EncoderSearch(ordered_encoder, prefix="the answer is ").invert(search.embed("the answer is blue box"))
    assert (output.texts, output.exact) == (["blue box"], [True])


def test_the_budget_is_kept_and_counted(search, monkeypatch):
    target = search.embed("it is a red hat and it is a blue cup too and ava sees it")
    search.invert(target, max_encoder_calls=2)
    passes = []

    def count(module, args, kwargs):
        passes.append(len(kwargs["attention_mask"]) * (2 if "inputs_embeds" in kwargs else 1))

    with search.encoder.backbone.register_forward_pre_hook(count, with_kwargs=True):
        output = search.invert(target, max_encoder_calls=60)
    assert 50 < sum(passes) == output.encoder_calls[0] <= 60
    assert output.exact == [False]
    torch.testing.assert_close(output.cosines, torch.cosine_similarity(search.embed(output.texts), target))


def test_a_text_at_the_length_limit_says_so(search):
    output = search.invert(search.embed(["ava has red cup", "red cup"]), max_new_tokens=2, max_encoder_calls=300)
    assert (output.truncated, output.exact) == ([True, False], [False, True])
    assert len(search.encoder.span_ids(output.texts)[0]) == 2


def test_rows_keep_their_order_across_batches_at_any_scale(search, sentences):
    assert search.invert(7 * search.embed(sentences[:5]), batch_size=2).texts == sentences[:5]
    assert search.invert([]).texts == []


def test_the_vocabulary_is_read_once_for_each_encoder(tmp_path, monkeypatch):
    encoder, sizes = SpanEncoder.from_backbone(tiny.tiny_encoder_folder(tmp_path, seed=11)), []
    embeddings = Oracle.embeddings
    monkeypatch.setattr(Oracle, "embeddings", lambda self, texts: sizes.append(len(texts)) or embeddings(self, texts))

    def reads_vocabulary():
        sizes.clear()
        assert EncoderSearch(encoder).invert(encoder(["hat"])).texts == ["hat"]
        return max(sizes) > 100

    assert [reads_vocabulary(), reads_vocabulary()] == [True, False]
    encoder.backbone.get_input_embeddings().weight.data.normal_()
    assert [reads_vocabulary(), reads_vocabulary()] == [True, False]
    max(cached_assets_path("vdlm_hf", "atoms").iterdir(), key=lambda path: path.stat().st_mtime_ns).write_bytes(b"cut")
    assert reads_vocabulary()


def test_the_encoder_runs_without_float64_and_under_inference_mode(search, monkeypatch):
    """Apple's MPS has no float64. Only the oracle's calls run on the encoder's device."""
    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            dtypes.add(getattr(result, "dtype", None))
            return result

    for name in ("embeddings", "gradients"):

        def watched(*args, method=getattr(Oracle, name)):  # noqa: B008
            with Watch():
                return method(*args)

        monkeypatch.setattr(Oracle, name, watched)
    with torch.inference_mode():
        assert EncoderSearch(search.encoder).invert(search.embed("eli sees the pink box")).exact == [True]
    assert torch.float32 in dtypes and torch.float64 not in dtypes


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows[:, :5], {}, r"size 128.*\(2, 5\)"),
        (lambda rows: rows * torch.tensor([[1], [0]]), {}, "row 1 is all zeros"),
        (lambda rows: rows / 0, {}, "row 0 holds NaN"),
        (torch.clone, {"max_encoder_calls": 10**9}, "over the limit"),
        (torch.clone, {"max_new_tokens": 100_000}, "over the limit"),
        (torch.clone, {"num_steps": 3}, "Unknown generation option num_steps"),
        (torch.clone, {"generation_config": GenerationConfig()}, "must be a SearchConfig"),
        (torch.clone, {"ranges": np.ones((2, 128))}, "`ranges` are for int8"),
    ],
)
def test_bad_input(search, change, options, message):
    with pytest.raises(ValueError, match=message):
        search.invert(change(search.embed(["red", "hat"])), **options)


def test_the_command(ordered_encoder, search, tmp_path, capsys):
    np.save(tmp_path / "rows.npy", search.embed(["red hat", "ava has a blue cup"]).numpy())
    flags = ["--encoder", ordered_encoder, "--embeddings", str(tmp_path / "rows.npy")]
    main([*flags, "--json"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["text"], row["exact"]) for row in rows] == [("red hat", True), ("ava has a blue cup", True)]
    main([*flags, "--max_new_tokens", "2", "--max_encoder_calls", "200"])
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == "red hat"
    assert "1 of 2 texts are exact" in err and "Stopped at the length limit: lines 2" in err
    for unused in (["--sequence_beam_width", "2"], ["--openai"]):
        with pytest.raises(ValueError, match="Unknown generation option"):
            main([*flags, *unused])
