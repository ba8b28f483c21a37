"""The one rule for how much input a worker takes at a time, and how a large file is cut into parts of that size.

The launcher cuts by bytes alone. A worker for each part then guesses where records start at its two ends, and counts
those in between, since a key may hold a record's number. A guess is believed only if the count from the start of the
file lands on it. So a record that looks like the start of another, as a quoted line break does, costs time and no row.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from beam_jobs.source import Counted, Cutter, Part, Source, Unit

LEAST_BYTES = 8 << 20  # Of a part of a file.
MOST_BYTES = 128 << 20  # A task is the work that a lost worker may have to repeat.

_TASKS_WANTED = 128  # Enough to keep every core of one machine busy to the end.
# Counting reads a file once more. That does not pay for one that is both under this size and this share of the input.
_WHOLE_BYTES, _WHOLE_SHARE = 512 << 20, 1024


class Stretch(NamedTuple):
    """The `number`th of `count` equal stretches of a file's bytes, whatever lies there."""

    number: int
    count: int  # type: ignore[assignment]

    def step(self, size: int) -> int:
        return -(-size // self.count)

    def size(self, size: int) -> int:
        return max(min(self.step(size), size - self.number * self.step(size)), 0)


class Scan(NamedTuple):
    """What a worker found in one stretch."""

    start: int  # Both are guesses.
    stop: int
    counted: Counted | None


def task_bytes(total: int, least: int = 0) -> int:
    """For an input of `total` bytes. `least` is the size under which the cost of starting a task would tell."""
    return max(min(total // _TASKS_WANTED, MOST_BYTES), least)


def stretch_count(source: Source, unit: Unit, total: int) -> int:
    """Into how many stretches a unit is cut. It reads nothing."""
    if unit.size <= max(2 * task_bytes(total, LEAST_BYTES), min(total // _WHOLE_SHARE, _WHOLE_BYTES)):
        return 1
    if not (cutter := source.cutter(unit)):
        return 1
    step = task_bytes(total, LEAST_BYTES * cutter.costliness)
    return -(-unit.size // step) if 2 * unit.size > 3 * step else 1


def scan(cutter: Cutter, size: int, stretch: Stretch) -> Scan:
    """Runs in a worker, for one stretch of a file of `size` bytes."""
    step = stretch.step(size)

    def boundary(number: int) -> int:
        if not 0 < number * step < size:
            return min(number * step, size)
        return min(cutter.guess(number * step, step), size)

    start = boundary(stretch.number)
    stop = boundary(stretch.number + 1)
    return Scan(start, stop, cutter.count(start, stop) if start < stop < size else None)


def parts(cutter: Cutter, size: int, scans: Iterable[Scan]) -> Iterator[Part | None]:
    """A part for each of a file's `scans`, or None where no record starts. It counts again after a wrong guess."""
    position = records = lines = 0
    for start, stop, counted in scans:
        if position >= stop:
            yield None
            continue
        if start != position and stop < size:
            counted = cutter.count(position, stop)
        if counted is None or counted.end >= size:  # If the file is damaged here, reading it will say how.
            yield Part(position, size, records, None, lines)
            position = size
        else:
            yield Part(position, counted.end, records, counted.records, lines)
            position = counted.end
            records = records + counted.records
            lines = lines + counted.lines


def cut_here(source: Source, unit: Unit, count: int) -> Iterator[Unit | None]:
    """What workers would make of each of a unit's `count` stretches, in this process and only as far as is asked."""
    if count == 1 or not (cutter := source.cutter(unit)):
        yield unit
        return
    scans = (scan(cutter, unit.size, Stretch(number, count)) for number in range(count))
    for part in parts(cutter, unit.size, scans):
        yield part and unit.only(part)
