"""A change's own files: arrays with an entry for each row of a stock, read and written a chunk at a time."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from prebatch import storage
from prebatch.errors import CorruptDataError
from prebatch.format import manifest as manifests
from prebatch.format import selection
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.splits import Segment
from prebatch.format.versions import Draft
from prebatch.reader.splits import SplitReader
from prebatch.writer import pointers

CHUNK_ROWS = 1 << 17


class Files(Draft):
    """Gives each new file a name of its own. One that would repeat a listed file is not listed again."""

    def __init__(self, root: str, previous: Manifest, folder: str) -> None:
        super().__init__(root, previous, folder)
        self._numbers = itertools.count()

    def name(self, what: str) -> str:
        return f"{what}.{next(self._numbers)}"

    def write_entries(self, what: str, chunks: Iterable[np.ndarray]) -> str:
        path, digest, size = f"{self.folder}/{self.name(what)}.entries", xxhash.xxh3_64(), 0
        with storage.writing(storage.join(self.root, path), durable=True) as file:
            for chunk in chunks:
                file.write(data := chunk.tobytes())
                digest.update(data)
                size += len(data)
        written = StoredFile(size, digest.hexdigest())
        path = self._equal(written, ".entries") or path
        self.files[path] = written
        return path

    def entries(self, path: str, kind: np.dtype) -> Iterator[np.ndarray]:
        """Chunks of `CHUNK_ROWS`. The checksum is known only at the last, so publish nothing before that."""
        url, expected, digest = storage.join(self.root, path), self.files[path], xxhash.xxh3_64()
        step = CHUNK_ROWS * kind.itemsize
        for start in range(0, expected.size, step):
            size = min(step, expected.size - start)
            digest.update(data := storage.read(url, start, size))
            if len(data) < size or (start + size == expected.size and digest.hexdigest() != expected.checksum):
                raise CorruptDataError(f"{url} is damaged: its checksum differs from the manifest's.")
            yield np.frombuffer(bytearray(data), kind)

    def write_bits(self, what: str, bits: np.ndarray) -> str | None:
        return self._write_bits(what, bits) if bits.any() else None

    def bits(self, path: str | None, count: int) -> np.ndarray:
        if path is None:
            return np.zeros(count, bool)
        return selection.from_bytes(manifests.read_file(self.root, self.manifest, path), count)

    def showing(self, segment: Segment, visible: np.ndarray) -> Segment:
        path = None if visible.all() else self._write_bits("visible", visible)
        return Segment(**{**vars(segment), "selection": path, "examples": int(np.count_nonzero(visible))})

    def reader(self, segment: Segment) -> SplitReader:
        return SplitReader(self.root, self.manifest, segment)

    def keys(self, segment: Segment, places: np.ndarray) -> list[str]:
        return self.reader(segment).take_arrow(places.copy(), ["key"])["key"].to_pylist()

    def _write_bits(self, what: str, bits: np.ndarray) -> str:
        data = selection.to_bytes(bits)
        return self._equal(StoredFile.of(data), ".selection") or self.write(f"{self.name(what)}.selection", data)

    def _equal(self, file: StoredFile, suffix: str) -> str | None:
        return next((path for path, other in self.files.items() if other == file and path.endswith(suffix)), None)


def rechunked(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same entries in chunks of `CHUNK_ROWS`."""
    held: list[np.ndarray] = []
    count = 0
    for array in arrays:
        held.append(array)
        count += len(array)
        while count >= CHUNK_ROWS:
            whole = pointers.joined(held) if held[1:] else held[0]
            yield whole[:CHUNK_ROWS]
            held, count = [whole[CHUNK_ROWS:]], count - CHUNK_ROWS
    if count:
        yield pointers.joined(held)


def placed(chunks: Iterable[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
    """Each chunk with the rows of its stock that it is for."""
    start = 0
    for chunk in chunks:
        yield slice(start, start + len(chunk)), chunk
        start += len(chunk)
