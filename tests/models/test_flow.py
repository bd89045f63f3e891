import json
from collections import Counter

import pytest
import tiny
import torch
from transformers import AutoModel, pipeline

import vdlm_command
from vdlm_hf import PlannerTrainer, PlannerTrainingArguments, VDLMConfig
from vdlm_hf.models.encoder import SpanEncoderConfig
from vdlm_hf.models.vdlm.flow import FlowHead

OPEN, CLOSED = "Ava has a hat.", "Ben has a cup."
RED, BLUE = "The answer is red.", "The answer is blue."


@pytest.fixture(scope="module")
def sampling_folder(latent_only_folder, tmp_path_factory):
    """The trained planner with a flow head added: one prompt has two answers, three to one, and another has one."""
    pairs = [(OPEN, RED)] * 3 + [(OPEN, BLUE)] + [(CLOSED, "The answer is pink.")] * 2
    folder = tmp_path_factory.mktemp("flow")
    args = PlannerTrainingArguments(str(folder), max_steps=300, flow_head=True, save_strategy="no", **tiny.QUIET)
    trainer = PlannerTrainer(str(latent_only_folder), args, [{"prompt": p, "completion": c} for p, c in pairs] * 16)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture
def sampler(sampling_folder):
    return AutoModel.from_pretrained(sampling_folder)


def test_the_steps_carry_noise_to_a_gaussian_given_its_exact_posterior(model):
    class Exact(FlowHead):
        def forward(self, states, means, points, times):
            return means + times * 0.25 / (0.25 * times**2 + (1 - times) ** 2) * (points - times * means)

    config = VDLMConfig(encoder_config=SpanEncoderConfig(**model.encoder.config.to_dict()))
    noise = torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0))
    samples = Exact(config).sample(None, torch.full_like(noise, 3), noise)
    # A few Euler steps fall a little short of the true deviation, 0.5.
    assert float(samples.mean()) == pytest.approx(3, abs=0.02) and 0.43 < samples.std() < 0.5


def test_samples_follow_the_data_where_the_mean_gives_one_text(sampler):
    texts = sampler.generate([OPEN, CLOSED], temperature=1.0, num_return_sequences=200, seed=0).texts
    counts = Counter(texts[:200])
    assert counts[RED] + counts[BLUE] > 190 and 25 < counts[BLUE] < 75
    assert texts[200:].count("The answer is pink.") > 195
    assert len(set(sampler.generate([OPEN] * 20).texts)) == 1


def test_attaching_a_renderer_leaves_an_added_head_as_it_is(model):
    model.add_flow_head()
    before = {name: weight.clone() for name, weight in model.planner.state_dict().items()}
    model.attach_renderer(model.renderer)
    torch.testing.assert_close(model.planner.state_dict(), before, atol=0, rtol=0)


def test_a_lower_temperature_stays_closer_to_the_likeliest_text(sampler):
    counts = [
        sampler.generate(OPEN, temperature=t, num_return_sequences=200, seed=0).texts.count(RED) for t in (0.3, 1)
    ]
    assert counts[0] > counts[1]


def test_a_seed_fixes_samples_whatever_the_batch(sampler):
    options = {"temperature": 1.0, "render": False, "seed": 3}
    alone = sampler.generate(OPEN, num_return_sequences=3, **options).latents
    mixed = sampler.generate([OPEN, CLOSED, OPEN, OPEN], batch_size=2, **options).latents
    torch.testing.assert_close(mixed[[0, 2, 3]], alone, atol=1e-3, rtol=0)
    assert not torch.allclose(alone[0], alone[1], atol=1e-3)
    unseeded = [sampler.generate(OPEN, temperature=1.0, render=False).latents for _ in range(2)]
    assert not torch.equal(*unseeded)


def test_the_pipeline_and_the_command_give_several_samples(sampler, sampling_folder, tmp_path, capsys):
    options = {"temperature": 1.0, "num_return_sequences": 3, "seed": 1}
    expected = sampler.generate([OPEN, CLOSED], **options).texts
    groups = pipeline("diffusion-generation", model=sampler)([OPEN, CLOSED], **options)
    assert [[sample["generated_text"] for sample in group] for group in groups] == [expected[:3], expected[3:]]
    (tmp_path / "in.txt").write_text(f"{OPEN}\n{CLOSED}\n")
    files = {"input": tmp_path / "in.txt", "trace": tmp_path / "trace.html"}
    assert vdlm_command.main(["generate", str(sampling_folder), *tiny.as_flags(options, files)]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["prompt"], row["text"]) for row in rows] == list(
        zip([OPEN] * 3 + [CLOSED] * 3, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1.0}, "--flow_head"),
        ({"temperature": -1}, "at least 0"),
        ({"temperature": float("nan")}, "finite"),
        ({"num_return_sequences": 2}, "one text"),
    ],
)
def test_sampling_that_cannot_work_is_refused(latent_only, options, message):
    with pytest.raises(ValueError, match=message):
        latent_only.generate(OPEN, **options)
