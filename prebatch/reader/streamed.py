"""Supplies stored batches from an object store or HTTP, one ranged request for each."""

import functools
import threading
import weakref
from concurrent.futures import Future

import numpy as np
import pyarrow as pa

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.format.index import SLACK, Index
from prebatch.reader import supply
from prebatch.reader.cache import DiskCache
from prebatch.reader.options import Options
from prebatch.storage.session import Session, Traffic
from prebatch.threads import Workers


class StreamedSupply:
    def __init__(self, index: Index, options: Options, cache: DiskCache | None, traffic: Traffic) -> None:
        self.ahead_bytes = options.read_ahead_bytes
        self._index = index
        self._cache = cache
        self._session = Session(options.policy, traffic)
        self._workers = Workers(options.connections)
        self._held: dict[int, Future[pa.Buffer]] = {}
        self._keeps_all = index.length.sum() <= self.ahead_bytes
        _closed_at_exit().add(self)

    def expect(self, stored_batches: np.ndarray) -> None:
        numbers = stored_batches.tolist()
        if not self._keeps_all:
            for number in self._held.keys() - numbers:
                del self._held[number]
        for number in numbers:
            if number not in self._held:
                self._held[number] = self._workers.submit(self._load, number)

    def get(self, stored_batches: np.ndarray) -> list[pa.Buffer]:
        return [self._held[number].result() for number in stored_batches.tolist()]

    def close(self) -> None:
        self._session.close()
        self._workers.close()
        self._held = {}

    def _load(self, number: int) -> pa.Buffer:
        checksum = int(self._index.checksum[number])
        if self._cache and (kept := self._cache.get(checksum, self._size(number))):
            data = pa.py_buffer(kept)
            if data.size == self._size(number) and supply.is_intact(self._index, number, data):
                self._session.traffic.add(cache_hits=1, cache_bytes_read=data.size)
                return data
        with self._session.applied():
            data = self._session.reread(lambda: self._download(number))
        if self._cache:
            self._cache.put(checksum, data)
        return data

    def _download(self, number: int) -> pa.Buffer:
        index = self._index
        url = index.urls[index.shard[number]]
        try:
            data = pa.py_buffer(storage.read(url, int(index.offset[number]), self._size(number)))
        except FileNotFoundError:
            raise CorruptDataError(f"{url} is missing. Copy the file again, or rebuild.") from None
        if data.size != self._size(number):
            raise CorruptDataError(f"{url} is damaged: it is shorter than was written. Copy it again, or rebuild.")
        supply.check(index, number, data)
        return data

    def _size(self, number: int) -> int:
        return int(self._index.length[number]) + SLACK


@functools.cache
def _closed_at_exit() -> "weakref.WeakSet[StreamedSupply]":
    """Python would finish every queued download before it exits. `atexit` runs only after that wait."""
    supplies: weakref.WeakSet[StreamedSupply] = weakref.WeakSet()

    def close_all() -> None:
        for each in list(supplies):
            each.close()

    threading._register_atexit(close_all)  # type: ignore[attr-defined]
    return supplies
