"""New tokens for a pretrained model: the mask, and the text that its tokenizer cannot write."""

import re
from collections import Counter
from collections.abc import Sequence

import torch
from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase

from ..prompts import decode_ids, encode_literally

# A decoder puts closing punctuation back by itself.
WORD = re.compile(r"\S*[^\s.,!?]")
MOST_NEW_WORDS, LEAST_WORD_COUNT = 4096, 2


@torch.no_grad()
def set_token_rows(lm: PreTrainedModel, parts: dict[int, list[int]]) -> None:
    """Start each token's input and output rows at the mean of its `parts`' rows. The tables grow if they must."""
    if max(parts) >= len(lm.get_input_embeddings().weight):
        lm.resize_token_embeddings(max(parts) + 1, mean_resizing=False)
    layers = filter(None, (lm.get_input_embeddings(), lm.get_output_embeddings()))
    for table in {parameter for layer in layers for parameter in layer.parameters()}:
        for token, ids in parts.items():
            table[token] = table[ids].mean(0)


def missing_tokens(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str], targets: Sequence[str]
) -> list[AddedToken]:
    """The characters that `tokenizer` loses, and the targets' commonest words whose case or spacing it changes."""
    characters = sorted({character for text in (*prompts, *targets) for character in text} - {" "})
    lost = [
        character
        for character, ids in zip(characters, encode_literally(tokenizer, characters), strict=True)
        if not ids or tokenizer.unk_token_id in ids
    ]
    counts = Counter(word for text in targets for word in WORD.findall(text))
    words = [word for word, count in counts.most_common() if count >= LEAST_WORD_COUNT and word not in lost]
    altered = [
        word
        for word, ids in zip(words, encode_literally(tokenizer, words), strict=True)
        if decode_ids(tokenizer, ids).strip() != word and word not in tokenizer.all_special_tokens
    ]
    return [AddedToken(text, normalized=False) for text in lost] + [
        AddedToken(text, normalized=False, single_word=True) for text in altered[:MOST_NEW_WORDS]
    ]


def add_tokens(lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: list[AddedToken]) -> None:
    """Each new token starts as the mean of the pieces that it was read as."""
    texts, known = [token.content for token in tokens], len(tokenizer)
    pieces = encode_literally(tokenizer, texts)
    tokenizer.add_tokens(tokens)
    ids = tokenizer.convert_tokens_to_ids(texts)
    if parts := {new: old or [tokenizer.mask_token_id] for new, old in zip(ids, pieces, strict=True) if new >= known}:
        set_token_rows(lm, parts)
