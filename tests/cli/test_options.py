"""Flags, YAML files, and how the command ends."""

import io
import os
import sys

import pytest

from vdlm_command import main
from vdlm_hf import PlannerTrainingArguments
from vdlm_hf.cli.flags import with_home_expanded
from vdlm_hf.cli.parsing import parse_options
from vdlm_hf.cli.scripts import ScriptOptions
from vdlm_hf.recipes.vdlm_options import VDLMOptions


@pytest.fixture
def parsed(tmp_path):
    def parsed(text, *flags, classes=(VDLMOptions,)):
        (tmp_path / "run.yaml").write_text(text, encoding="utf-8-sig")
        return parse_options(list(classes), [f"--config={tmp_path / 'run.yaml'}", *flags])

    return parsed


def test_yaml_values_mean_what_flags_would(parsed):
    (options,) = parsed("output_dir: 007\nlearning_rate: 1e-3\nbf16: off\nmax_steps: null\nseed: 1", "--seed", "2")
    assert (options.output_dir, options.learning_rate, options.bf16, options.seed) == ("007", 0.001, False, 2)
    text = "save_strategy: no\nlr_scheduler_kwargs: {num_decay_steps: 3}\nuse_peft: true\nlora_target_modules: q"
    script, args = parsed(f"{text}\nreport_to: []\noutput_dir: a", classes=(ScriptOptions, PlannerTrainingArguments))
    assert (args.save_strategy, args.lr_scheduler_kwargs) == ("no", {"num_decay_steps": 3})
    assert script.lora_target_modules == ["q"]


@pytest.mark.parametrize(
    "line",
    ["seed: true", "seed: 1.5", "seed:", "encoder: [a, b]", "bf16: maybe", "answer_template: {}", "output_dir: b"],
)
def test_a_yaml_value_of_the_wrong_type_is_named(parsed, line):
    with pytest.raises(ValueError, match=f"run.yaml.* `{line.partition(':')[0]}`"):
        parsed(f"output_dir: a\n{line}")


@pytest.mark.parametrize("text", ["", "- a", "a: [", "[" * 5000])
def test_a_file_that_holds_no_settings_is_refused(parsed, text):
    with pytest.raises(ValueError, match=r"must hold lines|not valid YAML"):
        parsed(text)


def test_a_tilde_is_the_home_folder_in_paths_alone(train, tmp_path, monkeypatch, write_rows, rows_file):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    words = ["~/m", "--data=~/a", "--prompt", "~/b", "--answer_template=~/{}"]
    assert with_home_expanded(words) == [f"{tmp_path}/m", f"--data={tmp_path}/a", *words[2:]]
    (tmp_path / "run.yaml").write_text("output_dir: ~/m\ncache_dir: ~/cache")
    assert train(config="~/run.yaml", output_dir=None, max_steps=1, rl_steps=0) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "m", "run.yaml"]
    assert (tmp_path / "m" / "metrics.json").is_file()


@pytest.mark.parametrize(
    "settings, name",
    [
        ({"hub_private_repo": True}, "hub_private_repo"),
        ({"rl_steps": 0, "answer_template": "So {}"}, "answer_template"),
        ({"renderer_steps": 0, "noise_level": 0.1}, "noise_level"),
        ({"renderer_steps": 0, "renderer_hidden_size": 64}, "renderer_hidden_size"),
        ({"renderer_steps": 0, "renderer_context": False}, "renderer_context"),
        (
            {
                "renderer_steps": 0,
                "planner_steps": 0,
                "hidden_size": None,
                "num_hidden_layers": None,
                "encoder": None,
                "pooling": "cls",
            },
            "pooling",
        ),
    ],
)
def test_an_option_without_effect_is_refused(train, trained_folder, capsys, settings, name):
    assert train(model_name_or_path=trained_folder, **settings) == 1
    assert f"`{name}`" in capsys.readouterr().err.splitlines()[-1]


def test_adapter_options_need_an_adapter():
    with pytest.raises(ValueError, match="`lora_r` would have no effect"):
        ScriptOptions(lora_r=4)


def test_a_switch_shows_the_traceback(capsys):
    for flags, is_shown in [([], False), (["--traceback"], True)]:
        assert main(["evaluate", *flags]) == 1
        assert ("Traceback" in capsys.readouterr().err) is is_shown


def test_a_closed_pipe_is_silent(write_rows, monkeypatch, capsys):
    path = str(write_rows("rows.jsonl", [{"text": "a"}]))
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["evaluate", "--task", "inversion", "--data", path, "--predictions", path]) == 141
    assert "pipe" not in capsys.readouterr().err.replace(path, "").lower()


def test_output_is_utf_8_under_a_windows_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    monkeypatch.setattr("vdlm_hf.cli.evaluate.main", lambda flags: print("猫"))
    assert main(["evaluate"]) == 0 and output.getvalue().decode() == "猫\n"
