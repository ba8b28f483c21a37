"""Random numbers as a 32-bit hash of counters, so that NumPy and JAX, on any host, draw the same.

fold(h, v) = mix((h + 0x9E3779B9) xor v), where mix is MurmurHash3's 32-bit finaliser
bits       = fold over, from h = 0: seed's low word, seed's high word, epoch, index, position, view, draw
"""

import dataclasses
import math
from typing import Any

import numpy as np

Array = Any  # A NumPy or a JAX array.

# An op of the string may consist of several parts; each numbers its draws in a range of its own.
DRAWS_PER_PART = 1 << 16


def fold(xp: Any, state: Array, value: Array) -> Array:
    # Ufuncs wrap around quietly, where operators on NumPy scalars would warn.
    x = xp.add(state, np.uint32(0x9E3779B9)) ^ value
    x = xp.multiply(x ^ (x >> 16), np.uint32(0x85EBCA6B))
    x = xp.multiply(x ^ (x >> 13), np.uint32(0xC2B2AE35))
    return x ^ (x >> 16)


@dataclasses.dataclass(frozen=True)
class Draws:
    """One op's random numbers: each draw has a value for every row and view.

    `draw` numbers them, from 0 to 65,535. A 1-D NumPy array of such numbers adds a last axis to the result.
    """

    xp: Any
    state: Array
    first: int = 0

    @classmethod
    def start(
        cls, xp: Any, seed: int, epoch: Array, index: Array, position: int, part: int, views: tuple[int, ...]
    ) -> "Draws":
        state: Array = np.uint32(0)
        for word in (seed & 0xFFFFFFFF, (seed >> 32) & 0xFFFFFFFF):
            state = fold(np, state, np.uint32(word))
        for counter in (epoch, index, position):
            state = fold(xp, state, xp.asarray(counter).astype(np.uint32))
        view = np.arange(math.prod(views), dtype=np.uint32).reshape(views)
        return cls(xp, fold(xp, state[(..., *[None] * len(views))], view), part * DRAWS_PER_PART)

    def bits(self, draw: int | np.ndarray) -> Array:
        numbers = np.asarray(draw + self.first, np.uint32)
        return fold(self.xp, self.state[..., None] if numbers.ndim else self.state, numbers)

    def uniform(self, draw: int | np.ndarray, low: float = 0.0, high: float = 1.0) -> Array:
        """float32 in [low, high)."""
        unit = (self.bits(draw) >> 8).astype(np.float32) * np.float32(2.0**-24)
        return np.float32(low) + unit * np.float32(high - low)

    def below(self, draw: int | np.ndarray, limit: Array) -> Array:
        """int32 in [0, limit); 0 where the limit is not positive."""
        return (self.bits(draw) % self.xp.maximum(limit, 1).astype(np.uint32)).astype(np.int32)
