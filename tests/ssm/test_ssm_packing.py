from functools import partial

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from vdlm_hf.data.packing import collate_rows, fill_completions, pack_documents, tokenize_rows
from vdlm_hf.models.ssm_mdlm.prompts import token_settings
from vdlm_hf.trainers.ssm.collation import TargetCollator

START, END = 94, 95
quick = settings(max_examples=50)
tokens = st.integers(0, 9)


@quick
@given(st.lists(st.lists(tokens, max_size=20), max_size=8), st.integers(3, 12))
def test_packing_loses_no_token_and_no_boundary(documents, size):
    blocks = pack_documents(documents, size, START, END)
    assert all(len(block) == size for block in blocks[:-1])
    assert all(3 <= len(block) <= size and (block[0], block[-1]) == (START, END) for block in blocks)
    stream = "".join("|" if token == END else str(token) for block in blocks for token in block[1:-1])
    assert stream == "|".join("".join(map(str, document)) for document in documents if document)


@quick
@given(st.lists(st.tuples(st.lists(tokens, max_size=5), st.lists(tokens, min_size=1, max_size=5)), min_size=1))
def test_a_batch_targets_the_completions_alone(pairs):
    rows = [{"input_ids": prompt + completion, "prompt_length": len(prompt)} for prompt, completion in pairs]
    batch = TargetCollator(partial(collate_rows, padding_id=END), keeps_first_token=False)(rows)
    assert batch["input_ids"][batch["is_target"]].tolist() == [
        token for _, completion in pairs for token in completion
    ]
    assert (batch.get("attention_mask", True) == (batch["input_ids"] != END)).all()


def test_a_corpus_shorter_than_a_block_is_one_row_and_holds_no_mask(tokenizer):
    token_settings(tokenizer)
    rows = tokenize_rows(Dataset.from_dict({"text": ["w1 w2", "", "w3 [MASK]"]}), tokenizer, 32)
    assert list(rows["input_ids"]) == [[END, 1, 2, END, 3, 0, END]]


def test_completions_are_filled_as_far_as_the_row_allows(tokenizer):
    pairs = Dataset.from_dict({"prompt": ["w1", "w1 w2 w3"], "completion": ["w4", "w5"]})
    rows = fill_completions(tokenize_rows(pairs, tokenizer, 7), 4, 7)
    assert list(rows["input_ids"]) == [[END, 1, 4, END, END, END], [END, 1, 2, 3, 5, END, END]]
    assert list(rows["prompt_length"]) == [2, 4]


def test_a_conversations_last_reply_is_its_completion(tokenizer):
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    assert tokenize_rows([{"messages": turns}], tokenizer, 8)[0] == {"input_ids": [END, 1, 2, END], "prompt_length": 2}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["", " "]}, "holds no text"),
        ({"prompt": ["w1", "w2"], "completion": ["w1", None]}, "Row 2: `completion` is missing"),
        ({"words": ["w1"]}, "needs a `text` column"),
        ({"prompt": ["w1 " * 8], "completion": ["w2"]}, "has 11 tokens, but the limit is 8"),
    ],
)
def test_bad_rows_are_explained(tokenizer, columns, message):
    with pytest.raises(ValueError, match=message):
        tokenize_rows(Dataset.from_dict(columns), tokenizer, 8)
