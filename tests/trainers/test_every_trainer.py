"""What must hold for the planner, renderer and RL trainers alike."""

import copy
import itertools
import shutil

import pytest
import tiny
import torch
from datasets import Dataset, IterableDataset
from peft import LoraConfig, PeftModel
from transformers import AutoModel

ROWS = tiny.colour_rows()
PPO = {"estimator": "ppo", "use_value_network": True, "num_iterations": 2, "num_generations": 2, "explore": "all"}
RUNS = {
    "planner": ("planner", {"prompt_dropout": 0.1}),
    "renderer": ("renderer", {"corrector_share": 0.5}),
    "pathwise": ("rl", {"extras": {"sft_dataset": ROWS}}),
    "ppo": ("rl", PPO),
    "spans": (
        "rl",
        {"estimator": "spans", "temperature": 3.0, "num_generations": 2, "num_iterations": 2, "beta": 0.1},
    ),
}


def weights(trainer):
    extra = getattr(trainer, "value_network", None)
    return trainer.model.state_dict() | (extra.state_dict() if extra else {})


@pytest.mark.parametrize("stop_at", [3, 7])
@pytest.mark.parametrize("run", RUNS)
def test_resuming_gives_the_weights_of_an_unbroken_run(build, trained_folder, interrupt, tmp_path, run, stop_at):
    stage, settings = RUNS[run]

    def trainer(folder):
        start = str(trained_folder) if stage == "rl" else None
        return build(stage, start, folder=folder, max_steps=9, save_steps=1, lr_scheduler_type="constant", **settings)

    unbroken = trainer("unbroken")
    unbroken.train()
    broken = trainer("broken")
    broken.add_callback(interrupt(stop_at))
    with pytest.raises(KeyboardInterrupt):
        broken.train()
    # As if it had been killed while writing the next checkpoint.
    torn = shutil.copytree(
        tmp_path / "broken" / f"checkpoint-{stop_at}", tmp_path / "broken" / f"checkpoint-{stop_at + 1}"
    )
    (torn / "model.safetensors").write_bytes(b"torn")
    (torn / "trainer_state.json").write_text("{")
    for _ in range(2):  # The second time, the run is already at its end.
        resumed = trainer("broken")
        resumed.train(resume_from_checkpoint=True)
        torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert stage != "renderer" or resumed.model.config.corrector_is_trained


@pytest.mark.parametrize("run", RUNS)
def test_accumulation_gives_the_update_of_one_large_batch(build, model, run):
    stage, settings = RUNS[run]
    settings = settings | {"optim": "sgd", "learning_rate": 0.1, "warmup_steps": 0, "max_grad_norm": 0, "max_steps": 2}
    settings.pop("prompt_dropout", None)
    settings |= {"renderer_dropout": 0} if stage == "renderer" else {}
    # Below full trust a row can get its neighbour's latents, so the split would matter.
    model.renderer.context().trust.fill_(1)
    results = []
    for size, steps in ((32, 1), (8, 4)):
        trainer = build(
            stage,
            copy.deepcopy(model),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            **settings,
        )
        start = copy.deepcopy(weights(trainer))
        trainer.train()
        results.append(
            torch.cat([(weight.float() - start[name].float()).flatten() for name, weight in weights(trainer).items()])
        )
    assert (results[0] - results[1]).norm() < 1e-3 * results[0].norm()


@pytest.mark.parametrize("stage", ["planner", "renderer", "rl"])
def test_an_endless_stream_trains_and_is_read_as_needed(build, model, stage):
    read = []

    def endless():
        for row in itertools.cycle(ROWS):
            read.append(1)
            yield row

    torch.manual_seed(0)
    part = model.renderer.hypothesizer if stage == "renderer" else model.planner
    for name, weight in part.named_parameters():
        weight.data += weight.data.std(correction=0) * torch.randn_like(weight) * 0.7 * ("layer" in name)
    settings = {"stream_sample_rows": 96, "max_steps": 30, "logging_steps": 5}
    trainer = build(
        stage,
        model,
        IterableDataset.from_generator(endless),
        **settings,
        **({"corrector_share": 0} if stage == "renderer" else {}),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    assert len(read) < 40_000


def test_a_stream_needs_a_length(build):
    with pytest.raises(ValueError, match="needs `max_steps`"):
        build("planner", rows=Dataset.from_list(ROWS).to_iterable_dataset(), max_steps=-1)


@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize("stage", ["planner", "renderer", "rl"])
def test_adapters_save_load_and_merge_and_spare_the_encoder(build, trained_folder, model, tmp_path, stage, targets):
    base = trained_folder
    if stage == "renderer":
        model.renderer.save_pretrained(base := tmp_path / "renderer")
    config = LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM")
    trainer = build(stage, str(base), extras={"peft_config": config})
    trainer.train()
    trainer.save_model()
    adapted = [name for name, _ in trainer.model.named_parameters() if "lora_" in name]
    assert adapted and not [name for name in adapted if "text_model" in name]
    assert (tmp_path / "out" / "adapter_model.safetensors").is_file()

    def output(model):
        model = model.cpu().eval()
        if stage == "renderer":
            return model(embeddings=model.embed("red"), labels=torch.tensor([[5, 6, 1]])).logits
        return model.generate("Ava has a red hat.", render=False).latents

    expected = output(trainer.model)
    assert not torch.allclose(output(AutoModel.from_pretrained(base)), expected, atol=1e-3)
    wrapped = PeftModel.from_pretrained(AutoModel.from_pretrained(base), tmp_path / "out")
    continued = build(stage, str(tmp_path / "out"), folder="next").model
    for loaded in (
        AutoModel.from_pretrained(tmp_path / "out"),
        wrapped,
        copy.deepcopy(wrapped).merge_and_unload(),
        continued,
    ):
        torch.testing.assert_close(output(loaded), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("stage", ["planner", "renderer"])
def test_an_adapter_whose_base_is_not_saved_anywhere_is_merged(build, trained_folder, tmp_path, stage):
    rows = [*ROWS, {"prompt": "no", "completion": "red\n\n\nblue\npink\ngreen", "answer": ""}]
    trainer = build(stage, str(trained_folder), rows, extras={"peft_config": LoraConfig(r=2)})
    trainer.train()
    trainer.save_model()
    assert not (tmp_path / "out" / "adapter_config.json").exists()
    trained, prompts = (
        (trainer.planner if stage == "renderer" else trainer.model).cpu(),
        [row["prompt"] for row in ROWS[:9]],
    )
    assert AutoModel.from_pretrained(tmp_path / "out").generate(prompts).texts == trained.generate(prompts).texts
