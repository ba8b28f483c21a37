"""Shares large files among workers, where there are too few files to keep them busy."""

import itertools
from collections.abc import Callable, Iterable

from beam_jobs.formats.compression import Span
from beam_jobs.source import Unit
from prebatch import storage, threads

LEAST_BYTES = 8 << 20
_PARTS_WANTED = 128
_ENOUGH_FILES = 16  # A file below this share of the input stays whole.
_MAX_REMOTE_BYTES = 32 << 30  # What the launcher may read from a store, to find where records start.
_THREADS = 8

# From a unit and a number of bytes to places about that far apart at which a record starts, each with that record's
# number. None is at the start or the end of the file, and a file that cannot be entered midway has none.
Cuts = Callable[[Unit, int], Iterable[tuple[int, int]]]


def shared(units: list[Unit], cuts: Cuts, *, reads_files: bool = True) -> list[Unit]:
    """Cuts the large ones of units that each stand for the whole file `where["url"]`."""
    total = sum(unit.size for unit in units)
    step = max(total // _PARTS_WANTED, LEAST_BYTES)
    large = [place for place, unit in enumerate(units) if unit.size >= max(2 * step, total // _ENOUGH_FILES)]
    remote = [place for place in large if not storage.is_local(units[place].where["url"])]
    if reads_files and sum(units[place].size for place in remote) > _MAX_REMOTE_BYTES:
        large = [place for place in large if place not in remote]
    if not large:
        return units
    found = threads.mapped(lambda place: _parts(units[place], cuts(units[place], step)), large, _THREADS)
    parts = dict(zip(large, found, strict=True))
    return [part for place, unit in enumerate(units) for part in parts.get(place, [unit])]


def span_of(unit: Unit) -> Span:
    """The bytes that a unit is to read, whether or not `shared` has cut its file."""
    start = unit.where.get("start", 0)
    return start, start + unit.size


def first_of(unit: Unit) -> int:
    """The number of the unit's first record in its file."""
    return int(unit.where.get("first", 0))


def is_part(unit: Unit) -> bool:
    """Whether the unit is a share of a file, which is then not compressed."""
    return "start" in unit.where


def _parts(unit: Unit, cuts: Iterable[tuple[int, int]]) -> list[Unit]:
    edges = [(0, 0), *cuts, (unit.size, 0)]
    if len(edges) == 2:
        return [unit]
    return [
        Unit(unit.where | {"start": start, "first": first}, end - start)
        for (start, first), (end, _) in itertools.pairwise(edges)
    ]
