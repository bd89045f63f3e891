"""The docs' Python snippets run. Those of a page share a namespace."""

import json
import re
from pathlib import Path

import pytest
import tiny
from transformers import AutoConfig

import vdlm_command
from vdlm_hf.data.word_problems import word_problems
from vdlm_hf.models.encoder import DEFAULT_ENCODER

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# That snippet needs gpt2-large.
TOO_LARGE_TO_RUN = "evaluate.load("


def snippets(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if TOO_LARGE_TO_RUN not in block]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A folder with small stand-ins for the models that the docs name."""
    try:
        AutoConfig.from_pretrained(DEFAULT_ENCODER)
    except OSError:
        pytest.skip(f"{DEFAULT_ENCODER} cannot be downloaded")
    folder = tmp_path_factory.mktemp("docs")
    (folder / "tests").symlink_to(ROOT / "tests")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in word_problems(100, 0)["train"]))
    run = {"dataset_name": folder / "rows.jsonl", "output_dir": folder / "runs" / "quickstart", "max_steps": 150}
    assert vdlm_command.main(["train", *tiny.as_flags(run, {"rl_steps": 0}, tiny.PLANNER, tiny.RENDERER)]) == 0
    diffusion = tiny.tiny_ssm(max_position_embeddings=1024)
    diffusion.generation_config.num_steps = 2
    diffusion.save_pretrained(folder / "models" / "mdlm")
    return folder


def test_snippets_run(workspace, monkeypatch, subtests):
    monkeypatch.chdir(workspace)
    for page in PAGES:
        namespace = {}
        with subtests.test(page.name):
            for snippet in snippets(page):
                exec(compile(snippet, page.name, "exec"), namespace)
    assert (workspace / "trace.html").is_file() and (workspace / "runs" / "model" / "model.safetensors").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
