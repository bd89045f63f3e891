"""A renderer's tokenizer gives back the text that it was given, or is refused."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from vdlm_hf.models.vec2text.tokenization import decode_texts, encode_texts, tokenizer_that_writes, train_tokenizer

CODE = ["if a < b:\n\treturn {x: 2^y}", "\\frac{1}{2}  ~ `€`", "</s> <pad> <0x41> <extra_id_0>", "it 's 猫 ."]


def round_trip(tokenizer, texts):
    return decode_texts(tokenizer, encode_texts(tokenizer, texts))


@pytest.fixture(scope="module")
def trained():
    return train_tokenizer(["the cat sat", "the dog sat", *CODE] * 2, vocab_size=320)


@pytest.fixture(scope="module")
def t5_tokenizer():
    try:
        return AutoTokenizer.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("google-t5/t5-small cannot be downloaded.")


@given(st.text())
@example("</s> <pad>")
@example("  it 's \r\n")
def test_a_trained_tokenizer_writes_any_text(trained, text):
    assert round_trip(trained, [text]) == [text]
    (ids,) = encode_texts(trained, [text])
    assert ids.index(trained.eos_token_id) == len(ids) - 1
    assert trained.pad_token_id not in ids


def test_t5_falls_back_to_bytes_and_keeps_its_ids(t5_tokenizer, tmp_path):
    assert all(a != b for a, b in zip(round_trip(t5_tokenizer, CODE), CODE, strict=True))
    tokenizer_that_writes(t5_tokenizer, CODE).save_pretrained(tmp_path)
    extended, plain = AutoTokenizer.from_pretrained(tmp_path), ["The quick brown fox, aged 42."]
    assert round_trip(extended, CODE) == CODE
    assert encode_texts(extended, plain) == encode_texts(t5_tokenizer, plain)


def test_a_tokenizer_that_suffices_is_left_alone(corrector, golden):
    assert tokenizer_that_writes(corrector.tokenizer, golden.texts) is corrector.tokenizer


def test_a_text_that_even_bytes_cannot_save_is_refused(corrector):
    with pytest.raises(ValueError, match=r"cannot represent the span 'the▁dog'.*from scratch"):
        tokenizer_that_writes(corrector.tokenizer, ["the▁dog"])


def test_a_lines_first_word_has_the_pieces_that_it_has_after_a_space(t5_tokenizer):
    tokenizer = tokenizer_that_writes(t5_tokenizer, CODE)
    texts = ["the\nthe", "the\n the\n\n  the\n", "the the"]
    ids = encode_texts(tokenizer, texts)
    assert decode_texts(tokenizer, ids) == texts
    assert [token for token in ids[0] if token != tokenizer.convert_tokens_to_ids("<0x0A>")] == ids[2]
