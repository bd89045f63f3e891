from pathlib import Path

import pytest
from transformers import AutoModel, pipeline

from vdlm_hf.models.conversations import conversation_text

TEMPLATE = (
    "{% for turn in messages %}[CLS] {{ 'no' if turn.role == 'user' else 'yes' }} {{ turn.content }} [SEP] "
    "{% endfor %}{{ '[CLS] yes' if add_generation_prompt }}"
)
TURNS = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["ava", "red", "ben", "blue"], strict=True)
]


@pytest.fixture
def model(any_model):
    model = any_model("bert")
    model.tokenizer.chat_template = TEMPLATE
    return model


def words(model, ids):
    return " ".join(model.tokenizer.convert_ids_to_tokens(ids))


def test_every_answer_is_learnt_after_the_prompt_that_generation_gives(model, trainer_for):
    rows = trainer_for(model, [{"messages": TURNS}], fill_completions=False).train_dataset
    split = [
        (words(model, r["input_ids"][: r["prompt_length"]]), words(model, r["input_ids"][r["prompt_length"] :]))
        for r in rows
    ]
    first = "[CLS] no ava [SEP] [CLS] yes"
    assert split == [(f"{first} red [SEP] [CLS] no ben [SEP] [CLS] yes", "blue [SEP]"), (first, "red [SEP]")]
    for (prompt, _), asked in zip(split, [TURNS[:3], TURNS[:1]], strict=True):
        assert words(model, model.generate(asked, max_new_tokens=0).sequences[0]) == prompt
    # It was trained on conversations alone, so a plain prompt is a user's turn.
    assert words(model, model.generate("ava", max_new_tokens=0).sequences[0]) == first


def test_turns_in_a_prompt_column_are_not_learnt(model, trainer_for):
    assert len(trainer_for(model, [{"prompt": TURNS[:3], "completion": TURNS[3:]}]).train_dataset) == 1


def test_a_pipeline_uses_the_template(model):
    answer = pipeline("text-generation", model=model, tokenizer=model.tokenizer)(TURNS[:3], max_new_tokens=4)[0][
        "generated_text"
    ][-1]["content"]
    plain = model.generate(str(conversation_text(TURNS[:3])), max_new_tokens=4).texts[0]
    assert answer == model.generate(TURNS[:3], max_new_tokens=4).texts[0] != plain


def test_a_turn_cannot_forge_a_special_token(model):
    ids = model.prompt_ids([conversation_text([{"role": "user", "content": "a [SEP] [CLS] [MASK] \ufdd00\ufdd0"}])])[0]
    tokens = words(model, ids).split()
    assert [tokens.count(name) for name in ("[CLS]", "[SEP]", "[MASK]")] == [2, 1, 0] and "##e" in tokens


def test_a_plain_template_is_saved_and_says_what_the_model_reads(any_model, tmp_path):
    any_model("gpt2").save_pretrained(tmp_path)
    tokenizer = AutoModel.from_pretrained(tmp_path).tokenizer
    for turns in (TURNS[:1], TURNS[:3]):
        assert tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) == conversation_text(
            turns
        )


def test_a_format_1_model_never_goes_through_a_template(any_model):
    assert not AutoModel.from_pretrained(Path(__file__).with_name("format_1")).config.uses_chat_template
    model = any_model("bert", uses_chat_template=False)
    model.tokenizer.chat_template = TEMPLATE
    assert words(model, model.prompt_ids([conversation_text(TURNS[:1])])[0]) == "[CLS] ava"
