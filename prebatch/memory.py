"""Memory that is used again once nothing refers to it. Fresh pages cost about as much as the copy that fills them."""

import collections
import weakref
from collections.abc import Callable

import numpy as np

_ALIGNMENT = 64  # A cache line. JAX also needs it to use an array without a copy.
_SMALL_BYTES = 32 << 10  # The C library reuses these well enough.
_SIZES_IN_A_DOUBLING = 32  # So rounding up wastes at most 3%.


class Pool:
    """Keeps about `spare_bytes` that nobody uses, and a few pieces of any size. Any thread may take and drop."""

    def __init__(self, spare_bytes: int, keeps_all: bool = False) -> None:
        """`keeps_all` suits an owner who drops much at once and then takes as much again."""
        self._spare_bytes = spare_bytes
        self._keeps_all = keeps_all
        self._spare: dict[int, collections.deque[np.ndarray]] = {}
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], np.ndarray]] = {}
        self._give_back = _returner(weakref.ref(self))

    def take(self, size: int) -> np.ndarray:
        """Bytes of any content. They come back when the array and all views of it are gone."""
        if size < _SMALL_BYTES:
            return np.empty(size, np.uint8)
        step = (1 << size.bit_length() - 1) // _SIZES_IN_A_DOUBLING
        rounded = -(-size // step) * step
        try:
            piece = self._spare[rounded].pop()
        except (KeyError, IndexError):
            self._trim()
            whole = np.empty(rounded + _ALIGNMENT, np.uint8)
            piece = whole[-whole.ctypes.data % _ALIGNMENT :][:rounded]
        lent = np.frombuffer(piece.data, np.uint8, size)  # Through a memoryview, so that views of it keep it alive.
        reference = weakref.ref(lent, self._give_back)
        self._lent[id(reference)] = reference, piece
        return lent

    def _keep(self, reference: object) -> None:
        _, piece = self._lent.pop(id(reference))
        alike = self._spare.setdefault(len(piece), collections.deque())
        if self._keeps_all or len(alike) < 3 or self._unused() + len(piece) <= self._spare_bytes:
            alike.append(piece)

    def _unused(self) -> int:
        return sum(size * len(pieces) for size, pieces in list(self._spare.items()))

    def _trim(self) -> None:
        """Frees sizes that are no longer asked for."""
        if self._unused() > self._spare_bytes:
            self._spare = {}


def _returner(pool: weakref.ref[Pool]) -> Callable[[object], None]:
    """Batches that outlive their loop must not keep its spare memory."""

    def give_back(reference: object) -> None:
        if owner := pool():
            owner._keep(reference)

    return give_back
