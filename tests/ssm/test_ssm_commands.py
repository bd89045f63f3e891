import json
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModel

import vdlm_command
from vdlm_hf.hub.cards import write_card

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train_script(tokenizer, tmp_path, monkeypatch):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("w1 w2 w3 w4\n" * 50)

    def run(*flags):
        common = f"--tokenizer_name {tmp_path}/tokenizer --dataset_name {corpus} --eval_dataset_name {corpus}"
        quick = f"--output_dir {tmp_path}/run --max_steps 12 --learning_rate 0.02 --warmup_steps 0"
        monkeypatch.setattr(sys, "argv", ["train_ssm.py", *common.split(), *quick.split(), *map(str, flags)])
        runpy.run_path(str(EXAMPLES / "train_ssm.py"), run_name="__main__")
        assert json.loads((tmp_path / "run" / "eval_results.json").read_text())["eval_ppl"] < 48
        return AutoModel.from_pretrained(tmp_path / "run")

    return run


def test_convert_writes_a_loadable_model_once(golden_folder, golden, tokenizer, tmp_path, capsys):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    flags = f"--output_dir {tmp_path}/out --tokenizer {tmp_path}/tokenizer --feedback slerp --feedback_lambda 0.3"
    command = ["convert", str(golden_folder), *flags.split()]
    assert vdlm_command.main(command) == 0
    model = AutoModel.from_pretrained(tmp_path / "out")
    logits = model(golden["input_ids"].cpu(), feedback_rows=torch.ones(3).bool()).logits
    torch.testing.assert_close(logits, golden["slerp_fixed_logits"].cpu(), atol=1e-4, rtol=0)
    assert model.tokenizer.mask_token_id == 96
    assert vdlm_command.main(command) == 1
    assert "not an empty folder" in capsys.readouterr().err


def test_a_file_of_prompts_gives_a_line_for_each_sample(golden_model, tmp_path, capsys):
    prompts = ["w1 [MASK] w2", "", ""]
    golden_model().save_pretrained(tmp_path)
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    files = {"input": tmp_path / "in.jsonl", "trace": tmp_path / "trace.html"}
    settings = {"num_steps": 4, "seed": 0, "batch_size": 1, "num_return_sequences": 2}
    assert vdlm_command.main(["generate", str(tmp_path), *tiny.as_flags(files, settings)]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["prompt"] for row in rows] == [prompt for prompt in prompts for _ in range(2)]
    assert rows[0]["text"].split()[::2] == ["w1", "w2"] and len({row["text"] for row in rows[2:]}) == 4


def test_the_script_trains_from_scratch(train_script):
    sizes = ["--hidden_size", "16", "--num_hidden_layers", "1", "--max_position_embeddings", "12"]
    model = train_script("--config", EXAMPLES / "configs" / "ssm_small.yaml", *sizes)
    assert (model.config.hidden_size, model.config.vocab_size, model.config.learns_lambda) == (16, 97, True)


def test_the_cards_config_fine_tunes_a_public_checkpoint(train_script, golden_folder):
    card = EXAMPLES / "configs" / "ssm_card.yaml"
    model = train_script("--config", card, "--model_name_or_path", golden_folder, "--gradient_accumulation_steps", 1)
    assert model.config.feedback == "slerp" and model.lambda_head.raw_scale != 0


@pytest.mark.parametrize("is_saved", [False, True])
def test_the_script_trains_an_adapter_that_finds_its_base(
    train_script, golden_model, golden_folder, tmp_path, is_saved
):
    golden_model("none").save_pretrained(tmp_path / "base")
    model = train_script("--use_peft", "--model_name_or_path", tmp_path / "base" if is_saved else golden_folder)
    assert model.layers[0].up_proj.lora_B["default"].weight.any()
    assert (tmp_path / "run" / "base").exists() != is_saved


def test_the_script_starts_from_a_pretrained_lms_own_weights(backbone, tmp_path, monkeypatch):
    (tmp_path / "corpus.txt").write_text("ava has a red hat\n" * 20)
    run = {"model_name_or_path": backbone("llama"), "dataset_name": tmp_path / "corpus.txt", "max_steps": 1}
    flags = tiny.as_flags(run, {"output_dir": tmp_path / "run", "learning_rate": 1e-6})
    monkeypatch.setattr(sys, "argv", ["train_ssm.py", *flags])
    runpy.run_path(str(EXAMPLES / "train_ssm.py"), run_name="__main__")
    trained, start = AutoModel.from_pretrained(tmp_path / "run").lm.model, AutoModel.from_pretrained(backbone("llama"))
    torch.testing.assert_close(trained.layers.state_dict(), start.layers.state_dict(), atol=1e-5, rtol=0)


def test_the_cards_snippet_runs_and_names_no_local_path(golden_model, golden_folder, tmp_path, monkeypatch, capsys):
    model = golden_model()
    model.save_pretrained(tmp_path)
    write_card(model, tmp_path, dataset_name="", metrics={}, settings={})
    card = (tmp_path / "README.md").read_text()
    assert "`slerp` over the top 3" in card and str(golden_folder) not in card
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(card.split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.startswith("w")
