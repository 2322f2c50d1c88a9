"""What a kernel with `profile=True` records, as the compiler writes it and the runtime reads it.

Each warp of the first `BLOCKS` blocks has room for `CAPACITY` records. A record is four uint32: the index of its site,
the GPU's timer in nanoseconds if it is a warp's first or last, its length in cycles, and the complement of the SM's
clock at its end. A clock that was stored as it is would make its next reading wait for the store.
"""

from typing import NamedTuple

BLOCKS, WARPS, CAPACITY = 4, 32, 1 << 14
RECORD_WORDS = 4
RECORDS, COUNTS = "nat_timeline_records", "nat_timeline_counts"  # the kernel's global variables


class Site(NamedTuple):
    """A place that writes records. Its `kind` is "span", "begin" or "end", or the kernel's "entry" or "exit"."""

    kind: str
    name: str
    file: str
    line: int


class Profile(NamedTuple):
    """Where a kernel's timeline is written, and what its records mean."""

    path: str
    sites: tuple[Site, ...]
