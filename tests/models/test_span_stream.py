import pytest
import tiny
from transformers import TextIteratorStreamer, TextStreamer

from vdlm_hf.models.vdlm.streaming import SpanStream

TEXT = "Ava sees 🦞.\n  It is a HAT.\n"


def stream_to(streamer, prompt="What is it?"):
    stream = SpanStream(streamer, tiny.tiny_tokenizer(), prompt)
    for length in (0, 11, 11, 26):
        stream.update(TEXT[:length])
    stream.end(TEXT)


@pytest.mark.parametrize(("skip_prompt", "start"), [(True, ""), (False, "What is it? ")])
def test_text_does_not_pass_through_the_lossy_tokenizer(skip_prompt, start, capsys):
    streamer = TextIteratorStreamer(tiny.tiny_tokenizer(), skip_prompt=skip_prompt, timeout=1)
    stream_to(streamer)
    pieces = list(streamer)
    assert "".join(pieces) == start + TEXT
    assert len(pieces) == 4 - skip_prompt
    stream_to(TextStreamer(tiny.tiny_tokenizer(), skip_prompt=skip_prompt))
    assert capsys.readouterr().out == start + TEXT + "\n"


def test_another_streamer_gets_ids():
    class Recorder(list):
        def put(self, ids):
            self.append(ids.tolist())

        def end(self):
            self.append("end")

    stream_to(calls := Recorder())
    prompt, text = tiny.tiny_tokenizer()(["What is it?", TEXT], add_special_tokens=False).input_ids
    assert (calls[0], calls[-1]) == ([prompt], "end")
    assert [token for piece in calls[1:-1] for token in piece] == text


def test_a_streamer_needs_put_and_end():
    with pytest.raises(ValueError, match="TextStreamer"):
        stream_to(print)
