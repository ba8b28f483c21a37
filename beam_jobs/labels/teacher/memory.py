"""What a teacher said in the build before, by what it was shown, so that a new file costs only its own rows."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import xxhash

from beam_jobs.labels import deciding, prediction_tables
from beam_jobs.labels.teacher.teachers import Teacher
from beam_jobs.recipe.settings import PseudoLabels
from prebatch import storage
from prebatch.table import probes
from prebatch.writer import pointers

COLUMN = "seen"  # In the parts of a teacher's table.
MAX_BYTES = 512 << 20  # In each worker process: about 20 million rows. The teacher runs again for the rest.


class CachedTeacher:
    """A teacher that is asked only about rows that the table at `url` has not seen."""

    def __init__(self, teacher: Teacher, settings: PseudoLabels, url: str | None) -> None:
        self.teacher = teacher
        self._lock = threading.Lock()
        self._is_current: bool | None = None
        self.dtype = np.dtype([*pointers.HASHES, *deciding.predicted_fields(settings)])
        remembered = [np.zeros(0, self.dtype)]
        left = MAX_BYTES
        if url:
            for file in storage.walk(url):
                if left > 0 and file.url.endswith(".parquet"):
                    with storage.open_read(file.url) as stream:
                        for batch in pq.ParquetFile(stream).iter_batches():
                            entries = pointers.of_digests(batch[COLUMN].to_pylist(), self.dtype)
                            remembered.append(prediction_tables.filled(entries, batch, settings))
                            left -= entries.nbytes
        self._known = pointers.in_order(pointers.joined(remembered))
        self._hashes = np.ascontiguousarray(self._known["hash"])

    def predict(self, keys: Sequence[str], looked: list[Any]) -> np.ndarray:
        """Predictions, with the hashes of what was seen."""
        entries = pointers.of_digests(map(_digest, keys, looked), self.dtype)
        is_new = np.ones(len(entries), bool)
        if len(self._known):
            nearest = self._known[np.searchsorted(self._hashes, entries["hash"]).clip(max=len(self._known) - 1)]
            is_new = (nearest["hash"] != entries["hash"]) | (nearest["check"] != entries["check"])
            if not self._is_still_right([looked[row] for row in np.flatnonzero(~is_new)], nearest[~is_new]):
                is_new[:] = True
            entries[~is_new] = nearest[~is_new]
        if new := np.flatnonzero(is_new).tolist():
            said = self.teacher.predict([keys[row] for row in new], [looked[row] for row in new])
            for name in said.dtype.names or ():
                entries[name][new] = said[name]
        return entries

    def _is_still_right(self, looked: list[Any], said: np.ndarray) -> bool:
        """A function's weights may have changed. The first rows that the table knows decide for all."""
        with self._lock:
            if self._is_current is None and looked:
                self._is_current = self.teacher.still_gives(looked[: probes.ROWS], said[: probes.ROWS])
            return self._is_current is not False


def _digest(key: str, looked: Any) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    by_name = looked if isinstance(looked, Mapping) else {"": looked}
    for name, value in by_name.items():
        if isinstance(value, str | bytes):
            kind = ""
            data = value.encode() if isinstance(value, str) else value
        else:
            array = np.asarray(getattr(value, "values", value))
            kind = f"{array.dtype.str}{array.shape}"
            data = array.tobytes()
        digest.update(f"\0{name}\0{kind}\0{len(data)}\0".encode())
        digest.update(data)
    return digest.digest()
