from functools import partial

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from huggingface_hub.errors import HfHubHTTPError
from peft import LoraConfig
from tiny_diffusion import PROMPT, masked_model
from transformers import AutoModel

import vdlm_hf
from vdlm_hf.hub.cards import read_card
from vdlm_hf.hub.stamp import is_edited

REPO = "me/trained"


@pytest.fixture
def build(tmp_path, model):
    def build(kind="Planner", start=None, peft_config=None, **settings):
        rows = tiny.colour_rows()[:12]
        defaults = {"max_steps": 2, "per_device_train_batch_size": 4, "hub_model_id": REPO, "save_strategy": "no"}
        args = getattr(vdlm_hf, f"{kind}TrainingArguments")(str(tmp_path / "out"), **tiny.QUIET | defaults | settings)
        start = start or (masked_model() if kind == "SSMMDLM" else model)
        adapter = {"peft_config": peft_config} if peft_config else {}
        return getattr(vdlm_hf, f"{kind}Trainer")(start, args=args, train_dataset=rows, eval_dataset=rows, **adapter)

    return build


def shared_weights(trainer):
    return (trainer.whole_model() or trainer.model).cpu().state_dict()


@pytest.mark.parametrize("kind", ["Planner", "Renderer", "LatentTraceRL", "SSMMDLM"])
def test_every_trainer_pushes_its_model_with_its_scores(hub, build, kind, tmp_path_factory):
    trainer = build(kind, hub_token="hf_anotherFakeToken")
    trainer.train()
    measured = trainer.evaluate()
    trainer.create_model_card(license="mit")
    trainer.push_to_hub(dataset_name="lab/colours")
    files = hub.files(REPO)
    torch.testing.assert_close(AutoModel.from_pretrained(REPO).state_dict(), shared_weights(trainer))
    data = ModelCard(files["README.md"].decode()).data
    assert (data.datasets, data.license) == (["lab/colours"], "mit")
    scores = {f"eval_{result.metric_type}": result.metric_value for result in data.eval_results}
    assert scores == pytest.approx({name: measured[name] for name in scores}, rel=1e-3)
    assert ("vdlm" in data.tags) == (kind != "SSMMDLM")
    assert "training_args.bin" not in files
    for private in (str(tmp_path_factory.getbasetemp()), "hf_anotherFakeToken"):
        assert not any(private.encode() in content for content in files.values())


@pytest.mark.parametrize("kind", ["Planner", "Renderer"])
def test_push_to_hub_uploads_during_training_and_after_it(hub, build, kind):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = build(kind, push_to_hub=True, hub_always_push=True, **saving)
    trainer.train()
    assert isinstance(AutoModel.from_pretrained(REPO), vdlm_hf.VDLMForLatentDiffusion)
    assert hub.messages == ["Training in progress, step 1", "Training in progress, step 2"]
    assert not [name for name in hub.files(REPO) if name.endswith((".bin", ".pt", ".pth"))]
    trainer.save_model()
    assert hub.messages[2:] == ["Model save"]


def test_a_failing_hub_stops_neither_training_nor_saving(hub, build, caplog):
    trainer = build(push_to_hub=True, save_strategy="steps", save_steps=1)
    hub.refuses = "/commit/"
    trainer.train()
    assert "local files are intact" in caplog.text
    with pytest.raises(HfHubHTTPError):
        trainer.save_model()
    saved = AutoModel.from_pretrained(trainer.args.output_dir)
    torch.testing.assert_close(saved.state_dict(), shared_weights(trainer))


def test_a_strategy_that_uploads_pickles_is_refused(hub, build):
    with pytest.raises(ValueError, match="pickled"):
        build(push_to_hub=True, hub_strategy="checkpoint")
    assert not hub.repos


def test_scores_of_earlier_weights_are_left_out(build):
    trainer = build(max_steps=3)
    trainer.train()
    trainer.state.log_history.append({"eval_loss": 0.5, "step": 2})
    trainer.save_model()
    assert "No scores were recorded" in read_card(trainer.args.output_dir)


@pytest.mark.parametrize("base_is_saved", [True, False])
def test_a_planners_adapter_is_pushed_with_its_base_or_merged(hub, build, model, base_is_saved):
    if not base_is_saved:
        model.name_or_path = ""
    trainer = build(peft_config=LoraConfig(), learning_rate=0.01, warmup_steps=0)
    trainer.train()
    trainer.push_to_hub()
    files = hub.files(REPO)
    assert ("adapter_config.json" in files) == (b"is a PEFT adapter" in files["README.md"]) == base_is_saved
    pushed, trained = (
        m.generate(PROMPT, render=False) for m in (AutoModel.from_pretrained(REPO), trainer.model.cpu())
    )
    torch.testing.assert_close(pushed.latents, trained.latents, atol=1e-3, rtol=1e-3)


def test_an_adapter_is_pushed_and_peft_leaves_its_card_alone(hub, build, tmp_path):
    masked_model().save_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["qkv_proj"], init_lora_weights=False)
    trainer = build("SSMMDLM", str(tmp_path / "base"), config)
    trainer.train()
    trainer.save_model()
    generated = read_card(tmp_path / "out")
    assert not is_edited(generated)
    assert str(tmp_path) not in generated
    (tmp_path / "out" / "README.md").write_text(generated + "Mine.\n", encoding="utf-8")
    trainer.push_to_hub(blocking=False).result()
    assert hub.files(REPO)["README.md"].decode() == generated + "Mine.\n"
    ids = torch.arange(8)[None]
    expected = trainer.model.cpu().eval()(input_ids=ids).logits
    torch.testing.assert_close(AutoModel.from_pretrained(REPO)(input_ids=ids).logits, expected)


def test_a_private_push_never_reaches_a_public_repository(hub, build, model):
    def build_private(private):
        build(push_to_hub=True, hub_private_repo=private)

    trainer = build(push_to_hub=True)
    for push in (trainer.push_to_hub, partial(model.push_to_hub, REPO), build_private):
        with pytest.raises(ValueError, match="exists and is public"):
            push(private=True)
    assert not hub.files(REPO)


def test_a_public_repository_is_found_before_training_though_the_push_comes_later(hub, build):
    hub.commit(REPO, {})
    with pytest.raises(ValueError, match="exists and is public"):
        build(hub_private_repo=True, hub_model_id="trained")
    build(hub_private_repo=True, hub_model_id="me/new")
    assert set(hub.repos) == {REPO}


def test_a_card_written_before_saving_gives_the_saved_weights_no_later_scores(build):
    trainer = build()
    trainer.save_model()
    trainer.train()
    trainer.evaluate()
    trainer.create_model_card()
    assert "No scores were recorded" in read_card(trainer.args.output_dir)
    trainer.overlapping_prompts = 12
    trainer.save_model()
    assert "12 of the evaluation prompts also occur" in read_card(trainer.args.output_dir)


def test_a_trainers_adapter_is_as_readable_as_its_config(build, tmp_path):
    build(peft_config=LoraConfig()).save_model()
    assert len({path.stat().st_mode for path in (tmp_path / "out").glob("adapter_*")}) == 1
