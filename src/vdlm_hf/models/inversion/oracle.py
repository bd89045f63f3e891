"""The encoder as the search uses it: on token ids, with results on the CPU."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from itertools import takewhile

import torch

from ..batching import pad_ids
from ..encoder import SpanEncoder
from ..encoder.pooling import pool
from .vocabulary import Ids, Vocabulary

GRADIENT_ROWS = 32


class Oracle:
    """
    Args:
        prefix: Put before every text, after the encoder's own prefix.
        projected: Whether vectors are the encoder's latents, and not its embeddings.
    """

    def __init__(self, encoder: SpanEncoder, prefix: str = "", projected: bool = False) -> None:
        self.encoder, self.prefix, self.projected = encoder, prefix, projected
        # A prefix's last space may belong to the text's first token.
        pairs = zip(*encoder.windows.ids([f"{prefix}a", f"{prefix}the"]), strict=False)
        has_prefix = bool(prefix or encoder.config.prefix)
        self.opening = tuple(a for a, _ in takewhile(lambda pair: has_prefix and pair[0] == pair[1], pairs))
        self.capacity = encoder.windows.capacity - len(self.opening)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.encoder.tokenizer, self.encoder.config.text_config.vocab_size)  # type: ignore[union-attr]

    @property
    def token_table(self) -> torch.Tensor:
        return self.encoder.backbone.get_input_embeddings().weight.detach()

    def embeddings(self, texts: Sequence[Ids]) -> torch.Tensor:
        return self.encoder.pooled([self.opening + text for text in texts]).cpu()

    def as_vectors(self, embeddings: torch.Tensor) -> torch.Tensor:
        return (self.encoder.project(embeddings) if self.projected else embeddings).cpu()

    def __call__(self, texts: Sequence[Ids]) -> torch.Tensor:
        return self.as_vectors(self.embeddings(texts))

    def gradients(
        self, texts: Sequence[Ids], directions: torch.Tensor, transform: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        """For each text, how its `transform`ed vector moves along its direction with each token's input embedding."""
        encoder, backbone, layer = self.encoder, self.encoder.backbone, self.encoder.config.layer
        first, found = len(encoder.windows.opening) + len(self.opening), {}
        order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        for rows in (order[start : start + GRADIENT_ROWS] for start in range(0, len(order), GRADIENT_ROWS)):
            windows = [encoder.windows.frame(self.opening + texts[row]) for row in rows]
            with torch.enable_grad():
                ids, mask = pad_ids(windows, encoder.windows.pad_id, backbone.device)
                inputs = backbone.get_input_embeddings()(ids).detach().requires_grad_()
                output = backbone(inputs_embeds=inputs, attention_mask=mask.long(), output_hidden_states=True)
                states = output.last_hidden_state if layer is None else output.hidden_states[layer]
                vectors = self.as_vectors(encoder.head(pool(states, mask, encoder.config.pooling).to(encoder.device)))
                (gradients,) = torch.autograd.grad(transform(vectors), inputs, directions[rows])
            for row, gradient in zip(rows, gradients.float().cpu(), strict=True):
                found[row] = gradient[first : first + len(texts[row])]
        return [found[row] for row in range(len(texts))]

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        rows = self.encoder.windows.ids([self.prefix + text for text in texts])
        return [tuple(row[len(self.opening) :]) for row in rows]

    def decode(self, ids: Ids, model: str = "") -> str | None:
        """A text that is read as `ids`, or `None` if the tokenizer would split it otherwise.

        What the encoder cannot see, such as case and spacing, is copied from `model` where the two agree.
        """
        spaced = self.plain(ids)
        tidy = self.encoder.tokenizer.clean_up_tokenization(spaced)
        texts = [self._spelt_like(ids, model) if model else tidy, tidy, spaced]
        texts = [variant for text in texts for variant in (text.strip(), text)]
        return next((text for text, read in zip(texts, self.encode(texts), strict=True) if read == ids), None)

    def plain(self, ids: Ids) -> str:
        return self.encoder.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _spelt_like(self, ids: Ids, model: str) -> str:
        read = self.encoder.tokenizer(model, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends, parts = [0, *(end for _, end in read.get("offset_mapping", ()))], []
        if len(ends) <= len(read.input_ids):
            return model
        for change, a, b, i, j in SequenceMatcher(None, read.input_ids, ids, autojunk=False).get_opcodes():
            plain = self.plain(ids[:j])[len(self.plain(ids[:i])) :]
            if change == "equal":
                copied = model[ends[a] : ends[b]]
                parts.append(" " + copied if plain.startswith(" ") and copied[:1].isalnum() else copied)
            else:
                parts.append(self.encoder.tokenizer.clean_up_tokenization(plain))
        return "".join(parts)
