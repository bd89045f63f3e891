"""The renderer that reads its context: its maths, against plain T5 and brute force."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vdlm_hf import SpanEncoder, Vec2TextCorrector
from vdlm_hf.models.batching import IGNORED, pad_ids
from vdlm_hf.models.vec2text import context as context_module
from vdlm_hf.models.vec2text.context import SpanTokens
from vdlm_hf.models.vec2text.context_decoding import sample_tokens, write_spans
from vdlm_hf.models.vec2text.lean_t5 import LeanT5, _dropout
from vdlm_hf.models.vec2text.modeling import PlansInContext
from vdlm_hf.models.vec2text.tokenization import decode_texts, encode_texts, train_tokenizer

TEXTS = ["name[The Eagle], near[Burger King]", "The Eagle is near Burger King.", "37 + 45 = 82"] * 3
CPU, END = torch.device("cpu"), 1
PROMPTS = [[5, 9, 30, 7, END], [11, END]]
SPANS = [{0: [20, 21, END], 1: [22, END], 2: [23, 24, 25, 26, 27, END]}, {0: [40, END], 1: [41, 42, END]}]


@pytest.fixture
def renderer(encoder_folder):
    torch.manual_seed(0)
    encoder = SpanEncoder.from_backbone(encoder_folder)
    model = Vec2TextCorrector.from_scratch(encoder, TEXTS, prompts=TEXTS, hidden_size=64, vocab_size=270)
    torch.nn.init.normal_(model.context().slot_bias.weight)
    return model


def latents(renderer):
    return torch.randn(2, 3, renderer.encoder.config.output_size, generator=torch.Generator().manual_seed(1))


def log_probabilities(renderer, steps, spans=SPANS, prompts=PROMPTS):
    """Of each span, by row and slot."""
    tokens = SpanTokens.from_ids(spans, 0)
    plans = PlansInContext(*pad_ids(prompts, 0, CPU), tokens, latents(renderer)[: len(spans)], torch.tensor(steps))
    labels = tokens.labels[tokens.labels != IGNORED]
    values = iter(renderer(plans=plans).plan_logits.log_softmax(-1)[range(len(labels)), labels].tolist())
    return {(row, slot): sum(next(values) for _ in ids) for row, own in enumerate(spans) for slot, ids in own.items()}


def test_a_trained_t5_given_context_still_computes_its_own_logits(encoder_folder):
    model = Vec2TextCorrector.from_scratch(SpanEncoder.from_backbone(encoder_folder), TEXTS, hidden_size=64)
    model.add_context()
    prompt, first, second = PROMPTS[0], [20, 21, END], [22, 23, END]
    tokens = SpanTokens.from_ids([{0: first, 1: second}], 0)
    plans = PlansInContext(*pad_ids([prompt], 0, CPU), tokens, latents(model)[:1], torch.tensor([[0, 1, 2]]))
    expected = model.hypothesizer.t5(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, 20, 21, 0, 22, 23]]))
    torch.testing.assert_close(model(plans=plans).plan_logits, expected.logits[0], atol=1e-4, rtol=1e-4)


def test_a_span_sees_earlier_steps_and_nothing_else(renderer):
    steps = [[1, 0, 1], [0, 1, 3]]
    before = log_probabilities(renderer, steps)

    def moved_by_changing(slot):
        after = log_probabilities(renderer, steps, [SPANS[0] | {slot: [50, 51, 52, 53, END]}, SPANS[1]])
        return {place for place in before if abs(before[place] - after[place]) > 1e-3}

    assert moved_by_changing(1) == {(0, 0), (0, 1), (0, 2)}
    assert moved_by_changing(0) == {(0, 0)}
    assert moved_by_changing(2) == {(0, 2)}


def test_a_long_prompt_is_read_in_windows_and_all_of_it_counts(renderer, monkeypatch):
    monkeypatch.setattr(context_module, "PROMPT_WINDOW", 8)
    long, steps = list(range(5, 40)), [[0, 1, 2]] * 2
    before = log_probabilities(renderer, steps, prompts=[long, PROMPTS[1]])
    assert all(map(math.isfinite, before.values()))
    assert abs(log_probabilities(renderer, steps, prompts=[[*long[:-1], 99], PROMPTS[1]])[0, 0] - before[0, 0]) > 1e-4
    alone = log_probabilities(renderer, steps, prompts=[long, list(range(5, 47))])
    assert alone[0, 0] == pytest.approx(before[0, 0], abs=1e-3)


@torch.no_grad()
def drafts(renderer, committed, steps, wanted, max_tokens, **options):
    context, t5 = renderer.context(), LeanT5(renderer.hypothesizer.t5, max_tokens)
    state = context.read_prompts(t5, *pad_ids(PROMPTS, 0, CPU))
    embeddings = context.embed_slots(latents(renderer), torch.tensor([3, 2]))
    return write_spans(t5, context, state, embeddings, committed, torch.tensor(steps), torch.tensor(wanted), **options)


def test_drafts_have_the_probabilities_that_training_gives_them(renderer):
    def forced(logits, rows, slots, position):
        return torch.tensor([SPANS[row][slot][position] for row, slot in zip(rows, slots.tolist(), strict=True)])

    wanted, steps = [[True, False, True], [False, True, False]], [[1, 0, 1], [0, 1, 3]]
    written = drafts(renderer, [{1: SPANS[0][1]}, {0: SPANS[1][0]}], steps, wanted, 10, sample=forced)
    expected = log_probabilities(renderer, steps)
    assert set(written) == {(0, 0), (0, 2), (1, 1)}
    for (row, slot), draft in written.items():
        assert draft.ids == SPANS[row][slot]
        assert draft.log_probability == pytest.approx(expected[row, slot], abs=1e-3)


def test_a_wide_beam_finds_the_best_span_there_is(renderer):
    allowed, head = [END, 20, 21], renderer.hypothesizer.t5.lm_head
    # Flat enough that the best span is not simply the greedy one, and only three tokens are possible.
    bias = torch.full((head.out_features,), -40.0).index_fill(0, torch.tensor(allowed), 0.0)
    head.register_forward_hook(lambda module, inputs, logits: 0.3 * logits + bias)
    wanted, steps = [[False, False, True], [False, True, False]], [[0, 1, 2], [0, 1, 3]]
    committed = [{0: SPANS[0][0], 1: SPANS[0][1]}, {0: SPANS[1][0]}]
    candidates = [[*ids, END] for count in range(3) for ids in itertools.product(allowed[1:], repeat=count)]
    for (row, slot), draft in drafts(renderer, committed, steps, wanted, 3, beam_width=16).items():
        rates = {}
        for ids in candidates:
            spans = [own | {slot: ids} if index == row else own for index, own in enumerate(SPANS)]
            rates[tuple(ids)] = log_probabilities(renderer, steps, spans)[row, slot] / len(ids)
        assert tuple(draft.ids) == max(rates, key=rates.get)
        assert draft.log_probability == pytest.approx(rates[tuple(draft.ids)] * len(draft.ids), abs=1e-3)


def test_a_span_that_never_ends_has_no_probability(renderer):
    wanted = [[True, False, False], [True, False, False]]
    written = drafts(renderer, [{}, {}], [[0] * 3] * 2, wanted, 4, sample=lambda _, rows, slots, at: slots * 0 + 20)
    assert list(written.values()) == [([20] * 4 + [END], -math.inf)] * 2


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "expected"),
    [
        (1.0, 1.0, None, [0.1, 0.6, 0.3]),
        (0.5, 1.0, None, [1 / 46, 36 / 46, 9 / 46]),
        (1.0, 0.7, None, [0, 2 / 3, 1 / 3]),
        (1.0, 1.0, 1, [0, 1, 0]),
    ],
)
def test_sampling_follows_the_filtered_distribution(temperature, top_p, top_k, expected):
    uniforms = (torch.arange(2000) + 0.5) / 2000
    tokens = sample_tokens(torch.tensor([0.1, 0.6, 0.3]).log().expand(2000, 3), uniforms, temperature, top_p, top_k)
    assert (tokens.bincount(minlength=3) / 2000).tolist() == pytest.approx(expected, abs=1e-3)


def test_checkpointing_changes_no_gradient(renderer):
    def gradient():
        renderer.zero_grad()
        plans = PlansInContext(
            *pad_ids(PROMPTS, 0, CPU), SpanTokens.from_ids(SPANS, 0), latents(renderer), torch.tensor([[0, 1, 2]] * 2)
        )
        renderer.train()(plans=plans).plan_logits.logsumexp(-1).sum().backward()
        return renderer.context().up_proj.weight.grad.clone()

    plain = gradient()
    renderer.gradient_checkpointing_enable()
    assert all(block.checkpoints for block in renderer.context_t5().decoder)
    torch.testing.assert_close(gradient(), plain)


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = _dropout(torch.ones(301, 331), 0.1)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


@given(st.lists(st.dictionaries(st.integers(0, 5), st.lists(st.integers(2, 99), min_size=1, max_size=7)), min_size=1))
def test_span_tokens_hold_each_span_with_its_own_history(rows):
    tokens = SpanTokens.from_ids(rows, 0)
    for number, row in enumerate(rows):
        expected = [
            (token, [*ids[:position][::-1], 0, 0, 0, 0][:4], slot, position, len(ids) - position)
            for slot, ids in row.items()
            for position, token in enumerate(ids)
        ]
        assert list(zip(*(part[number, : len(expected)].tolist() for part in tokens), strict=True)) == expected
        assert (tokens.labels[number, len(expected) :] == IGNORED).all()


COPYING_TOKENIZER = train_tokenizer(TEXTS, 400, for_copying=True)


@given(st.text(st.sampled_from(" a,1\n\t[é\u0301😀中") | st.characters(codec="utf-8")))
def test_the_copying_tokenizer_gives_any_text_back(text):
    assert decode_texts(COPYING_TOKENIZER, encode_texts(COPYING_TOKENIZER, [text])) == [text]


@pytest.mark.parametrize("piece", ["The Eagle", "82"])
def test_a_word_or_number_has_the_same_tokens_wherever_it_stands(piece):
    alone, *others = encode_texts(
        COPYING_TOKENIZER, [piece, f"name[{piece}", f"is {piece}", f"a,{piece}", f"a\n{piece}"]
    )
    assert all(ids[-len(alone) :] == alone for ids in others)


def test_a_long_row_is_read_apart_with_the_same_result(renderer, monkeypatch):
    rows = [SPANS[1], {0: [*range(20, 220), END]}, *[SPANS[0]] * 6]
    steps, prompts = torch.arange(3).expand(8, 3), pad_ids(PROMPTS * 4, 0, CPU)
    plans = PlansInContext(*prompts, SpanTokens.from_ids(rows, 0), latents(renderer).repeat(4, 1, 1), steps)
    shapes, read_spans = [], renderer.context().read_spans
    monkeypatch.setattr(
        renderer.context(), "read_spans", lambda *a: shapes.append(a[3].labels.shape) or read_spans(*a)
    )
    together = renderer(plans=plans).plan_logits
    monkeypatch.setattr(context_module, "TOKENS_READ_TOGETHER", 0)
    torch.testing.assert_close(renderer(plans=plans).plan_logits, together, atol=1e-4, rtol=1e-4)
    assert shapes == [(8, 224), (7, 16), (1, 224)]
