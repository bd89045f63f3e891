"""Our decoders against transformers' own, on small random T5 models."""

import copy

import pytest
import torch
from transformers import AutoConfig

from vdlm_hf.models.encoder import packing
from vdlm_hf.models.hardware import default_device
from vdlm_hf.models.vec2text.beam_decoding import beam_decode
from vdlm_hf.models.vec2text.decoding import greedy_decode
from vdlm_hf.models.vec2text.lean_t5 import LeanT5
from vdlm_hf.models.vec2text.networks import build_t5

MAX_TOKENS, END = 14, 1
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
FAMILIES = {"t5": ("t5", {}), "t5-1.1": ("t5", GATED), "mt5": ("mt5", GATED), "umt5": ("umt5", GATED)}


def random_t5(family):
    model_type, settings = FAMILIES[family]
    shape = {"vocab_size": 12, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 3}
    config = AutoConfig.for_model(model_type, decoder_start_token_id=0, num_decoder_layers=2, **shape, **settings)
    t5 = build_t5(config, tie_lm_head=not settings).eval()
    with torch.no_grad():
        # As initialised, a T5 repeats one token, and ignores positions and its input.
        for name, parameter in t5.named_parameters():
            parameter.normal_(*((1.0, 0.2) if "layer_norm" in name else (0.0, 1.0 if "bias" in name else 0.35)))
        t5.shared.weight *= 0.2
        t5.lm_head.weight[END] *= 3
    return t5.to(default_device())


def random_inputs(rows=24):
    mask = torch.arange(7) < torch.randint(2, 8, (rows, 1))
    mask[::3, 1] = False
    return torch.randn(rows, 7, 16).to(default_device()), mask.to(default_device())


def generated(t5, inputs, mask, **options):
    options |= {"inputs_embeds": inputs, "attention_mask": mask.long(), "max_new_tokens": MAX_TOKENS}
    rows = t5.generate(do_sample=False, **options)[:, 1:].tolist()
    return [row[: row.index(END) + 1] if END in row else row for row in rows]


@pytest.fixture(params=["plain", "packed", "read seldom"])
def lean(request, monkeypatch):
    """Makes a `LeanT5` that splits even these inputs into several batches."""
    monkeypatch.setattr(packing, "MIN_PACKED_WEIGHTS", 1)

    def make(t5):
        lean = LeanT5(t5, MAX_TOKENS, torch.float32 if request.param == "packed" else None)
        lean.batch_tokens, lean.logit_rows = 40, 17
        lean.tokens_per_read = 4 if request.param == "read seldom" else 1
        return lean

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_matches_generate_whatever_the_draft(family, lean):
    t5, (inputs, mask) = random_t5(family), random_inputs()
    expected = generated(t5, inputs, mask)
    assert len({len(row) for row in expected}) > 1
    drafts = {
        "none": None,
        "right": expected,
        "empty": [[] for _ in expected],
        "short": [row[:2] for row in expected],
        "long": [[*row, *[3] * 20] for row in expected],
        "one wrong": [[(t + (i == n % 9)) % 12 for i, t in enumerate(row)] for n, row in enumerate(expected)],
        "another row's": expected[::-1],
    }
    for name, draft in drafts.items():
        assert greedy_decode(lean(t5), inputs, mask, draft) == expected, name


def test_a_right_draft_takes_one_pass_and_finished_rows_are_dropped():
    t5, (inputs, mask) = random_t5("t5-1.1"), random_inputs()
    expected, passes = generated(t5, inputs, mask), []
    t5.decoder.embed_tokens.register_forward_hook(lambda module, args, output: passes.append(len(output)))
    lean = LeanT5(t5, MAX_TOKENS)
    lean.tokens_per_read = 1
    greedy_decode(lean, inputs, mask, expected)
    assert passes == [len(inputs)]
    greedy_decode(lean, inputs, mask)
    assert sum(passes[1:]) <= sum(map(len, expected)) / 0.75 < len(inputs) * MAX_TOKENS


def plain_beam_search(t5, inputs, mask, width):
    """One row, with no cache: the rule of transformers 4.44, whose stopping test later versions changed."""
    running, finished = [(0.0, [])], []
    for length in range(1, MAX_TOKENS + 1):
        ids = torch.tensor([[0, *tokens] for _, tokens in running], device=inputs.device)
        rows = {"inputs_embeds": inputs.expand(len(ids), -1, -1), "attention_mask": mask.expand(len(ids), -1)}
        scores = t5(decoder_input_ids=ids, **rows).logits[:, -1].log_softmax(-1).tolist()
        longer = [(s + p, [*ts, t]) for (s, ts), row in zip(running, scores, strict=True) for t, p in enumerate(row)]
        longer.sort(reverse=True)
        finished = sorted(finished + [(s / length, ts) for s, ts in longer[:width] if ts[-1] == END], reverse=True)
        running = [entry for entry in longer if entry[1][-1] != END][:width]
        if len(finished) >= width and finished[width - 1][0] >= longer[0][0] / length:
            running = []
            break
    return [ts for _, ts in sorted(finished + [(s / MAX_TOKENS, ts) for s, ts in running], reverse=True)[:width]]


@pytest.mark.parametrize(("family", "width"), [("t5", 2), ("t5-1.1", 4), ("umt5", 3)])
@torch.no_grad()
def test_beams_match_a_plain_search(family, width, lean):
    t5, (inputs, mask) = random_t5(family), random_inputs(10)
    expected = [plain_beam_search(t5, *row, width) for row in zip(inputs, mask, strict=True)]
    assert beam_decode(lean(t5), inputs, mask, width) == expected


def test_packed_weights_follow_changes(lean):
    t5, (inputs, mask) = random_t5("t5-1.1"), random_inputs()
    before = greedy_decode(lean(t5), inputs, mask)
    t5.lm_head.weight.data.neg_()
    assert greedy_decode(lean(t5), inputs, mask) == generated(t5, inputs, mask) != before
    t5.load_state_dict(random_t5("t5-1.1").state_dict())
    assert greedy_decode(lean(copy.deepcopy(t5)), inputs, mask) == greedy_decode(lean(t5), inputs, mask)
    assert greedy_decode(lean(t5), inputs, mask) == generated(t5, inputs, mask)


def test_adapters_count(lean):
    peft = pytest.importorskip("peft")
    t5, (inputs, mask) = random_t5("t5"), random_inputs()
    before = generated(t5, inputs, mask)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v", "wo"], init_lora_weights=False), t5)
    assert greedy_decode(lean(t5), inputs, mask) == generated(t5, inputs, mask) != before


def test_a_packed_product_meets_few_shapes_and_pads_little():
    padded = {count: count + -count % packing._row_step(count) for count in range(1, 2049)}
    assert len(set(padded.values())) < 50 and all(rows <= 1.25 * count for count, rows in padded.items())


def test_a_frozen_linear_layer_computes_what_a_plain_one_does(monkeypatch):
    monkeypatch.setattr(packing, "CPU_SIZE_FACTOR", 1)
    plain, inputs = torch.nn.Linear(256, 300), torch.randn(3, 5, 256)
    frozen = copy.deepcopy(plain)
    packing.use_frozen_linears(frozen)
    assert frozen(inputs).requires_grad
    with torch.no_grad():
        torch.testing.assert_close(frozen(inputs[:, ::2]), plain(inputs[:, ::2]))
