"""Split a text into spans and the whitespace around them, losing nothing."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ..models.vdlm.joining import join_spans

Range = tuple[int, int]

LINE = re.compile(r"\S(?:[^\n\r\t\v\f\x85\u2028\u2029]*\S)?")
CLOSERS = r"[\"')\]”’»」』）]*+"
SENTENCE_END = re.compile(rf"[.!?…؟।]{CLOSERS}(?=\s+(\S))|[。！？](?![。！？]){CLOSERS}")
ABBREVIATION = re.compile(r"(?<![\w'’])(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Fig|Eq|vs|cf|approx|[A-Za-z]\.[A-Za-z]|[A-Z])\.$")
# "3." is more often a sentence's last word than a step's number, so it counts only after punctuation.
MARKER = re.compile(
    r"(?<!\S)(?:\(?([A-Za-z]|\d{1,3})\)|Step (\d{1,3})[:.]|([A-Z])\.|(?:(?<=[.:;?!] )|^)(\d{1,3})\.)(?=\s)"
)
# Places to cut an over-long span, best first: after a clause, between words, after a symbol outside a number.
CUTS = [re.compile(cut) for cut in (r"(?<=[;:,])(?=\s)|(?<=[，；：、])", r"(?<=\S)(?=\s)", r"(?<=[^\w\s])(?!\d)")]


@dataclass(frozen=True)
class SplitText:
    """`separators` has the whitespace before each span, then the whitespace after the last."""

    spans: tuple[str, ...]
    separators: tuple[str, ...]

    def __str__(self) -> str:
        return join_spans(self.spans, self.separators)

    def part(self, start: int, stop: int) -> "SplitText":
        """Some of the spans, each with the whitespace before it. Consecutive parts join to the whole."""
        ending = self.separators[-1] if stop >= len(self.spans) else ""
        return SplitText(self.spans[start:stop], (*self.separators[start : min(stop, len(self.spans))], ending))


def split_text(text: str, min_chars: int = 4, max_chars: int = 160) -> SplitText:
    """Split at lines, tabs, numbered steps, lettered choices and sentences.

    No span is longer than `max_chars`. One shorter than `min_chars` joins a neighbour on its line, if that fits.
    """
    if not 1 <= min_chars <= max_chars:
        raise ValueError(f"Span lengths need 1 <= minimum <= maximum, but are {min_chars} and {max_chars}.")
    ranges: list[Range] = []
    for line in LINE.finditer(text):
        edges = [line.start(), *(line.start() + edge for edge in _boundaries(line.group())), line.end()]
        first = len(ranges)
        for start, end in (piece for whole in pairwise(edges) for piece in _cut(text, *whole, max_chars)):
            if len(ranges) > first:
                before = ranges[-1]
                if min(end - start, before[1] - before[0]) < min_chars and end - before[0] <= max_chars:
                    start = ranges.pop()[0]
            ranges.append((start, end))
    return _from_ranges(text, ranges)


def locate_steps(text: str, steps: Sequence[str]) -> SplitText | None:
    """`text` split into the given steps, or `None` if it is not those steps with whitespace between them."""
    ranges, position = [], 0
    for step in filter(None, map(str.strip, steps)):
        start = text.find(step, position)
        if start < 0 or text[position:start].strip():
            return None
        position = start + len(step)
        ranges.append((start, position))
    return None if text[position:].strip() else _from_ranges(text, ranges)


def cut_to_fit(split: SplitText, fits: Callable[[str], bool]) -> SplitText:
    """Cut each span that does not fit, at the best place near its middle, until its pieces do."""
    text = str(split)

    def pieces(start: int, end: int) -> Iterator[Range]:
        if end - start == 1 or fits(text[start:end]):
            yield start, end
        else:
            for piece in _cut(text, start, end, 3 * (end - start) // 4):
                yield from pieces(*piece)

    return _from_ranges(text, [piece for whole in _ranges_of(split) for piece in pieces(*whole)])


def merge_to_fit(split: SplitText, slots: int, sizes: Sequence[int] | None = None) -> SplitText:
    """Merge neighbours until the spans fit, keeping merged ones short. The last span, often an answer, stays.

    Short is in characters, unless `sizes` gives each span's.
    """
    surplus = len(split.spans) - slots
    if surplus <= 0:
        return split
    ranges = _ranges_of(split)
    extents = ranges if sizes is None else list(pairwise(accumulate(sizes, initial=0)))

    def firsts(limit: int) -> list[int]:
        """The first span of each merged one."""
        result = [0]
        for seen in range(1, len(ranges)):
            is_answer = seen == len(ranges) - 1 and slots > 1
            if seen - len(result) >= surplus or extents[seen][1] - extents[result[-1]][0] > limit or is_answer:
                result.append(seen)
        return result

    edges = firsts(bisect_left(range(extents[-1][1]), True, key=lambda limit: len(firsts(limit)) <= slots))
    return _from_ranges(str(split), [(ranges[a][0], ranges[b - 1][1]) for a, b in pairwise([*edges, len(ranges)])])


def _ranges_of(split: SplitText) -> list[Range]:
    ends = accumulate(
        len(separator) + len(span) for separator, span in zip(split.separators, split.spans, strict=False)
    )
    return [(end - len(span), end) for span, end in zip(split.spans, ends, strict=True)]


def _from_ranges(text: str, ranges: list[Range]) -> SplitText:
    edges = [0, *(edge for span in ranges for edge in span), len(text)]
    pieces = tuple(text[start:end] for start, end in pairwise(edges))
    return SplitText(spans=pieces[1::2], separators=pieces[::2])


def _boundaries(line: str) -> list[int]:
    markers = _list_markers(line)
    marker_ends = {marker.end() for marker in markers}
    sentence_ends = (
        end.end()
        for end in SENTENCE_END.finditer(line)
        if end.end() not in marker_ends
        and not (end[1] or "").islower()
        and not ABBREVIATION.search(line, max(0, end.end() - 8), end.end())
    )
    return sorted({*sentence_ends, *(marker.start() for marker in markers)})


def _list_markers(line: str) -> list[re.Match[str]]:
    """A marker that opens the line, and those that count up from 1 or A."""
    markers = []
    runs: dict[tuple[object, int], re.Match[str]] = {}
    for marker in MARKER.finditer(line):
        label = marker[marker.lastindex or 0]
        kind, rank = ("1", int(label)) if label.isdecimal() else (label.isupper(), ord(label.lower()) - ord("a") + 1)
        if marker.start() == 0:
            markers.append(marker)
        if previous := runs.pop((kind, rank - 1), None):
            markers += [previous, marker]
        if previous or rank == 1 or marker.start() == 0:
            runs[kind, rank] = marker
    return markers


def _cut(text: str, start: int, end: int, max_chars: int) -> Iterator[Range]:
    """Pieces of about equal length, without the whitespace around them."""
    while end > start and text[end - 1].isspace():
        end -= 1
    while start < end:
        if text[start].isspace():
            start += 1
            continue
        cut = end if end - start <= max_chars else _best_cut(text, start, end, max_chars)
        yield start, start + len(text[start:cut].rstrip())
        start = cut


def _best_cut(text: str, start: int, end: int, max_chars: int) -> int:
    ideal = start + (end - start) // -((start - end) // max_chars)
    first, last = start + max(1, max_chars // 4), start + max_chars
    candidates = [[cut.start() for cut in pattern.finditer(text, first, last + 1)] for pattern in CUTS]
    for places in (*candidates, range(first, last + 1)):
        # A combining mark stays with its letter.
        if places := [place for place in places if place <= last and unicodedata.category(text[place])[0] != "M"]:
            return min(places, key=lambda place: abs(place - ideal))
    return last
