import pytest
import torch

MASK, END, CONTEXT = 96, 95, 32
orders = pytest.mark.parametrize("order", ["ancestral", "confidence"])


@pytest.fixture
def model(golden_model):
    model = golden_model()
    model.generation_config.num_steps = 6
    return model


@orders
def test_free_samples_fill_the_context(model, order):
    output = model.generate(num_return_sequences=2, order=order)
    assert output.sequences.shape == (2, CONTEXT) and (output.sequences != MASK).all()
    assert output.texts[0] != output.texts[1]


@orders
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_infilling_changes_masks_only(model, golden, order, dtype):
    ids = golden["input_ids"].clone()
    ids[0] = golden["clean_ids"][0]
    real = torch.ones_like(ids)
    ids[1, :4], real[1, :4] = MASK, 0
    before, blanks = ids.clone(), (ids == MASK) & real.bool()
    filled = model.to(dtype).generate(input_ids=ids, attention_mask=real, order=order, top_p=0.9).sequences
    assert ids.equal(before)
    assert filled[~blanks].equal(ids[~blanks]) and (filled[blanks] != MASK).all()


def test_ids_without_masks_come_back_unchanged(model, golden):
    assert model.generate(golden["clean_ids"]).sequences.equal(golden["clean_ids"])


@pytest.mark.parametrize("new_tokens", [5, 26, 70])
def test_a_prompt_continues_alike_alone_and_in_a_batch(model, new_tokens):
    prompts = ["w1 w2", "w3 w4 w5 w6 w7 w8 w9 w10 w11 w12", "w13 w14 w15 w16"]
    options = {"max_new_tokens": new_tokens, "order": "confidence", "temperature": 0, "stride": 10}
    batch = model.generate(prompts, **options)
    assert (batch.sequences != MASK).all()
    for prompt, row, real in zip(prompts, batch.sequences, batch.attention_mask.bool(), strict=True):
        alone = model.generate(prompt, **options).sequences[0]
        assert alone[1:-new_tokens].tolist() == model.tokenizer(prompt).input_ids
        assert row[real].equal(alone)


def test_a_later_window_continues_the_end_of_the_text(model):
    options = {"order": "confidence", "temperature": 0}
    long = model.generate(max_new_tokens=CONTEXT + 8, stride=8, **options).sequences
    assert model.generate(long[:, 8:CONTEXT], max_new_tokens=8, **options).sequences.equal(long[:, 8:])


def test_text_is_filled_in_or_continued_row_by_row(model):
    output = model.generate(["w1 [MASK] w3", "w1 w2"], seed=0)
    assert output.attention_mask.sum(-1).tolist() == [4, CONTEXT]
    assert output.texts[0].split()[::2] == ["w1", "w3"]


def test_a_continuation_stops_at_the_end_token_and_a_free_sample_does_not(model):
    def third_is_the_end(ids, logits):
        is_third = (ids != END).sum(-1, keepdim=True) == 3
        return logits + 1e3 * (torch.arange(97) == torch.where(is_third, END, 7))

    options = {"logits_processor": [third_is_the_end], "max_new_tokens": 6, "order": "margin", "block_size": 1}
    output = model.generate(["w1", ""], **options)
    assert output.texts == ["w7 w7", "w7 w7 w7"] and output.tokens_per_forward.tolist() == [1, 1]
    assert output.sequences[0].tolist() == [END, 1, 7, 7, END, END, END, END]


def test_confidence_order_reveals_the_surest_first(model, golden):
    ids = golden["input_ids"][1:2]
    trace = model.generate(ids, order="confidence", temperature=0, num_steps=20, return_trace=True).trace
    sureness, tokens = golden["log_probs"][1].max(-1)
    surest = sureness.masked_fill(ids[0] != MASK, -torch.inf).argmax()
    assert (trace[1] != ids).nonzero()[:, 1].tolist() == [surest] and trace[1, 0, surest] == tokens[surest]


def test_the_trace_runs_from_blanks_to_the_result(model):
    output = model.generate(max_new_tokens=50, return_trace=True, seed=0)
    assert (output.trace[0] == MASK).all() and output.trace[-1].equal(output.sequences)
    assert ((output.trace == MASK).sum((1, 2)).diff() < 0).all()
    assert ((output.trace == MASK) | (output.trace == output.sequences)).all()


def test_a_seed_repeats_even_in_training_mode(model):
    state, first = torch.get_rng_state(), model.generate(seed=1).sequences
    assert model.train().generate(seed=1).sequences.equal(first) and model.training
    assert not model.generate(seed=2).sequences.equal(first)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.tensor([[1, 97]])}, "outside the vocabulary"),
        ({"input_ids": torch.tensor([[-1, 96]])}, "outside the vocabulary"),
        ({"input_ids": torch.full((1, 33), MASK)}, "context is 32"),
        ({"input_ids": torch.tensor([1, 96])}, r"\[batch, length\]"),
        ({"input_ids": torch.tensor([[1, 96]]), "attention_mask": torch.ones(1, 3)}, "shape of input_ids"),
        ({"inputs": "w1 " * 31}, "no room"),
        ({"inputs": []}, "non-empty list"),
        ({"max_new_tokens": 0}, "nothing to generate"),
        ({"num_steps": 0}, "num_steps"),
        ({"top_p": 0}, "top_p"),
        ({"temperature": -1}, "temperature"),
        ({"order": "random"}, "Unknown order"),
        ({"stride": 33}, "stride"),
        ({"nm_steps": 3}, "Unknown generation option"),
    ],
)
def test_bad_input_is_explained(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**arguments)


def test_batches_bound_the_rows_in_a_pass_and_keep_their_order(model):
    prompts, rows_seen = ["w1 w2 w3 w4", "w5", "w6 w7 w8", "w9 w10", "w11"], []
    options = {"max_new_tokens": 5, "order": "confidence", "temperature": 0}
    whole = model.generate(prompts, **options).sequences
    model.layers[0].register_forward_pre_hook(lambda _, inputs: rows_seen.append(len(inputs[0])))
    assert model.generate(prompts, batch_size=2, **options).sequences.equal(whole) and max(rows_seen) == 2
    assert len(set(model.generate(num_return_sequences=4, batch_size=1, seed=0).texts)) == 4
