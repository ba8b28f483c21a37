"""Decides which near rows stay: by rank, each one that gives way to no row which stays.

    drop equals -> find shared bands -> [compare -> settle] x 2 -> finish in order

In a round, rows meet in their bands. One that would give way to no other stays, and those that claimed it are matched
with it. So no row is dropped for one that is dropped too, and clusters do not chain. The rounds leave only the ends of
long chains, such as a video's frames, and one task takes those in order. Nothing depends on workers or pieces.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from beam_jobs.copies import entries, groups, passes
from beam_jobs.copies.entries import CANDIDATE, CANDIDATES, MATCH, MATCHES, ROW, Keyed
from beam_jobs.copies.groups import BANDS, CLAIMS, MEMBERS, OPEN
from beam_jobs.copies.likeness import MOST_COMPARED, BandIndex, Likeness
from beam_jobs.copies.passes import InOneTask, Pass, Range, Sent
from prebatch.execute import Step
from prebatch.writer import pointers, sequence
from prebatch.writer.accounts import Staged
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging

ROUNDS = 2
BLOCK_ROWS = 1 << 16  # Of the rows that are finished in order.

_UNDECIDED = Stream("undecided")  # Candidates, by row.


@dataclasses.dataclass(frozen=True)
class Clustering:
    staging: Staging
    likeness: Likeness
    drops_leaks: bool  # Otherwise a training row that is near to an evaluation row has a match, and stays.
    gone: Sequence[str] = ()  # Kinds of streams, one for each split, that list the keys of rows which take no part.

    def steps(self, read_bytes: int) -> list[Step]:
        """They add `MATCHES` for the `CANDIDATES`. `read_bytes` is how many bytes of rows a later task will gather."""
        staging, likeness = self.staging, self.likeness
        narrowing = [_UNDECIDED, OPEN], [MATCHES.kind]
        listed = [
            Pass(staging, self._start, [CANDIDATES], [CANDIDATES.kind, *self.gone]),
            Pass(staging, functools.partial(groups.drop_equals, likeness), [MEMBERS]),
            Pass(staging, groups.find_shared, [BANDS]),
        ]
        for _ in range(ROUNDS):
            listed += [
                Pass(staging, functools.partial(self._narrow, True), *narrowing),
                Pass(staging, functools.partial(groups.compare, likeness), [MEMBERS]),
                Pass(staging, _settle, [CLAIMS], [OPEN.kind]),
            ]
        listed.append(Pass(staging, functools.partial(self._narrow, False), *narrowing))
        merges = sequence.merges(staging, read_bytes)
        steps: list[Step] = []
        for one in listed:
            steps += [*merges, one]
        return [*steps, InOneTask([self._finish_in_order])]

    def _start(self, rows: Range) -> Iterator[Sent]:
        """Sends each candidate to the band of its whole signature."""
        gone = [entries.rows_of_keys(rows.whole(one, ROW), one.name) for one in rows.streams if one.kind in self.gone]
        for chunk in rows.chunks(CANDIDATES):
            chunk = chunk.compress(~entries.is_among(chunk, pointers.joined([np.zeros(0, ROW), *gone])))
            yield _UNDECIDED, chunk
            yield from groups.members(
                Keyed.fetched(self.staging, chunk), self.likeness.bands(chunk["signature"])[:, -1:]
            )

    def _narrow(self, sends: bool, rows: Range) -> Iterator[Sent]:
        """Keeps the open rows that have not given way, and if it `sends`, sends them to their bands."""
        matches = rows.whole(MATCHES, MATCH)
        opened = rows.whole(OPEN, ROW)
        dropped = matches.compress(self._drops(matches))
        for chunk in rows.chunks(_UNDECIDED):
            chunk = chunk.compress(entries.is_among(chunk, opened) & ~entries.is_among(chunk, dropped))
            yield _UNDECIDED, chunk
            if sends:
                yield from groups.members(Keyed.fetched(self.staging, chunk), self.likeness.bands(chunk["signature"]))

    def _drops(self, matches: np.ndarray) -> np.ndarray:
        return ~matches["is_leak"] | self.drops_leaks

    def _finish_in_order(self, staged: Staged) -> Staged:
        while staged.count(_UNDECIDED):
            ranges = [Range(self.staging, plan) for plan in passes.ranges(staged, [_UNDECIDED])]
            staged = staged.without([_UNDECIDED]).plus([passes.written(self.staging, self._next_block(ranges))])
        return staged

    def _next_block(self, ranges: list[Range]) -> Iterator[Sent]:
        """Decides the rows that are ranked first, and compares all others with those of them that stay."""
        first = Keyed.fetched(self.staging, np.zeros(0, CANDIDATE))
        for chunk in _undecided(ranges):
            first = first.plus(Keyed.fetched(self.staging, chunk))
            first = first.take(first.ranking(["is_training"])[:BLOCK_ROWS])
        block = first.entries
        stays, matches = self._one_by_one(block)
        yield MATCHES, matches
        staying = block.compress(stays)
        index = BandIndex(self.likeness, staying["signature"])
        for chunk in _undecided(ranges):
            chunk = chunk.compress(~entries.is_among(chunk, block))
            is_dropped = np.zeros(len(chunk), bool)
            for ours, theirs, differences in index.near(chunk["signature"]):
                fits = entries.gives_way(chunk.take(ours), staying.take(theirs))
                matches = entries.matches_of(chunk.take(ours[fits]), staying.take(theirs[fits]), differences[fits])
                is_dropped[ours[fits][self._drops(matches)]] = True
                yield MATCHES, matches
            yield _UNDECIDED, chunk.compress(~is_dropped)

    def _one_by_one(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the ranked rows stay, and the matches with those."""
        index = BandIndex(self.likeness, block["signature"])
        starts, stops = index.spans(block["signature"])
        stays = np.ones(len(block), bool)
        turns = np.zeros(len(index.rows), np.int32)
        made = [np.zeros(0, MATCH)]
        for row in range(len(block)):
            if not stays[row]:
                continue
            turns[starts[row]] += 1
            has_turn = turns[starts[row]] <= MOST_COMPARED
            has_turn[-1] = True  # Few rows have the same whole signature.
            spans = zip(starts[row, has_turn].tolist(), stops[row, has_turn].tolist(), strict=True)
            later = np.concatenate([index.rows[start:stop] for start, stop in spans])
            later = np.unique(later[(later > row) & stays[later]])
            if not len(later):
                continue
            ours = block.take(later)
            keeper = block[row : row + 1]
            fits, differences = self.likeness.compare(ours["signature"], keeper["signature"])
            fits &= entries.gives_way(ours, keeper)
            made.append(entries.matches_of(ours.compress(fits), keeper, differences[fits]))
            stays[later[fits][self._drops(made[-1])]] = False
        return stays, pointers.joined(made)


def _undecided(ranges: list[Range]) -> Iterator[np.ndarray]:
    for rows in ranges:
        yield from rows.chunks(_UNDECIDED)


def _settle(rows: Range) -> Iterator[Sent]:
    """A row that is not open stays, so the claims on it hold. A pair has one for each band that it shares."""
    opened = rows.whole(OPEN, ROW)
    for claims in rows.chunks(CLAIMS):
        matches = entries.turned(claims.compress(~entries.is_among(claims, opened)))
        matches = matches.take(np.lexsort((matches["other_hash"], matches["check"], matches["hash"])))
        is_repeat = pointers.repeats(matches) & (matches["other_hash"] == np.roll(matches["other_hash"], 1))
        yield MATCHES, matches.compress(~is_repeat)
