import json

import pytest
import tiny

from vdlm_command import main
from vdlm_hf import VDLMForLatentDiffusion

TURNS = [{"role": "user", "content": "Hi there"}, {"role": "model", "content": "Secret answer"}]
FILES = {
    "model.jsonl": json.dumps({"messages": TURNS}),
    "messages.csv": 'messages\n"' + json.dumps(TURNS).replace('"', '""') + '"\n',
    "tabs.txt": "prompt\tcompletion\nHi there\tSecret answer\n",
    "alpaca.json": json.dumps([{"instruction": "Hi there", "input": "", "output": "Secret answer"}]),
    "plain.txt": "Hi there\n",
}


@pytest.fixture(scope="module")
def diffusion_folder(tmp_path_factory):
    model = tiny.tiny_ssm(max_position_embeddings=64)
    model.save_pretrained(folder := tmp_path_factory.mktemp("diffusion"))
    return folder


def generate(folder, path, text, *flags):
    path.write_text(text)
    return main(["generate", str(folder), "--input", str(path), *flags])


@pytest.mark.parametrize("name", FILES)
def test_a_reference_never_reaches_the_prompt(trained_folder, tmp_path, capsys, name):
    assert generate(trained_folder, tmp_path / name, FILES[name]) == 0
    assert json.loads(capsys.readouterr().out)["prompt"] == "Hi there"


@pytest.mark.parametrize("folder", ["trained_folder", "diffusion_folder"])
def test_a_prompt_that_cannot_be_read_is_found_before_any_output(request, tmp_path, capsys, folder):
    folder = request.getfixturevalue(folder)
    capsys.readouterr()
    assert generate(folder, tmp_path / "a.txt", "Hi\n" * 6 + "red " * 5000, "--batch_size", "1") == 1
    printed = capsys.readouterr()
    assert "Row 7: " in printed.err and not printed.out
    assert main(["generate", str(folder), "--prompt", "caf\udce9"]) == 1
    assert "not UTF-8 text at character 4" in capsys.readouterr().err


def test_results_are_written_before_later_prompts_are_answered(trained_folder, tmp_path, capsys, monkeypatch):
    written, plain = [], VDLMForLatentDiffusion.generate

    def watched(*args, **kwargs):
        written.append(capsys.readouterr().out.count("\n"))
        return plain(*args, **kwargs)

    monkeypatch.setattr(VDLMForLatentDiffusion, "generate", watched)
    assert generate(trained_folder, tmp_path / "a.txt", "Hi\n" * 9, "--batch_size", "1") == 0
    assert written == [0, 4, 4]
