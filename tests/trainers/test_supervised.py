import pytest
import tiny
import torch
from datasets import Dataset
from transformers import AutoModel, T5Config, T5ForConditionalGeneration

from vdlm_hf import SpanEncoder, VDLMForLatentDiffusion
from vdlm_hf.models.draws import RowDraws
from vdlm_hf.models.vec2text.tokenization import train_tokenizer
from vdlm_hf.trainers.muon import MuonWithAdamW, parameter_groups
from vdlm_hf.trainers.noise import blurred

ROWS = tiny.colour_rows()
SPANS = sorted({line.strip() for row in ROWS for line in row["completion"].split("\n")})


def exact_share(model, rows):
    texts = model.generate([row["prompt"] for row in rows]).texts
    return sum(text == row["completion"] for text, row in zip(texts, rows, strict=True)) / len(rows)


def test_the_planner_learns_and_only_it_changes(build, model):
    fresh = VDLMForLatentDiffusion.from_encoder(model.encoder, hidden_size=64, num_attention_heads=2, num_slots=3)
    fresh.attach_renderer(model.renderer)
    frozen = {name: weight.clone() for name, weight in fresh.renderer.state_dict().items()}
    trainer = build("planner", fresh, ROWS[::2] + ROWS[1::4], max_steps=100, learning_rate=0.01)
    before = trainer.evaluate(ROWS[3::4])
    assert exact_share(fresh, ROWS[::2]) < 0.1
    trainer.train()
    assert exact_share(fresh, ROWS[::2]) > 0.9
    assert trainer.evaluate(ROWS[3::4])["eval_stop_loss"] < before["eval_stop_loss"] * 2
    assert all(torch.equal(weight.cpu(), frozen[name]) for name, weight in fresh.renderer.state_dict().items())


def test_stage_one_then_fine_tuning_on_new_words(build, tmp_path):
    prose = [{"text": f"{name} has a {thing}. It is a {thing} too."} for name in tiny.NAMES for thing in tiny.THINGS]
    pretrained = build("planner", rows=prose, max_steps=40)
    pretrained.train()
    history = pretrained.state.log_history
    assert history[-2]["loss"] < 0.8 * history[0]["loss"]
    renderer = build("renderer", pretrained.model, prose, folder="stage1", max_steps=20, **tiny.RENDERER)
    renderer.train()
    renderer.save_model()

    rows = [{"prompt": f"What is {c}?", "completion": f"Zq: {{{c}}}\n\tyes\n\t{c} é"} for c in tiny.COLOURS] * 8
    tuned = build("planner", str(tmp_path / "stage1"), rows, folder="sft", max_steps=80)
    tuned.train()
    build("renderer", tuned.model, rows, folder="sft", max_steps=250, noise_level=0.1).train()
    assert tuned.model.config.num_slots == 3
    assert tuned.model.generate([row["prompt"] for row in rows[:4]]).texts == [row["completion"] for row in rows[:4]]


def test_prompts_over_the_disk_budget_give_the_same_loss(build, model):
    losses = [build("planner", model, max_cache_gb=budget).evaluate(ROWS)["eval_loss"] for budget in (1, 0)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


def test_noise_makes_the_renderer_robust(build):
    def noisy_exact_share(**noise):
        trainer = build("renderer", latent_size=24, max_steps=200, corrector_share=0, **noise)
        trainer.train()
        assert trainer.evaluate(ROWS)["eval_exact_match"] > 0.9
        latents = trainer.model.embed(SPANS * 10).cpu()
        noisy = latents + 0.8 * RowDraws(0, range(len(latents))).normal(24)
        texts = trainer.model.invert(noisy, max_encoder_calls=0).texts
        return sum(map(str.__eq__, texts, SPANS * 10)) / len(latents)

    assert noisy_exact_share() > noisy_exact_share(paper_noise=0.0) + 0.05


def test_the_corrector_improves_on_a_weak_hypothesizer(build):
    trainer = build("renderer", latent_size=24, max_steps=160, corrector_share=0.9)
    trainer.train()
    renderer = trainer.model
    renderer.generation_config.max_encoder_calls = 0
    right = [sum(map(str.__eq__, renderer.invert(renderer.embed(SPANS), num_steps=n).texts, SPANS)) for n in (0, 3)]
    assert right[0] < len(SPANS) / 2 and right[1] > 0.9 * len(SPANS)


def test_blur_adds_no_more_than_its_level_and_shrinks():
    latents = torch.ones(4000, 64)
    noisy = blurred(latents, torch.zeros(64), 1.0, 0.8, RowDraws(0, range(4000)))
    assert 0.7 < noisy.std(1).quantile(0.999) < 0.95 and noisy.std(1).min() < 0.01
    sigmas = torch.linspace(0, 0.8, 1000)
    assert float(noisy.mean()) == pytest.approx(float(1 - (sigmas**2 / (1 + sigmas**2)).mean() / 2), abs=0.005)


def test_an_error_that_is_there_already_counts_toward_the_blur():
    errors = torch.tensor([0.0, 0.16, 1.0]).repeat(2000)[:, None]
    noisy = blurred(torch.zeros(6000, 64), torch.zeros(64), 1.0, 0.8, RowDraws(0, range(6000)), errors)
    untouched = (noisy == 0).all(1).float().view(-1, 3).mean(0)
    assert untouched.tolist() == pytest.approx([0, 0.5, 1], abs=0.04)


def test_rate_factors_scale_the_steps_of_matching_parameters():
    def steps(factors):
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 8)
        before = [parameter.clone() for parameter in layer.parameters()]
        layer(torch.randn(16, 8)).square().sum().backward()
        MuonWithAdamW(parameter_groups(layer, 0.0, factors), 0.01, (0.9, 0.98), 1e-8).step()
        return torch.stack([(new - old).norm() for new, old in zip(layer.parameters(), before, strict=True)])

    assert (steps({"weight": 0.5, "bias": 3.0}) / steps({})).tolist() == pytest.approx([0.5, 3], rel=1e-3)


def test_our_optimizer_matches_torchs_muon_and_adamw():
    torch.manual_seed(0)
    starts = [torch.randn(16, 24), torch.randn(48, 16), torch.randn(9)]
    ours, theirs = ([start.clone().requires_grad_() for start in starts] for _ in range(2))
    groups = [{"params": ours[:2], "muon": True, "weight_decay": 0.1}, {"params": ours[2:]}]
    optimizers = [
        MuonWithAdamW(groups, 0.01, (0.9, 0.98), 1e-8),
        torch.optim.Muon(theirs[:2], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], 0.01, (0.9, 0.98), weight_decay=0),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, start in zip(ours, theirs, starts, strict=True):
        assert (mine - other).norm() < 0.03 * (other - start).norm()


def test_a_pretrained_backbone_is_the_start_of_both_networks(build, tmp_path, encoder_folder):
    tokenizer = train_tokenizer(SPANS, 300)
    config = T5Config(vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=32, num_layers=1, decoder_start_token_id=0)
    backbone = T5ForConditionalGeneration(config)
    backbone.save_pretrained(tmp_path / "t5")
    tokenizer.save_pretrained(tmp_path / "t5")
    renderer = build("renderer", str(tmp_path / "t5"), encoder=encoder_folder).model
    assert all(
        torch.equal(n.t5.shared.weight.cpu(), backbone.shared.weight)
        for n in (renderer.hypothesizer, renderer.corrector)
    )


def test_a_planner_can_start_on_a_renderer(build, model):
    planner = build("planner", model.renderer, hidden_size=32).model
    assert planner.renderer is model.renderer and planner.config.hidden_size == 32


def test_spans_that_the_encoder_confuses_are_counted(build):
    rows = [{"text": text} for text in ("red hat", "Red  hat", "RED hat", "blue hat")]
    assert build("planner", rows=rows).indistinguishable == 2


@pytest.mark.parametrize("stage", ["planner", "renderer"])
def test_bad_input_fails_before_training(build, stage, trained_folder, tmp_path):
    other = tiny.tiny_encoder_folder(tmp_path / "other", seed=1)
    for model, rows, settings, message in [
        (None, Dataset.from_dict({"prompt": [], "completion": []}), {}, "empty"),
        (None, [{"question": "a"}], {}, "present are: question"),
        (None, [{"prompt": "a", "steps": ["no" * 4000]}], {}, "limit is 4,096"),
        (str(trained_folder), None, {"encoder": other}, "made for another encoder"),
        (str(trained_folder), None, {"latent_size": 5}, "the model to continue from has 24"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(stage, model, rows, **settings)


def test_one_long_completion_gets_the_slots_that_it_needs(build):
    rows = [*ROWS * 2, {"prompt": "no", "completion": " ".join(["Ava sees the greenish hat."] * 3 + ["Yes."] * 7)}]
    assert 3 <= build("planner", rows=rows).model.config.num_slots < 10


def test_the_best_renderer_has_a_trained_corrector(build):
    settings = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "load_best_model_at_end": True}
    trainer = build("renderer", max_steps=20, extras={"eval_dataset": ROWS[:4]}, **settings)
    trainer.train()
    assert trainer.state.best_global_step == 20 and trainer.model.config.corrector_is_trained


def test_divergence_is_an_error(build, encoder_folder):
    model = VDLMForLatentDiffusion.from_encoder(SpanEncoder.from_backbone(encoder_folder), num_hidden_layers=1)
    with pytest.raises(ValueError, match="diverged"):
        build("planner", model, learning_rate=1e30).train()


def test_the_renderer_trainer_saves_its_planner_too(build, model, tmp_path):
    build("renderer", model).save_model()
    assert exact_share(AutoModel.from_pretrained(tmp_path / "out"), ROWS[:8]) == 1


def test_a_vocabulary_cap_may_be_repeated_but_not_lowered(build):
    renderer = build("renderer", renderer_vocab_size=5000).model
    assert 258 < len(renderer.tokenizer) < 5000
    assert build("renderer", renderer, renderer_vocab_size=5000).model is renderer
    with pytest.raises(ValueError, match="`renderer_vocab_size` is 258"):
        build("renderer", renderer, renderer_vocab_size=258)


def test_training_mode_returns_after_each_evaluation(build, model):
    modes = []
    model.planner.prompt_reader.register_forward_hook(lambda module, *_: modes.append(module.training))
    build(
        "planner", model, extras={"eval_dataset": ROWS[:4]}, max_steps=2, eval_strategy="steps", eval_steps=1
    ).train()
    assert modes == [True, False, True, False]
    assert not {"train", "zero_grad"} & set(vars(model))
