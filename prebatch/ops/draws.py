"""Random numbers as a 32-bit hash of counters, so that NumPy and JAX, on any host, draw the same.

fold(h, v) = mix((h + 0x9E3779B9) xor v), where mix is MurmurHash3's 32-bit finaliser
bits       = fold over, from h = 0: seed's low word, seed's high word, epoch, index, position, view, draw
"""

import dataclasses
import math
from typing import Any

import numpy as np

Array = Any  # An array of NumPy or JAX, or a tensor that behaves like one.

# An op of the string may consist of several parts; each numbers its draws in a range of its own.
DRAWS_PER_PART = 1 << 16
_GAMMA_ATTEMPTS = 6  # Each passes with a probability of at least 0.95.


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

    def normal(self, draw: int | np.ndarray) -> Array:
        """Standard normal float32. It also uses the draw after this one."""
        radius = self.xp.sqrt(-2 * self.xp.log(1 - self.uniform(draw)))
        return radius * self.xp.cos(self.uniform(draw + 1, 0, 2 * math.pi))

    def beta(self, draw: int, alpha: float) -> Array:
        """float32 from Beta(alpha, alpha). It uses 40 draws from this one on."""
        difference = self._log_gamma(draw, alpha) - self._log_gamma(draw + 20, alpha)
        return 0.5 + 0.5 * self.xp.tanh(difference / 2)

    def _log_gamma(self, draw: int, shape: float) -> Array:
        """Marsaglia and Tsang's method for `shape` + 1, brought down by a uniform power. A constant is left out."""
        xp = self.xp
        d = shape + 2 / 3
        attempts = draw + 1 + 3 * np.arange(_GAMMA_ATTEMPTS)
        z = self.normal(attempts)
        log_v = 3 * xp.log(xp.maximum(1 + z / math.sqrt(9 * d), np.float32(1e-9)))
        passes = xp.log(1 - self.uniform(attempts + 2)) < z * z / 2 + d * (1 - xp.exp(log_v) + log_v)
        is_first = np.arange(_GAMMA_ATTEMPTS) == xp.argmax(passes, axis=-1)[..., None]
        return xp.where(is_first & passes, log_v, 0).sum(-1) + xp.log(1 - self.uniform(draw)) / shape
