"""Hands a text to one of transformers' streamers while the text grows."""

import re

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer
from transformers.generation import BaseStreamer

# Up to the last word that whitespace follows. What comes later cannot change these tokens.
WHOLE_WORDS = re.compile(r".*[^\W_](?=\s)", re.DOTALL)


class SpanStream:
    """Streams one text. The pieces join to exactly the text that `end` is given.

    A `TextStreamer` is handed text, because its own tokenizer may be the encoder's, which loses case and spacing. Any
    other streamer is handed ids of `tokenizer`: the prompt's as [1, length], and then each piece's as [length].
    """

    def __init__(self, streamer: BaseStreamer, tokenizer: PreTrainedTokenizerBase, prompt: str) -> None:
        if not all(callable(getattr(streamer, name, None)) for name in ("put", "end")):
            raise ValueError(
                f"`streamer` needs `put` and `end` methods, which a {type(streamer).__name__} lacks. "
                "Pass a transformers.TextStreamer or TextIteratorStreamer."
            )
        self.streamer, self.tokenizer = streamer, tokenizer
        self.sent, self.sent_ids = "", 0
        self.shown_prompt = ""
        if not isinstance(streamer, TextStreamer):
            streamer.put(self._ids(prompt)[None])
        elif prompt and not streamer.skip_prompt:
            streamer.on_finalized_text(prompt, stream_end=False)
            self.shown_prompt = prompt

    def update(self, text: str) -> None:
        """Send what is new in `text`, the settled left part of the whole."""
        if not (piece := self._advance(text)):
            return
        if isinstance(self.streamer, TextStreamer):
            self.streamer.on_finalized_text(piece, stream_end=False)
        elif settled := WHOLE_WORDS.match(text):
            self._put_ids(settled[0])

    def end(self, text: str) -> None:
        """Send the rest of the whole `text`, and close the stream."""
        if isinstance(self.streamer, TextStreamer):
            self.streamer.on_finalized_text(self._advance(text), stream_end=True)
        else:
            self._advance(text)
            self._put_ids(text)
            self.streamer.end()

    def _put_ids(self, text: str) -> None:
        # Tokenised alone, a piece would begin with a space that the text does not have.
        if len(new := self._ids(text)[self.sent_ids :]):
            self.streamer.put(new)
            self.sent_ids += len(new)

    def _advance(self, text: str) -> str:
        if not text.startswith(self.sent):
            raise RuntimeError(f"{self.sent!r} has been streamed, but the text became {text!r}.")
        piece = text[len(self.sent) :] if self.sent else gap(self.shown_prompt, text) + text
        self.sent = text
        return piece

    def _ids(self, text: str) -> torch.Tensor:
        return torch.tensor(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.long)


def gap(prompt: str, text: str) -> str:
    """The whitespace that keeps a text from running into its prompt. Punctuation that closes a phrase needs none."""
    return " " if prompt[-1:].strip() and text[:1].strip() and text[0] not in ",.;:!?" else ""
