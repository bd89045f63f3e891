import json
from pathlib import Path

import pytest
import tiny
from tiny_diffusion import PROMPT, masked_model
from transformers import AutoModel, GPT2Config, GPT2LMHeadModel, TextGenerationPipeline, TextIteratorStreamer, pipeline
from transformers.pipelines import PIPELINE_REGISTRY

import vdlm_command
import vdlm_hf  # noqa: F401

STORED = Path(__file__).parents[1] / "checkpoints"
CHAT = [{"role": "user", "content": PROMPT}]


@pytest.fixture(params=["planner", "masked"])
def folder(request, tmp_path):
    if request.param == "planner":
        return request.getfixturevalue("trained_folder")
    model = masked_model()
    model.generation_config = model.generation_config.overridden(max_new_tokens=6, num_steps=2, seed=0)
    model.save_pretrained(tmp_path)
    return tmp_path


def test_strings_lists_and_chats(folder):
    generate, output = pipeline("text-generation", model=folder), AutoModel.from_pretrained(folder).generate(PROMPT)
    (text,), (sample,) = output.texts, generate(PROMPT)
    assert sample["generated_text"] == f"{PROMPT} {text}"
    assert sample["score"] == pytest.approx(output.scores.item())
    assert generate(PROMPT, return_full_text=False)[0]["generated_text"] == text
    assert generate([PROMPT]) == [[sample]]
    answered = [sample | {"generated_text": [*CHAT, {"role": "assistant", "content": text}]}]
    assert generate(CHAT) == generate({"messages": CHAT}) == answered
    assert generate([CHAT]) == [answered]
    assert generate(CHAT, return_full_text=False)[0]["generated_text"] == text
    assert pipeline("diffusion-generation", model=folder)(CHAT)[0]["generated_text"] == text


def test_the_options_of_transformers(folder):
    generate = pipeline("text-generation", model=folder, return_full_text=False)
    results = generate([PROMPT, CHAT, PROMPT], do_sample=True, top_p=0.9, num_return_sequences=2, batch_size=2)
    assert [len(samples) for samples in results] == [2, 2, 2]
    whole, short = (generate(PROMPT, do_sample=False, max_new_tokens=n)[0]["generated_text"] for n in (16, 2))
    assert len(short) < len(whole)
    streamer = TextIteratorStreamer(generate.tokenizer, skip_prompt=True, timeout=1)
    assert generate(PROMPT, streamer=streamer)[0]["generated_text"] == "".join(streamer)
    with pytest.raises(ValueError, match="Use `max_new_tokens`"):
        generate(PROMPT, max_length=30)


def test_a_prompt_with_blanks_is_not_repeated():
    model = masked_model()
    (sample,) = pipeline("text-generation", model=model, tokenizer=model.tokenizer)("ava has a [MASK] hat", seed=0)
    assert sample["generated_text"] == model.generate("ava has a [MASK] hat", seed=0).texts[0]


def test_an_adapter(monkeypatch):
    monkeypatch.chdir(STORED)
    expected = json.loads(Path("vdlm-adapter-format-1/expected.json").read_text())
    generate = pipeline("text-generation", model="vdlm-adapter-format-1", dtype="float32", return_full_text=False)
    assert [samples[0]["generated_text"] for samples in generate(expected["prompts"])] == expected["texts"]


def test_other_models_get_the_stock_pipeline(tmp_path):
    tokenizer = tiny.tiny_tokenizer(framed=False)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **tiny.BACKBONES["gpt2"])).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    generate, options = pipeline("text-generation", model=tmp_path), {"do_sample": False, "max_new_tokens": 4}
    assert type(generate) is TextGenerationPipeline
    assert generate("ava", **options) == TextGenerationPipeline(model, tokenizer)("ava", **options)
    generate.save_pretrained(tmp_path / "again")
    assert not list(tmp_path.rglob("*.py"))
    with pytest.raises(Exception, match="which tokenizer"):
        pipeline("text-generation", model=model)
    task = PIPELINE_REGISTRY.check_task("text-generation")[1]
    assert [loader.__name__ for loader in task["pt"]] == ["AutoModelForCausalLM"]
    assert task["default"]["model"] and task["type"] == "text"


def test_the_command_gives_scores(folder, tmp_path, capsys):
    output = AutoModel.from_pretrained(folder).generate(PROMPT)
    assert vdlm_command.main(["generate", str(folder), "--prompt", PROMPT]) == 0
    printed = capsys.readouterr()
    assert printed.out == output.texts[0] + "\n"
    assert f"score: {output.scores.item():.3g}\n" in printed.err
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": CHAT}))
    assert vdlm_command.main(["generate", str(folder), "--input", str(tmp_path / "in.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(output.scores.item())
