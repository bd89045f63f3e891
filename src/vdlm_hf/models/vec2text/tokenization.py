"""Renderer tokenizers that give back exactly the text that they were given."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ..encoder.tokenization import excerpt

SPACE = "▁"
PAD, END = "<pad>", "</s>"
# Those two special tokens, and every byte.
SMALLEST_VOCABULARY = 258
# A word with its space, a digit with its space, or one other character with the space on either side that is left.
COPYABLE_PIECE = r" ?[\p{L}\p{M}]+| ?\p{N}| ?[^ \p{L}\p{M}\p{N}](?: (?= ))?| "
AFTER_SYMBOL, BEFORE_WORD = r"(?<=[^ \p{L}\p{M}\p{N}])", r"(?= *[\p{L}\p{N}])"


def _wrap(backend: Tokenizer, pad: str, end: str) -> Any:
    backend.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, backend.token_to_id(end))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad,
        eos_token=end,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )


def train_tokenizer(texts: Iterable[str], vocab_size: int, for_copying: bool = False) -> Any:
    """A byte-level BPE, which can write any text.

    `for_copying` gives a word or a number the same tokens wherever it stands, and each digit a token of its own.
    """
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if for_copying:
        # One space is added at the start and wherever a word follows a symbol, and decoding takes it away again.
        backend.normalizer = normalizers.Sequence(
            [normalizers.Replace(Regex(AFTER_SYMBOL + BEFORE_WORD), " "), normalizers.Prepend(" ")]
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(COPYABLE_PIECE), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.Sequence(
            [
                decoders.ByteLevel(),
                decoders.Strip(" ", 1),
                decoders.Replace(Regex(f"{AFTER_SYMBOL} {BEFORE_WORD}"), ""),
            ]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[PAD, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return _wrap(backend, PAD, END)


def with_byte_fallback(tokenizer: Any) -> Any:
    """A SentencePiece tokenizer that spells out in bytes what it would have dropped. Existing ids are kept."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"] if tokenizer.is_fast else {}
    if model.get("type") != "Unigram" or model.get("byte_fallback"):
        return tokenizer
    pieces = [(piece, score) for piece, score in model["vocab"]]
    lowest = min(score for _, score in pieces)
    pieces += [(f"<0x{byte:02X}>", lowest) for byte in range(256)]
    backend = Tokenizer(models.Unigram(pieces, model["unk_id"], byte_fallback=True))
    # A pretrained model knows a word by the pieces that it has after a space, so a line's first word gets one.
    backend.normalizer = normalizers.Replace("\n", "\n ")
    # With "<" set apart, text such as "</s>" or "<0x41>" cannot be taken for the piece of that name.
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(SPACE), pre_tokenizers.Split("<", "isolated")]
    )
    to_text = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", 1), decoders.Replace("\n ", "\n")])
    return _wrap(backend, tokenizer.pad_token, tokenizer.eos_token)


def encode_texts(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Each text's ids, with the end token."""
    return tokenizer(list(texts), return_attention_mask=False, verbose=False).input_ids if texts else []


def decode_texts(tokenizer: Any, rows: Sequence[Sequence[int]]) -> list[str]:
    # A T5's table is often longer than its vocabulary, and ByT5's tokenizer fails on the surplus ids.
    size = len(tokenizer)
    return [tokenizer.decode([i for i in row if i < size], skip_special_tokens=True) for row in rows]


def first_altered(tokenizer: Any, texts: Sequence[str]) -> tuple[str, str] | None:
    """The first text that does not survive a round trip, and what becomes of it."""
    restored = decode_texts(tokenizer, encode_texts(tokenizer, texts))
    return next((pair for pair in zip(texts, restored, strict=True) if pair[0] != pair[1]), None)


def tokenizer_that_writes(tokenizer: Any, texts: Sequence[str]) -> Any:
    """`tokenizer`, extended if `texts` need it. An error if that is not enough."""
    if first_altered(tokenizer, texts) is None:
        return tokenizer
    tokenizer = with_byte_fallback(tokenizer)
    if altered := first_altered(tokenizer, texts):
        raise ValueError(
            f"The renderer's tokenizer cannot represent the span {excerpt(altered[0])}: it becomes "
            f"{excerpt(altered[1])}. Train a renderer from scratch, with no backbone, or change that text."
        )
    return tokenizer
