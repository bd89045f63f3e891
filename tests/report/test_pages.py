import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from tiny_diffusion import PROMPT, masked_model

import vdlm_command
from vdlm_hf.report import write_trace, write_training_report
from vdlm_hf.report.charts import BOTTOM, LEFT, RIGHT, TOP, line_chart

HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7 * 7 }} & 'é'"


class Page(HTMLParser):
    """Every element's tag and attributes, with the text that opens it."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.open = [], {"text": ""}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.open = {"tag": tag, "text": "", **dict(attributes)}
        self.elements.append(self.open)

    def handle_endtag(self, tag):
        self.open = {"text": ""}

    def handle_data(self, text):
        self.open["text"] += text

    def find(self, *classes):
        return [element for element in self.elements if set(classes) <= set(element.get("class", "").split())]

    def texts(self, *classes):
        return [element["text"] for element in self.find(*classes)]


def read_page(path):
    page = Page(path.read_text(encoding="utf-8"))
    assert not [element for element in page.elements if {"src", "href"} & set(element)]
    return page


def test_the_plan_page_shows_every_filling_and_correction(model, tmp_path):
    output = model.generate([PROMPT, HOSTILE], output_trace=True, num_revisions=1)
    write_trace(tmp_path / "trace.html", model, [PROMPT, HOSTILE], output)
    page = read_page(tmp_path / "trace.html")
    commitments = [c for row in output.trace for c in sorted(row, key=lambda c: c.slot)]
    assert page.texts("span") == [c.text for c in commitments]
    cosines = [f"{hypothesis.cosine:.3f}" for c in commitments for hypothesis in c.hypotheses]
    assert list(filter(None, page.texts("number"))) == cosines
    shares = [float(bar["style"].split()[1].rstrip("%")) for bar in page.find("bar")]
    assert shares == pytest.approx([100 * c.confidence for c in commitments], abs=0.06)
    assert len(page.find("replaced")) == sum(c.revision for c in commitments) > 0
    assert HOSTILE in page.texts("text")


def test_the_plan_page_shows_given_spans_and_unrendered_latents(latent_only, tmp_path):
    model = latent_only
    options = {"fixed_spans": [HOSTILE[:9], None], "anchor": False, "num_revisions": 1}
    output = model.generate(PROMPT, output_trace=True, **options)
    write_trace(tmp_path / "trace.html", model, PROMPT, output)
    spans = read_page(tmp_path / "trace.html").texts("span")
    assert spans == [HOSTILE[:9], "a latent, never rendered", output.steps[0][1]]
    with pytest.raises(ValueError, match="output_trace=True"):
        write_trace(tmp_path / "trace.html", model, PROMPT, model.generate(PROMPT))


def test_the_command_traces_what_it_prints_and_says_what_it_leaves_out(trained_folder, rows_file, tmp_path, capsys):
    path = tmp_path / "trace.html"
    assert vdlm_command.main(["generate", str(trained_folder), "--input", rows_file, "--trace", str(path)]) == 0
    rows, page = [json.loads(line) for line in capsys.readouterr().out.splitlines()], read_page(path)
    assert len(rows) == 96
    assert page.texts("span") == [span for row in rows[:50] for span in row["steps"]]
    assert "The first 50 of 96 prompts." in page.texts("faint")


def test_the_token_page_reveals_the_printed_sample(tmp_path, capsys):
    masked_model().save_pretrained(tmp_path)
    path, prompt = tmp_path / "trace.html", "ava [MASK] [MASK] [MASK] [MASK] hat"
    options = ["--trace", str(path), "--order", "confidence", "--num_steps", "2"]
    assert vdlm_command.main(["generate", str(tmp_path), "--prompt", prompt, *options]) == 0
    page = read_page(path)
    assert page.texts("text") == [prompt, capsys.readouterr().out.removesuffix("\n")]
    frames = [int(token["data-frame"]) for token in page.find("token")]
    assert (frames[:2], sorted(frames[2:-1]), frames[-1]) == ([0, 0], [1, 1, 2, 2], 0)


def test_a_trace_replaces_only_an_earlier_page(trained_folder, tmp_path, capsys):
    command = ["generate", str(trained_folder), "--prompt", PROMPT, "--trace", str(tmp_path / "page.html")]
    assert [vdlm_command.main(command), vdlm_command.main(command)] == [0, 0]
    (tmp_path / "page.html").write_text("mine")
    assert vdlm_command.main(command) == 1
    assert "Choose another name" in capsys.readouterr().err
    assert (tmp_path / "page.html").read_text() == "mine"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_slider_replays_a_revision_in_a_browser(model, tmp_path):
    path, output = tmp_path / "trace.html", model.generate(PROMPT, output_trace=True, num_revisions=1)
    write_trace(path, model, PROMPT, output)
    drag = """<script>
    const slider = document.querySelector("input"), counts = [];
    for (let frame = 0; frame <= slider.max; frame++) {
      slider.value = frame;
      slider.dispatchEvent(new Event("input"));
      const spans = [...document.querySelectorAll(".filling:not(.replaced) > .span")];
      counts.push(spans.filter(span => span.checkVisibility({visibilityProperty: true})).length);
    }
    document.body.innerHTML = `<p class="counts">${JSON.stringify(counts)}</p>`;
    </script>"""
    path.write_text(path.read_text(encoding="utf-8") + drag, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, path.as_uri()], capture_output=True, text=True, check=True).stdout
    spans = len(output.steps[0])
    assert json.loads(Page(shown).texts("counts")[0]) == [*range(spans + 1), spans - 1, spans]


def test_a_chart_spans_its_frame_and_counts_what_it_cannot_draw():
    chart = line_chart("loss", {"train": [(0, 100.0), (5, 10.0), (7, float("nan")), (10, 1.0)]})
    assert chart.lines["train"] == [(LEFT, TOP), ((LEFT + RIGHT) / 2, (TOP + BOTTOM) / 2), (RIGHT, BOTTOM)]
    assert (chart.is_logarithmic, chart.non_finite) == (True, 1)
    assert line_chart("reward", {"train": [(0, 0.0)]}).lines["train"] == [(LEFT, (TOP + BOTTOM) / 2)]
    assert line_chart("loss", {"train": [(1, float("inf"))]}).lines["train"] == []


def test_the_report_has_scores_curves_and_samples(tmp_path):
    history = [
        {"step": 1, "epoch": 0.5, "loss": 2.0},
        {"step": 2, "eval_loss": 1.5, "eval_runtime": 3.0},
        {"step": 2, "train_loss": 2.0, "train_samples_per_second": 9.0},
    ]
    predictions = [
        {"prompt": "a", "reference": "first", "text": "second"},
        {"prompt": "a", "reference": "second", "text": "second"},
        {"prompt": HOSTILE, "reference": "right", "text": HOSTILE},
    ]
    path = tmp_path / "report.html"
    histories = {"planner": history, "renderer": []}
    write_training_report(path, histories=histories, metrics={"bleu": 12.345678}, predictions=predictions)
    page = read_page(path)
    assert [element["text"] for element in page.elements if element["tag"] in ("dd", "b")] == ["12.35", "loss"]
    assert sum(element["tag"] == "polyline" for element in page.elements) == 2
    assert [text.strip() for text in page.texts("text")] == ["a", "second", "second", HOSTILE, HOSTILE, "right"]
