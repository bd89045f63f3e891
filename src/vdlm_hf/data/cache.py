"""The encoder's outputs, computed once and memory-mapped from disk."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import PartialState
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm

from ..models.batching import batches_by_length
from ..models.encoder import SpanEncoder
from ..writing import write_atomically

# A shard is the unit of finished work: an interruption loses at most one.
SHARD_TOKENS = 1 << 16
Ids = Sequence[Sequence[int]]


class Shard(NamedTuple):
    """A file with `lengths` vectors for the texts at `indices`."""

    path: Path
    indices: list[int]
    lengths: list[int]
    width: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return sum(self.lengths) * self.width * self.dtype.itemsize

    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.nbytes

    def mapped(self) -> torch.Tensor:
        size = sum(self.lengths) * self.width
        return torch.from_file(str(self.path), size=size, dtype=self.dtype).view(-1, self.width)


class CachedRows:
    """For each text, a [length, width] view into the shard that holds it."""

    def __init__(self, count: int) -> None:
        self.shards: list[torch.Tensor] = []
        self.places = [(0, 0, 0)] * count

    def add(self, shard: torch.Tensor, indices: list[int], lengths: list[int]) -> None:
        for index, length, end in zip(indices, lengths, accumulate(lengths), strict=True):
            self.places[index] = (len(self.shards), end - length, end)
        self.shards.append(shard)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> torch.Tensor:
        shard, start, end = self.places[index]
        return self.shards[shard][start:end]

    def stack(self, indices: Sequence[int]) -> torch.Tensor:
        return torch.cat([self[index] for index in indices])


class LiveEncoding:
    """Stands in for the cache when rows are seen once: nothing is written, and prompts are encoded in `forward`."""

    def __init__(self, encoder: SpanEncoder) -> None:
        self.encoder = encoder

    def spans(self, spans: Sequence[str]) -> CachedRows:
        rows = CachedRows(len(spans))
        rows.add(self.encoder(spans, project=False).cpu(), list(range(len(spans))), [1] * len(spans))
        return rows

    def prompts(self, ids: Ids) -> None:
        return None


class EncodingCache:
    """Shards named by a hash of their tokens, the encoder and the precision. Processes and runs can share a folder.

    Args:
        folder: Default: `assets/vdlm_hf` in the Hugging Face cache. It can be deleted whenever no run is using it.
        bf16: Encode in mixed precision.
        max_prompt_bytes: The disk budget for one set of prompts.
    """

    def __init__(
        self,
        encoder: SpanEncoder,
        folder: str | Path | None,
        bf16: bool,
        max_prompt_bytes: float,
        progress: bool = True,
    ) -> None:
        if encoder.config.backbone_fingerprint is None:
            raise ValueError("This encoder has random weights. Build it with SpanEncoder.from_backbone.")
        root = Path(folder) if folder else cached_assets_path("vdlm_hf")
        self.folder = root / f"{encoder.config.backbone_fingerprint}-{'bf16' if bf16 else 'fp32'}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.encoder, self.bf16, self.max_prompt_bytes, self.progress = encoder, bf16, max_prompt_bytes, progress

    def spans(self, spans: Sequence[str]) -> CachedRows:
        """One fp32 embedding for each span, from before the projection."""
        ids, width = self.encoder.span_ids(spans), self.encoder.config.embedding_size
        shards = self._shards("spans", ids, [1] * len(ids), width, torch.float32)
        return self._rows("spans", ids, shards, self.encoder.pooled)

    def prompts(self, ids: Ids) -> CachedRows | None:
        """bf16 token states for each prompt. `None` if they exceed the budget, or would nearly fill the disk."""
        lengths = [sum(map(len, self.encoder.windows.windows(row))) for row in ids]
        shards = self._shards("prompts", ids, lengths, self.encoder.config.token_size, torch.bfloat16)
        # Its own finished shards count as room, so that a resumed run decides as its first part did.
        needed, written = sum(shard.nbytes for shard in shards), sum(s.nbytes for s in shards if s.is_whole())
        room = max(written, (shutil.disk_usage(self.folder).free + written) / 2)
        if needed > min(self.max_prompt_bytes, room):
            return None
        return self._rows("prompts", ids, shards, lambda rows: torch.cat(self.encoder.token_states(rows)))

    def _shards(self, kind: str, ids: Ids, lengths: list[int], width: int, dtype: torch.dtype) -> list[Shard]:
        shards = []
        for indices in batches_by_length([len(row) + 2 for row in ids], SHARD_TOKENS):
            key = hashlib.sha256(str([self.encoder.config.window, *(ids[i] for i in indices)]).encode()).hexdigest()
            path = self.folder / f"{kind}-{key[:32]}.bin"
            shards.append(Shard(path, indices, [lengths[i] for i in indices], width, dtype))
        return shards

    def _rows(self, kind: str, ids: Ids, shards: list[Shard], encode: Callable[[Ids], torch.Tensor]) -> CachedRows:
        device = torch.device(self.encoder.backbone_device or self.encoder.device)
        # Each process starts with its own share, then waits at the locks of the others' shares.
        state = PartialState() if PartialState._shared_state else None
        own = shards[state.process_index :: state.num_processes] if state else []
        missing = {shard.path: shard for shard in own + shards if not shard.is_whole()}
        for shard in tqdm(missing.values(), f"Encoding {kind}", disable=not (self.progress and missing)):
            with FileLock(shard.path.with_suffix(".lock")):
                if not shard.is_whole():
                    with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                        values = encode([ids[i] for i in shard.indices]).to("cpu", shard.dtype)
                    write_atomically(shard.path, values.contiguous().view(torch.uint8).numpy().data)
        rows = CachedRows(len(ids))
        for shard in shards:
            rows.add(shard.mapped(), shard.indices, shard.lengths)
        return rows


Encoding = EncodingCache | LiveEncoding
