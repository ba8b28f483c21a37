"""Supplies blocks from an object store or HTTP, with one ranged request for each run of neighbours."""

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future

import numpy as np

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.format.index import SLACK, Index
from prebatch.memory import Pool
from prebatch.reader import supply
from prebatch.reader.cache import DiskCache
from prebatch.reader.options import Options
from prebatch.reader.rows import LocatedRows
from prebatch.storage.session import Session, Traffic
from prebatch.threads import Workers

_JOINED_BYTES = 2 << 20  # Past this, a longer request saves little, and delays its first rows.
_BLOCKS_IN_TURN = 4  # That one thread may fetch in a row. Waking a thread costs a good part of a small request.
_BYTES_IN_TURN = 2 << 20  # They are freed together, so large ones would take more memory.


def runs(index: Index, blocks: np.ndarray, most_bytes: int = _JOINED_BYTES) -> list[list[int]]:
    """Distinct blocks, in runs that lie end to end in a file. The run with the first of them comes first."""
    order = np.argsort(blocks)
    ranked = blocks[order]
    shard = index.shard[ranked]
    offset = index.offset[ranked]
    length = index.length[ranked]
    follows = np.zeros(len(blocks), bool)
    follows[1:] = (shard[1:] == shard[:-1]) & (offset[1:] == offset[:-1] + length[:-1])
    block_runs: list[list[int]] = []
    soonest: list[int] = []
    size = 0
    described = zip(ranked.tolist(), order.tolist(), length.tolist(), follows.tolist(), strict=True)
    for block, place, own, is_next in described:
        if is_next and size + own <= most_bytes:
            block_runs[-1].append(block)
            soonest[-1] = min(soonest[-1], place)
            size += own
        else:
            block_runs.append([block])
            soonest.append(place)
            size = own
    return [run for _, run in sorted(zip(soonest, block_runs, strict=True))]


def _tasks(due: list[list[int]], most_blocks: int) -> list[list[list[int]]]:
    """Groups runs, in order, while a group has no more blocks than that."""
    tasks: list[list[list[int]]] = []
    room = 0
    for run in due:
        if len(run) > room:
            tasks.append([])
            room = most_blocks
        tasks[-1].append(run)
        room -= len(run)
    return tasks


class Fetcher:
    """Downloads and checks blocks. `caches` has one, or None, for each of the index's files."""

    def __init__(self, index: Index, session: Session, caches: Sequence[DiskCache | None], pool: Pool) -> None:
        self._index = index
        self._session = session
        self._caches = caches
        self._pool = pool

    def fetch(self, run: list[int]) -> dict[int, memoryview]:
        cache = self._caches[self._index.shard[run[0]]]
        by_block = {}
        if cache:
            for block in run:
                if cached := self._cached(cache, block):
                    by_block[block] = cached
        to_download = runs(self._index, np.setdiff1d(run, list(by_block))) if by_block else [run]
        for part in to_download:
            with self._session.applied():
                fresh = storage.checked(self._index.url(part[0]), lambda part=part: self._download(part))  # type: ignore[misc]
            by_block |= fresh
            if cache:
                for block, data in fresh.items():
                    cache.put(self._index.url(block), int(self._index.checksum[block]), data)
        return by_block

    def fetch_in_turn(self, task: list[list[int]]) -> dict[int, memoryview]:
        return {block: data for run in task for block, data in self.fetch(run).items()}

    def _cached(self, cache: DiskCache, block: int) -> memoryview | None:
        size = int(self._index.length[block]) + SLACK
        data = self._pool.take(size).data
        is_cached = cache.get_into(self._index.url(block), int(self._index.checksum[block]), data)
        if not is_cached or not supply.is_intact(self._index, block, data):
            return None
        self._session.traffic.add(cache_hits=1, cache_bytes_read=size)
        return data

    def _download(self, run: list[int]) -> dict[int, memoryview]:
        index = self._index
        url = index.url(run[0])
        start = int(index.offset[run[0]])
        data = self._pool.take(int(index.offset[run[-1]] + index.length[run[-1]]) + SLACK - start).data
        try:
            size = storage.read_into(url, start, data)
        except FileNotFoundError:
            raise supply.missing(url) from None
        if size != len(data):
            raise CorruptDataError(f"{url} is damaged: it is shorter than was written. Copy it again, or rebuild.")
        by_block = {}
        at = 0
        for block in run:
            length = int(index.length[block])
            by_block[block] = data[at : at + length + SLACK]
            supply.check(index, block, by_block[block])
            at += length
        return by_block


class StreamedSupply:
    def __init__(
        self,
        index: Index,
        block_maps: Sequence[np.ndarray],
        options: Options,
        caches: Sequence[DiskCache | None],
        traffic: Traffic,
        keeps_recent: bool = False,
    ) -> None:
        """`keeps_recent` suits a mix, which comes back to a rare source's blocks after windows without them."""
        budget = options.read_ahead_bytes
        self.ahead_bytes = budget
        self._index = index
        self._connections = options.connections
        self._session = Session(options.policy, traffic)
        self._fetcher = Fetcher(index, self._session, caches, Pool(budget // 2, keeps_all=True))
        self._workers = Workers(options.connections, self._session.close)
        self._held: dict[int, Future[dict[int, memoryview]]] = {}
        self._recent_bytes = budget if keeps_recent else 0

        used = np.zeros(len(index.length), bool)
        for block_map in block_maps:
            used[block_map[index.rows > 0]] = True
        total = int(index.length[used].sum())
        # Joining stops short of leaving connections idle.
        self._joined_bytes = min(_JOINED_BYTES, min(budget, total) // (2 * options.connections))
        self._blocks_in_turn = min(_BLOCKS_IN_TURN, _BYTES_IN_TURN * int(used.sum()) // max(total, 1))
        # What fits is fetched only once: everything, or else the column groups, which every window needs.
        self._kept = used
        if total > budget:
            self._kept = used & index.in_group
            if index.length[self._kept].sum() > budget // 2:
                self._kept[:] = False
        self._of_groups = np.flatnonzero(self._kept & index.in_group)

    def expect(self, blocks: np.ndarray) -> None:
        held = self._held
        wanted = dict.fromkeys(blocks.tolist())
        left = self._recent_bytes
        unwanted = [block for block in reversed(held) if block not in wanted and not self._kept[block]]
        for block in unwanted:
            left -= int(self._index.length[block])
            if left < 0:
                del held[block]
        if self._recent_bytes:
            held |= {block: held.pop(block) for block in wanted if block in held}
        new = np.array([block for block in wanted if block not in held], np.int64)
        is_of_group = self._kept[new] & self._index.in_group[new]
        due = [*self._around(new[is_of_group]), *runs(self._index, new[~is_of_group], self._joined_bytes)]
        # Only as many in turn as leaves a task for each connection, among the blocks that are needed before these.
        in_turn = min((len(wanted) - len(new)) // self._connections, self._blocks_in_turn)
        for task in _tasks(due, in_turn):
            fetching = self._workers.submit(self._fetcher.fetch_in_turn, task)
            held |= dict.fromkeys(itertools.chain(*task), fetching)

    def get(self, blocks: np.ndarray) -> supply.Blocks:
        return [self._held[block].result()[block] for block in blocks.tolist()], None

    def hurry(self, rows: LocatedRows, names: Iterable[str]) -> bool:
        return False

    def close(self) -> None:
        self._workers.close()
        self._held = {}

    def _around(self, blocks: np.ndarray) -> list[list[int]]:
        """Runs with these blocks of column groups, and with their neighbours, which will be needed in time."""
        if not len(blocks):
            return []
        wanted = set(blocks.tolist())
        unheld = [block for block in self._of_groups.tolist() if block not in self._held]
        return [run for run in runs(self._index, np.array(unheld)) if not wanted.isdisjoint(run)]
