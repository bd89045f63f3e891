"""The per-stage scripts, as users launch them."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModel, LlamaConfig, T5Config

from vdlm_hf import PlannerTrainingArguments, VDLMConfig, VDLMForLatentDiffusion, Vec2TextConfig
from vdlm_hf.cli.parsing import parse_options
from vdlm_hf.models.encoder import SpanEncoderConfig
from vdlm_hf.trainers.sizing import planner_shape

EXAMPLES = Path(__file__).parents[2] / "examples"
STAGES = ["planner", "renderer", "tracerl", "ssm"]


@pytest.fixture
def flags(encoder_folder, trained_folder, rows_file, tmp_path):
    def flags(stage, folder, **settings):
        own = {
            "planner": {"encoder": encoder_folder, **tiny.PLANNER},
            "renderer": {"encoder": encoder_folder, "corrector_share": 0.5, **tiny.RENDERER},
            "tracerl": {
                "model_name_or_path": trained_folder,
                "sft_dataset_name": rows_file,
                "use_value_network": True,
            },
            "ssm": {"model_name_or_path": tmp_path / "ssm"},
        }[stage]
        if stage == "ssm" and not (tmp_path / "ssm").exists():
            tiny.tiny_ssm().save_pretrained(tmp_path / "ssm")
        common = {"dataset_name": rows_file, "output_dir": tmp_path / folder, "use_cpu": True, "max_steps": 2}
        return [str(EXAMPLES / f"train_{stage}.py"), *tiny.as_flags(tiny.QUIET | own | common | settings)]

    return flags


def run_here(argv):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", argv)
        return runpy.run_path(argv[0], run_name="__main__")


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("stage", STAGES)
def test_two_processes_match_one_with_the_same_global_batch(flags, tmp_path, stage):
    # Plain SGD shows a difference in the gradients at its true size.
    settings = {"optim": "sgd", "learning_rate": 0.1, "warmup_steps": 0, "max_grad_norm": 0}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port]
    launch += ["--config_file", str(EXAMPLES / "accelerate_configs" / "ddp.yaml")]
    split = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    subprocess.run(
        [*launch, *flags(stage, "two", **settings, **split)], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert (tmp_path / "two" / "checkpoint-2" / "rng_state_1.pth").is_file()
    assert "| processes | 2 |" in (tmp_path / "two" / "README.md").read_text().replace("`", "")

    run_here(flags(stage, "one", **settings))
    run_here(flags(stage, "still", **settings | {"learning_rate": 0}))
    one, two, still = (
        torch.cat([w.flatten() for w in weights(tmp_path / name).values()]) for name in ("one", "two", "still")
    )
    assert (one - two).norm() < 2e-3 * (one - still).norm()


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_script_resumes_to_the_same_weights(flags, tmp_path, stage):
    settings = {"max_steps": 24, "save_steps": 1, "resume_from_checkpoint": "last"}
    process = subprocess.Popen([sys.executable, *flags(stage, "killed", **settings)])
    # The folder appears as the checkpoint starts to be written, so the kill lands inside it or just after.
    while process.poll() is None and not (tmp_path / "killed" / "checkpoint-5").exists():
        time.sleep(0.001)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    run_here(flags(stage, "killed", **settings))
    run_here(flags(stage, "whole", **settings))
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_script_killed_while_it_builds_the_cache_resumes_to_the_same_weights(flags, tmp_path):
    # Killed with its second shard written but not yet in place, and with that shard's lock held.
    dying = (
        "import os, runpy, sys; calls = []; sys.argv = sys.argv[1:];"
        "os.fsync = lambda _: os.kill(os.getpid(), 9) if calls else calls.append(1);"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    argv = flags("planner", "killed", cache_dir=tmp_path / "cache")
    assert subprocess.run([sys.executable, "-c", dying, *argv]).returncode == -signal.SIGKILL
    (finished,) = (tmp_path / "cache").rglob("*.bin")
    written = finished.stat().st_mtime_ns
    run_here(argv)
    run_here(flags("planner", "whole"))
    assert finished.stat().st_mtime_ns == written and not list((tmp_path / "cache").rglob("*.partial"))
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_streaming_with_an_adapter(flags, tmp_path, trained_folder, rows_file, stage):
    settings = {"dataset_streaming": True, "use_peft": True, "eval_dataset_name": rows_file, "max_steps": 5}
    trainer_flags = flags(stage, "out", **settings)
    run_here(trainer_flags)
    assert json.loads((tmp_path / "out" / "eval_results.json").read_text())
    assert all(weight.isfinite().all() for weight in AutoModel.from_pretrained(tmp_path / "out").parameters())
    with pytest.raises(ValueError, match="already holds a run"):
        run_here(trainer_flags)


def test_the_papers_recipe_on_the_meta_device():
    config_file = str(EXAMPLES / "configs" / "paper_planner.yaml")
    (args,) = parse_options([PlannerTrainingArguments], ["--config", config_file])
    encoder = SpanEncoderConfig(text_config=LlamaConfig(), stored=False, embedding_size=4096, latent_size=1024)
    t5_large = T5Config(d_model=1024, d_ff=4096, num_layers=24, num_heads=16)
    renderer = Vec2TextConfig(encoder_config=encoder, hypothesizer_config=t5_large, corrector_config=t5_large)
    shape = planner_shape(args, 10**7, torch.device("meta"))
    with torch.device("meta"):
        model = VDLMForLatentDiffusion(
            VDLMConfig(encoder_config=encoder, renderer_config=renderer, num_slots=32, **shape)
        )
        inputs = {"latents": torch.empty(2, 32, 1024), "masked": torch.empty(2, 32, dtype=torch.bool)}
        assert model(prompt_states=torch.empty(2, 100, 4096), **inputs).latents.shape == (2, 32, 1024)
    per_layer = 4 * 2048**2 + 4 * 2048 * 256 + 2 * 2048 * 4096
    assert 22 * per_layer < model.planner.num_parameters() < 1.02 * 22 * per_layer
    assert model.encoder.num_parameters() == 0


def test_the_papers_code_path_with_a_decoder_encoder_and_t5_small(tmp_path, rows_file):
    try:
        T5Config.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("t5-small cannot be downloaded")
    small = {
        "planner": {
            "encoder": tiny.tiny_encoder_folder(tmp_path / "gpt2", "gpt2"),
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "intermediate_size": 64,
            "num_slots": 3,
        },
        "renderer": {
            "model_name_or_path": tmp_path / "planner",
            "renderer_backbone": "google-t5/t5-small",
            "optim": "sgd",
            "save_strategy": "no",
        },
    }
    for stage, settings in small.items():
        common = {
            "config": EXAMPLES / "configs" / f"paper_{stage}.yaml",
            "dataset_name": rows_file,
            "output_dir": tmp_path / stage,
        }
        short = {"max_steps": 2, "per_device_train_batch_size": 2}
        run_here([str(EXAMPLES / f"train_{stage}.py"), *tiny.as_flags(common, settings, short)])
    model = AutoModel.from_pretrained(tmp_path / "renderer")
    assert model.encoder.text_model is None and model.renderer.config.corrector_is_trained
    assert len(model.generate("Ava has a red hat.", num_corrections=1).steps[0]) >= 1


def test_the_papers_rl_recipe_runs(flags, tmp_path, trained_folder):
    run_here(flags("tracerl", "out", config=EXAMPLES / "configs" / "paper_tracerl.yaml", sigma=1.5))
    name = "planner.latent_head.weight"
    assert not torch.equal(weights(tmp_path / "out")[name], weights(trained_folder)[name])


def test_a_script_saves_before_it_evaluates_and_counts_overlap(flags, tmp_path, rows_file, monkeypatch):
    run_here(flags("planner", "scored", eval_dataset_name=rows_file))
    assert json.loads((tmp_path / "scored" / "eval_results.json").read_text())["overlapping_prompts"] == 96
    assert "96 of the evaluation prompts" in (tmp_path / "scored" / "README.md").read_text()
    monkeypatch.setattr("vdlm_hf.PlannerTrainer.evaluate", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_here(flags("planner", "failed", eval_dataset_name=rows_file))
    torch.testing.assert_close(weights(tmp_path / "failed"), weights(tmp_path / "scored"), atol=0, rtol=0)


def test_a_reward_is_imported_from_the_working_directory(flags, tmp_path, monkeypatch, rows_file):
    (tmp_path / "own_rewards.py").write_text("def length(completions):\n    return list(map(len, completions))\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    settings = {"reward_funcs": "own_rewards.length", "use_value_network": False, "num_generations": 2}
    run_here(flags("tracerl", "out", eval_dataset_name=rows_file, **settings))
    mean = sum(len(row["completion"]) for row in tiny.colour_rows()) / 96
    assert json.loads((tmp_path / "out" / "eval_results.json").read_text())["eval_reward"] == pytest.approx(mean, 0.05)
