import random

import pytest
import tiny
import torch
from tokenizers import decoders
from transformers import AutoModel, BertConfig

from vdlm_hf import EncoderSearch


@pytest.fixture(scope="session")
def ordered_encoder(tmp_path_factory):
    """The folder of a random BERT whose weights are large enough for word order to show in its embeddings."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("ordered"), tiny.tiny_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece(cleanup=False)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModel.from_config(BertConfig(vocab_size=len(tokenizer), initializer_range=0.08, **sizes))
    model.embeddings.position_embeddings.weight.data *= 0.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def search(ordered_encoder):
    return EncoderSearch(ordered_encoder, device="cpu")


@pytest.fixture(scope="session")
def sentences():
    """Distinct texts of four tokens, in the casing that the tokenizer restores."""
    texts = [f"{n.lower()} has {c} {t}" for n in tiny.NAMES for c in tiny.COLOURS for t in tiny.THINGS]
    return random.Random(0).sample(texts, len(texts))
