"""The host side of `profile=True`: reads a launch's records, writes them for Perfetto, and prints a summary."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from .._model.timeline_format import BLOCKS, CAPACITY, COUNTS, RECORD_WORDS, RECORDS, WARPS, Site
from ..errors import LaunchError
from . import driver, ordering
from .loading import Function

_WARPGROUP = 4
_LINES_SHOWN = 8


class _Span(NamedTuple):
    site: Site
    start: int  # in cycles since the warp's entry
    cycles: int


class _Track(NamedTuple):
    """What one warp did. It stands for those of its warpgroup that did the same."""

    block: int
    name: str
    warp: int
    entered: int  # the timer, in nanoseconds
    nanoseconds: int
    cycles: int
    spans: list[_Span]
    is_cut: bool


def before_launch(function: Function, stream: int) -> None:
    if function.compiled.profile and not ordering.is_capturing(stream):
        driver.call(cu.cuMemsetD32Async, function.global_address(COUNTS), 0, BLOCKS * WARPS, stream)


def after_launch(function: Function, stream: int) -> None:
    """Wait for a profiled kernel, and report on it. A launch into a graph records, but nothing reads that."""
    profile, name = function.compiled.profile, function.compiled.name
    if not profile or ordering.is_capturing(stream):
        return
    driver.call(cu.cuStreamSynchronize, stream)
    tracks = list(_tracks(function, profile.sites))
    longest = max(tracks, key=lambda track: track.nanoseconds)
    microseconds = max(longest.nanoseconds, 1) / max(longest.cycles, 1) / 1000  # of a cycle, which varies with the load
    print(_summary(name, tracks, microseconds), f"Open {profile.path} in https://ui.perfetto.dev", sep="\n")
    try:
        Path(profile.path).write_text(json.dumps({"traceEvents": list(_events(tracks, microseconds))}), "utf-8")
    except OSError as error:
        raise LaunchError(
            f"{name} has run, but its timeline cannot be written to {profile.path}: {error.strerror}. "
            "Give `profile` the path of a file in a folder that exists and is writable."
        ) from None


def _words(address: Any, count: int) -> np.ndarray:
    words = np.empty(count, np.uint32)
    driver.call(cu.cuMemcpyDtoH, words.ctypes.data, address, words.nbytes)
    return words


def _tracks(function: Function, sites: Sequence[Site]) -> Iterator[_Track]:
    counts, start = _words(function.global_address(COUNTS), BLOCKS * WARPS), function.global_address(RECORDS) or 0
    is_work = np.array([site.kind not in ("entry", "exit") for site in sites])
    groups: defaultdict[tuple[int, int], dict[bytes, tuple[int, np.ndarray]]] = defaultdict(dict)
    for index in map(int, np.flatnonzero(counts)):
        words = int(counts[index]) * RECORD_WORDS
        records = _words(start + 4 * RECORD_WORDS * CAPACITY * index, words).reshape(-1, RECORD_WORDS)
        block, warp = divmod(index, WARPS)
        groups[block, warp // _WARPGROUP].setdefault(records[is_work[records[:, 0]], 0].tobytes(), (warp, records))
    for (block, group), distinct in groups.items():
        busy = [each for work, each in distinct.items() if work] or [*distinct.values()]
        for warp, records in busy:
            name = f"warpgroup {group}" + f", warp {warp % _WARPGROUP}" * (len(busy) > 1)
            yield _track(block, name, warp, records, sites)


def _track(block: int, name: str, warp: int, records: np.ndarray, sites: Sequence[Site]) -> _Track:
    indices, timers, lengths, complements = records.T
    # The clock has 32 bits, so only the differences of neighbours mean something.
    ends = np.cumsum(np.diff(~complements, prepend=~complements[0]), dtype=np.int64).tolist()
    spans: list[_Span] = []
    begun: defaultdict[str, list[tuple[Site, int]]] = defaultdict(list)
    for index, end, cycles in zip(indices.tolist(), ends, lengths.tolist(), strict=True):
        site = sites[index]
        if site.kind == "span":
            spans.append(_Span(site, end - cycles, cycles))
        elif site.kind == "begin":
            begun[site.name].append((site, end))
        elif site.kind == "end" and begun[site.name]:
            site, start = begun[site.name].pop()
            spans.append(_Span(site, start, end - start))
    spans += [_Span(site, start, ends[-1] - start) for unended in begun.values() for site, start in unended]
    first, last = map(int, timers[[0, -1]])
    return _Track(block, name, warp, first, (last - first) % 2**32, ends[-1], spans, len(records) == CAPACITY)


def _events(tracks: list[_Track], microseconds: float) -> Iterator[dict[str, Any]]:
    """Chrome's trace events, with a process for each block and a thread for each track."""
    for track in tracks:
        later = max((track.entered - other.entered + 2**31) % 2**32 - 2**31 for other in tracks) / 1000
        place = {"pid": track.block, "tid": track.warp}
        yield {"ph": "M", "name": "process_name", **place, "args": {"name": f"block {track.block}"}}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track.name}}
        yield {"ph": "X", "name": "kernel", **place, "ts": later, "dur": track.cycles * microseconds}
        for site, start, cycles in sorted(track.spans, key=lambda span: (span.start, -span.cycles)):
            times = {"ts": later + start * microseconds, "dur": cycles * microseconds}
            yield {"ph": "X", "name": site.name, **place, **times, "args": {"line": f"{site.file}:{site.line}"}}


def _summary(kernel: str, tracks: list[_Track], microseconds: float) -> str:
    blocks = len({track.block for track in tracks})
    lines = [f"{kernel}: the mean of its first {f'{blocks} blocks' if blocks > 1 else 'block'}"]
    for name in sorted({track.name for track in tracks}):
        same = [track for track in tracks if track.name == name]
        total, calls, cycles = sum(track.cycles for track in same), Counter[Site](), Counter[Site]()
        for span in (span for track in same for span in track.spans):
            calls[span.site] += 1
            cycles[span.site] += span.cycles
        cut = f", cut off after {CAPACITY:,} records" * any(track.is_cut for track in same)
        lines.append(f"  {name}: {total / len(same) * microseconds:.1f} us, {total // len(same):,} cycles{cut}")
        for site, each in cycles.most_common(_LINES_SHOWN):
            place = f"{Path(site.file).name}:{site.line}"
            lines.append(f"    {each / max(total, 1):6.1%} {calls[site] / len(same):6.0f} x {site.name}  {place}")
    return "\n".join(lines)
