"""`generate`: from prompts to plans to text."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.generation import BaseStreamer

from ..batching import batches_by_length, length_mask
from ..conversations import Prompts, as_prompts
from ..draws import RowDraws
from ..encoder.tokenization import excerpt
from ..generation import SettingsGenerationMixin, evaluation_mode
from ..vec2text.embedding import HypothesisEmbedder
from ..vec2text.tokenization import decode_texts
from .batch import BatchGeneration, FixedSpans, Request
from .candidates import CANDIDATE_SETTINGS, SURE_SCORE, keep_best
from .outputs import VDLMGenerationOutput
from .settings import VDLMGenerationConfig
from .streaming import SpanStream

# Long prompts make batches smaller, so that memory stays flat. A CPU gains nothing from large ones.
CPU_TOKENS_PER_ROW, ACCELERATOR_TOKENS_PER_ROW = 64, 256
BYTES_PER_TOKEN, MOST_CHARACTERS_PER_TOKEN = 5, 12
# A wider beam makes batches smaller.
ORDINARY_BEAM = 4
SHORTER_PROMPT = "Shorten the prompt, or raise `max_prompt_tokens`."


class VDLMGenerationMixin(SettingsGenerationMixin):
    config: Any
    device: torch.device
    encoder: Any
    planner: Any
    renderer: Any
    tokenizer: Any

    @property
    def renders_in_context(self) -> bool:
        return self.renderer is not None and self.renderer.reads_context

    @torch.no_grad()
    def generate(
        self,
        prompts: Prompts | torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        input_ids: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        fixed_spans: Sequence[FixedSpans | None] | FixedSpans | None = None,
        latents: torch.Tensor | None = None,
        span_mask: torch.Tensor | None = None,
        streamer: BaseStreamer | None = None,
        generation_config: VDLMGenerationConfig | None = None,
        **overrides: Any,
    ) -> VDLMGenerationOutput:
        """Plan and render one text per prompt. Other keywords override the `VDLMGenerationConfig`.

        Args:
            prompts: A string or a conversation, a list of those, or ids from `tokenizer` (also as `input_ids`).
            token_type_ids: Not used. Accepted so that a tokenizer's output can be passed whole.
            fixed_spans: For each prompt, spans that its plan must keep: a dict from slot to text, or a list with
                `None` at each slot to fill, which also fixes the length. For a single prompt, one dict or list.
            latents, span_mask: A plan for each prompt, shaped as in the output, to render in place of the planner's.
            streamer: Gets one prompt's text from left to right, as its spans become final.
        """
        if not isinstance(generation_config, VDLMGenerationConfig | None):
            raise ValueError("`generation_config` must be a VDLMGenerationConfig. Or pass its settings as keywords.")
        settings = (generation_config or self.generation_config).overridden(**overrides)
        self._require_parts(settings)
        tries_others = settings.render and self.renders_in_context and not settings.sampling_temperature
        tries_others &= latents is None
        if overrides.get("best_of", 1) > 1 and not tries_others:
            raise ValueError(
                "`best_of` needs a renderer that reads its context, `render`, and no sampling or `latents`."
            )
        if isinstance(prompts, Mapping) and "input_ids" in prompts:
            prompts, attention_mask = prompts["input_ids"], prompts.get("attention_mask")
        if (given := input_ids if prompts is None else prompts) is None or not (prompts is None or input_ids is None):
            raise ValueError("Pass either prompts or input_ids. For no prompt, pass an empty string.")
        texts, rows, is_single = self._read_prompts(given, attention_mask)
        fixed: Any = [fixed_spans] if is_single else fixed_spans or [None] * len(rows)
        if isinstance(fixed, Mapping) or len(fixed) != len(rows):
            raise ValueError(f"`fixed_spans` must be a list with one entry for each of the {len(rows)} prompts.")
        if fixed_spans and latents is not None:
            raise ValueError("Pass either `fixed_spans` or `latents`. For a span's latent, call `model.encoder`.")
        requests = map(Request, texts, rows, fixed, self._given_plans(latents, span_mask, len(rows)))
        samples = [request for request in requests for _ in range(settings.num_return_sequences)]
        stream = None
        if streamer is not None:
            if len(samples) != 1 or not settings.render:
                raise ValueError("A `streamer` follows one rendered text. Pass one prompt, and ask for one sequence.")
            stream = SpanStream(streamer, self.renderer.tokenizer, texts[0])
        # The renderer has a mode of its own after it has trained alone.
        with evaluation_mode(self), evaluation_mode(self.renderer if self.renders_in_context else self):
            keys = _sample_keys([sample.prompt if self.renders_in_context else sample.ids for sample in samples])
            if settings.best_of == 1 or not tries_others:
                return self._generate_in_batches(samples, keys, settings, stream)
            output = self._generate_in_batches(samples, keys, settings, None)
            self._try_other_texts(samples, output, settings)
        if stream and output.texts:
            stream.end(output.texts[0])
        return output

    def _try_other_texts(
        self, requests: list[Request], output: VDLMGenerationOutput, settings: VDLMGenerationConfig
    ) -> None:
        rows, count = (output.scores < SURE_SCORE).nonzero()[:, 0].tolist(), settings.best_of - 1
        if rows:
            keys = [key for row in rows for key in _sample_keys([requests[row].prompt] * count)]
            sampling = settings.overridden(**CANDIDATE_SETTINGS, seed=settings.seed or 0)
            samples = [requests[row] for row in rows for _ in range(count)]
            keep_best(self, requests, output, rows, self._generate_in_batches(samples, keys, sampling, None))  # type: ignore[arg-type]

    def _require_parts(self, settings: VDLMGenerationConfig) -> None:
        if settings.render and self.renderer is None:
            raise ValueError("This planner has no renderer. Train or attach one, or pass render=False for latents.")
        if settings.max_new_tokens and not settings.render:
            raise ValueError("`max_new_tokens` counts rendered tokens, and `render` is off. Leave one of them out.")
        if settings.num_return_sequences > 1 and not settings.is_random:
            raise ValueError(
                "At `temperature` 0 a prompt has one text. Pass do_sample=True, or set `num_return_sequences` to 1."
            )
        if settings.sampling_temperature and not (settings.render and self.renders_in_context):
            if self.planner.flow is None:
                raise ValueError(
                    "Sampling needs a renderer that reads its context, with `render` on, or a flow head. Train with "
                    "--renderer_context true or --flow_head true."
                )
            if settings.top_k or settings.top_p < 1:
                raise ValueError("A flow head samples latents, so `top_p` and `top_k` do nothing. Use `temperature`.")

    def _generate_in_batches(
        self, requests: list[Request], keys: list[int], settings: VDLMGenerationConfig, stream: SpanStream | None
    ) -> VDLMGenerationOutput:
        in_context, seed = self.renders_in_context, settings.seed
        # What the encoder reads as one unknown token can be long to a renderer.
        lengths = [max(len(r.ids), in_context * len(r.prompt.encode()) // BYTES_PER_TOKEN) for r in requests]
        if seed is None:
            seed = int(torch.randint(2**62, ())) if settings.is_random else 0
        shape = (len(requests), self.config.num_slots)
        tensors: dict[str, Any] = {
            "latents": torch.zeros(*shape, self.encoder.config.output_size, device=self.device),
            "span_mask": torch.zeros(shape, dtype=torch.bool, device=self.device),
            "confidences": torch.zeros(shape, device=self.device),
            "scores": torch.zeros(len(requests), dtype=torch.float64),
        }
        names = ["texts", "steps"] * settings.render + ["trace"] * settings.output_trace
        lists: dict[str, list[Any]] = {name: [None] * len(requests) for name in names}
        embedder, max_rows = HypothesisEmbedder(self.encoder), settings.batch_size
        max_rows = max(1, max_rows * ORDINARY_BEAM // max(settings.sequence_beam_width, ORDINARY_BEAM))
        max_tokens = max_rows * (CPU_TOKENS_PER_ROW if self.device.type == "cpu" else ACCELERATOR_TOKENS_PER_ROW)
        for batch in batches_by_length(lengths, max_tokens, max_rows):
            draws = RowDraws(seed, [keys[i] for i in batch])
            output = BatchGeneration(self, [requests[i] for i in batch], settings, draws, embedder).run(stream)  # type: ignore[arg-type]
            embedder.forget_if_full()
            for name, tensor in tensors.items():
                tensor[batch] = output[name]
            for name, values in lists.items():
                for index, value in zip(batch, output[name], strict=True):
                    values[index] = value
        return VDLMGenerationOutput(**lists, **tensors)

    def _given_plans(
        self, latents: torch.Tensor | None, span_mask: torch.Tensor | None, count: int
    ) -> Sequence[torch.Tensor | None]:
        """Each prompt's [spans, size] latents."""
        if latents is None and span_mask is None:
            return [None] * count
        slots, size = self.config.num_slots, self.encoder.config.output_size
        if latents is not None and span_mask is not None and latents.shape == (*span_mask.shape, size):
            lengths = span_mask.sum(-1)
            fits = span_mask.ndim == 2 and len(lengths) == count and ((lengths > 0) & (lengths <= slots)).all()
            if fits and span_mask.bool().equal(length_mask(lengths, span_mask.shape[1])) and latents.isfinite().all():
                return latents[span_mask.bool()].split(lengths.tolist())
        raise ValueError(
            f"`latents` must be finite and of shape [{count}, slots, {size}], with a `span_mask` that is true at each "
            f"plan's first 1 to {slots} slots, as in the output of `generate`."
        )

    def prompt_ids(
        self, prompts: Prompts | torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> list[list[int]]:
        """The encoder's tokens for each prompt, without padding or special tokens. An error past the limit."""
        return self._read_prompts(prompts, attention_mask)[1]

    def _ids_within_limits(self, texts: list[str]) -> list[list[int]]:
        limit, longest = self.config.max_prompt_tokens, max(texts, key=len, default="")
        # The encoder skips spaces and reads a long unknown word as one token, but such a renderer reads every byte.
        if self.renders_in_context and len(longest) > (characters := limit * MOST_CHARACTERS_PER_TOKEN):
            raise ValueError(
                f"The text {excerpt(longest)} is longer than the limit of {limit} tokens, or {characters} "
                f"characters. {SHORTER_PROMPT}"
            )
        return self.encoder.windows.ids_within(texts, limit, SHORTER_PROMPT)

    def _read_prompts(
        self, prompts: Prompts | torch.Tensor, attention_mask: torch.Tensor | None
    ) -> tuple[list[str], list[list[int]], bool]:
        """Each prompt's text, the encoder's ids for it, and whether one prompt was given outside a list."""
        windows, limit, is_single = self.encoder.windows, self.config.max_prompt_tokens, False
        if not isinstance(prompts, torch.Tensor):
            texts, is_single = as_prompts(prompts)
            return texts, self._ids_within_limits(texts), is_single
        tokenizer, ids = self.tokenizer, torch.atleast_2d(prompts)
        mask = torch.ones_like(ids) if attention_mask is None else torch.atleast_2d(attention_mask)
        closing = () if self.renders_in_context else windows.closing
        if attention_mask is None and tokenizer.pad_token_id not in (None, *closing):
            mask = ids != tokenizer.pad_token_id
        if ids.is_floating_point() or mask.shape != ids.shape or ((ids < 0) | (ids >= len(tokenizer))).any():
            raise ValueError("`input_ids` must come from this model's tokenizer, with a mask of the same shape.")
        rows = [row[keep].tolist() for row, keep in zip(ids.cpu(), mask.bool().cpu(), strict=True)]
        texts = decode_texts(tokenizer, rows)
        if self.renders_in_context:
            return texts, self._ids_within_limits(texts), False
        rows = [windows.unframe(row) for row in rows]
        if any(len(row) > limit for row in rows):
            raise ValueError(f"A prompt is longer than the limit of {limit} tokens. {SHORTER_PROMPT}")
        return texts, rows, False


def _sample_keys(rows: Sequence[str | list[int]]) -> list[int]:
    """What a row's random draws depend on: its prompt, and how often that prompt came before."""
    keys, seen = [], Counter[bytes]()
    for row in rows:
        digest = hashlib.sha256(str(row).encode()).digest()[:8]
        keys.append((int.from_bytes(digest) + seen[digest]) % 2**64)
        seen[digest] += 1
    return keys
