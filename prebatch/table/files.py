"""A change's own files: side arrays and bits for the rows of a row set, read and written a chunk at a time."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.format import selection
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.splits import Segment
from prebatch.format.versions import Draft
from prebatch.reader.splits import SplitReader
from prebatch.table.state import REMOVED, RowSet, SideArray
from prebatch.writer import pointers

CHUNK_ROWS = 1 << 17
HASHES = "hashes"  # The side array that every row set has, once a dataset is changed.
HASH_PAIR = np.dtype(pointers.HASHES)


class Files(Draft):
    """Gives each new file a name of its own. One that would repeat a listed file is not listed again."""

    def __init__(self, root: str, previous: Manifest, folder: str) -> None:
        super().__init__(root, previous, folder)
        self._numbers = itertools.count()

    def name(self, what: str) -> str:
        return f"{what}.{next(self._numbers)}"

    def write_array(self, what: str, dtype: np.dtype, chunks: Iterable[np.ndarray]) -> SideArray:
        """Takes the fields of `dtype` from each chunk."""
        path = f"{self.folder}/{self.name(what)}.entries"
        parts = (pointers.narrowed(chunk, dtype).tobytes() for chunk in chunks)
        written = StoredFile.written(storage.join(self.root, path), parts)
        path = self._equal(written, ".entries") or path
        self.files[path] = written
        return SideArray([path], dtype)

    def chunks(self, array: SideArray) -> Iterator[tuple[slice, np.ndarray]]:
        """Up to `CHUNK_ROWS` entries, with their rows. A checksum is known only at the end, so read them all."""
        return placed(itertools.chain.from_iterable(self._file_chunks(path, array.dtype) for path in array.paths))

    def hashes(self, row_set: RowSet) -> Iterator[tuple[slice, np.ndarray]]:
        return self.chunks(row_set.arrays[HASHES])

    def entries_at(self, array: SideArray, places: np.ndarray) -> np.ndarray:
        """The entries of some rows, which are in order."""
        picked = [np.zeros(0, array.dtype)]
        for rows, chunk in self.chunks(array):
            start, stop = np.searchsorted(places, [rows.start, rows.stop])
            picked.append(chunk[places[start:stop] - rows.start])
        return pointers.joined(picked)

    def bits(self, row_set: RowSet, path: str | None) -> np.ndarray:
        if path is None:
            return np.zeros(row_set.rows, bool)
        return selection.from_bytes(self.read(path), row_set.rows)

    def removed(self, row_set: RowSet) -> np.ndarray:
        return self.bits(row_set, row_set.hidden.get(REMOVED))

    def any_of(self, row_set: RowSet, paths: Iterable[str]) -> np.ndarray:
        """The rows whose bit is set in any of these files."""
        union = np.zeros(row_set.rows, bool)
        for path in paths:
            union |= self.bits(row_set, path)
        return union

    def by_reason(self, row_set: RowSet) -> dict[str, np.ndarray]:
        """The hidden rows, each under one reason: `removed`, or else the first in the alphabet."""
        hidden = {}
        is_counted = np.zeros(row_set.rows, bool)
        for reason in sorted(row_set.hidden, key=lambda reason: (reason != REMOVED, reason)):
            hidden[reason] = self.bits(row_set, row_set.hidden[reason]) & ~is_counted
            is_counted |= hidden[reason]
        return hidden

    def set_bits(self, paths: dict[str, str], name: str, bits: np.ndarray) -> None:
        """`paths` is a row set's `hidden`, `lacking` or `marks`."""
        if bits.any():
            paths[name] = self._write_bits(bits)
        else:
            paths.pop(name, None)

    def showing(self, segment: Segment, visible: np.ndarray) -> Segment:
        path = None if visible.all() else self._write_bits(visible)
        return Segment(**{**vars(segment), "selection": path, "examples": int(np.count_nonzero(visible))})

    def reader(self, segment: Segment) -> SplitReader:
        return SplitReader(self.root, self.manifest, segment)

    def keys(self, row_set: RowSet, places: np.ndarray) -> list[str]:
        return self.reader(row_set.segment).take_arrow(places.copy(), ["key"])["key"].to_pylist()

    def first_key(self, row_set: RowSet, which: np.ndarray | None = None) -> str:
        """For a message: of the first row, or of the first that `which` has."""
        return self.keys(row_set, np.array([0 if which is None else which.argmax()]))[0]

    def _file_chunks(self, path: str, dtype: np.dtype) -> Iterator[np.ndarray]:
        url = storage.join(self.root, path)
        expected = self.files[path]
        digest = xxhash.xxh3_64()
        step = CHUNK_ROWS * dtype.itemsize
        for start in range(0, expected.size, step):
            size = min(step, expected.size - start)
            data = storage.read(url, start, size)
            digest.update(data)
            if len(data) < size or (start + size == expected.size and digest.hexdigest() != expected.checksum):
                raise CorruptDataError(f"{url} is damaged: its checksum differs from the manifest's.")
            yield np.frombuffer(bytearray(data), dtype)

    def _write_bits(self, bits: np.ndarray) -> str:
        data = selection.to_bytes(bits)
        return self._equal(StoredFile.of(data), ".selection") or self.write(f"{self.name('rows')}.selection", data)

    def _equal(self, file: StoredFile, suffix: str) -> str | None:
        return next((path for path, other in self.files.items() if other == file and path.endswith(suffix)), None)


def placed(arrays: Iterable[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
    """The same entries in chunks of `CHUNK_ROWS`, each with the rows that it is for."""
    held: list[np.ndarray] = []
    start = count = 0
    for array in arrays:
        held.append(array)
        count += len(array)
        while count >= CHUNK_ROWS:
            whole = pointers.joined([part for part in held if len(part)])
            yield slice(start, start + CHUNK_ROWS), whole[:CHUNK_ROWS]
            held = [whole[CHUNK_ROWS:]]
            start += CHUNK_ROWS
            count -= CHUNK_ROWS
    if count:
        yield slice(start, start + count), pointers.joined(held)
