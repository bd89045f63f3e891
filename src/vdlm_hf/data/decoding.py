"""A file's bytes as text."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SAMPLE_BYTES = 1 << 24
WINDOWS = "cp1252"


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def suffix_of(path: Path) -> str:
    return uncompressed(path).suffix.lower()


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file is read is reported with its name."""
    try:
        yield
    except UnicodeDecodeError as error:
        place = error.object[max(0, error.start - 20) : error.end + 20]
        raise ValueError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text throughout: see {place!r}. Save it as UTF-8."
        ) from error
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"{path} is cut short or damaged ({error}). Fetch or compress it again.") from error
    except RecursionError:
        raise ValueError(f"{path} nests lists or objects hundreds deep. Flatten or remove that row.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A text file, perhaps compressed."""
    with errors_naming(path), DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        encoding = _encoding(file.read(SAMPLE_BYTES))
        file.seek(0)
        yield io.TextIOWrapper(file, encoding)


def _encoding(sample: bytes) -> str:
    unicode = json.detect_encoding(sample)
    # One valid UTF-8 character rules out a code page. A guess would turn a damaged file into mojibake, with no error.
    if unicode != "utf-8" or sample.isascii() or not sample.decode(errors="ignore").isascii():
        return unicode
    evidence = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    return WINDOWS if from_bytes(evidence, cp_isolation=[WINDOWS]) else unicode
