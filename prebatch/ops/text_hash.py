"""seq_flow_lite's `murmur` hash, in two halves.

The host hashes each token to 128 bits, its code. Every feature follows from the code, so the second half can
run on a device. JAX has no 64-bit integers by default, so that half works on pairs of 32-bit ones.
"""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

Array = Any
_Word = tuple[Array, Array]  # The low and the high half.

CODE_WORDS = 4

_A = 0xC6A4A7935BD1E995
_B = 0x9E3779B97F4A7835


def bytes_of(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All the bytes of an array of strings, and the offset of each string in them with one for the end."""
    _, offsets, data = strings.cast(pa.large_binary()).buffers()
    edges = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def codes_of(tokens: pa.Array) -> np.ndarray:
    """uint32 [tokens, 4]: the hash's first two words, low halves first."""
    data, edges = bytes_of(tokens)
    data = np.concatenate([data, np.zeros(8, np.uint8)])
    eights = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # The 8 bytes from every offset on.
    at = edges[:-1].copy()
    left = np.diff(edges)
    u = left.astype(np.uint64) * _A
    v = np.zeros(len(tokens), np.uint64)
    long = np.flatnonzero(left >= 8)
    while len(long):
        u[long] = (u[long] ^ (_shift(_signed(eights[at[long]]) * _A) * _A)) * _A
        v[long] ^= u[long]
        at[long] += 8
        left[long] -= 8
        long = long[left[long] >= 8]
    tail = _signed(eights[at] & ((1 << (8 * left).astype(np.uint64)) - 1))
    u = np.where(left > 0, (u ^ tail) * _A, u)
    v = np.where(left > 0, v ^ u, v)
    u = _shift(u) * _A
    return np.stack([_shift(u), _shift((v ^ u) * _B) * _B], axis=1).astype("<u8").view("<u4")


def _shift(words: np.ndarray) -> np.ndarray:
    return words ^ (words >> 47)


def _signed(words: np.ndarray) -> np.ndarray:
    """The original widens signed chars: all bits above the first byte of 0x80 or more are set."""
    high = words & 0x8080808080808080
    return words | ~(((high & (~high + 1)) << 1) - 1)


def features_of(xp: Any, codes: Array, size: int) -> Array:
    """float32 [..., size] of -1, 0 and 1, from codes [..., 4]. A code of zeros, which is padding, gives zeros."""
    state = tuple(codes[..., word] for word in range(CODE_WORDS))
    count = -(-size // 64)
    if xp is np:
        states = itertools.accumulate(range(count - 1), lambda last, _: _next(last), initial=state)
        octets = np.stack([half for pair in states for half in pair], axis=-1).view(np.uint8)
        features = np.take(_ternary(np, np.arange(256, dtype=np.uint8)), octets, axis=0, mode="clip")
    else:
        from jax import lax

        # Unrolled, this loop takes XLA minutes to compile.
        _, pairs = lax.scan(lambda last, _: (_next(last), xp.stack(last, axis=-1)), state, length=count)
        features = _ternary(xp, xp.moveaxis(pairs, 0, -2).view(xp.uint8))
    return features.reshape(*codes.shape[:-1], 64 * count)[..., :size]


def _ternary(xp: Any, octets: Array) -> Array:
    """Four features from each byte: two bits, lowest first, give 0, 1, -1 or 0."""
    pairs = octets[..., None] >> np.arange(0, 8, 2, dtype=np.uint8)
    return (pairs & 1).astype(xp.float32) - ((pairs >> 1) & 1).astype(xp.float32)


def _next(state: tuple[Array, ...]) -> tuple[Array, ...]:
    """The hash's next two words."""
    t = _times(_shifted((state[0], state[1])), _A)
    return *_times(_shifted(_times((state[2] ^ t[0], state[3] ^ t[1]), _B)), _B), *_shifted(t)


def _shifted(word: _Word) -> _Word:
    return word[0] ^ (word[1] >> 15), word[1]


def _times(word: _Word, constant: int) -> _Word:
    """The product modulo 2**64. What the low halves carry upwards is found from their 16-bit halves."""
    low, high = word
    c_low, c_high = np.uint32(constant & 0xFFFFFFFF), np.uint32(constant >> 32)
    a = low & 0xFFFF
    b = low >> 16
    c = c_low & 0xFFFF
    d = c_low >> 16
    middle = b * c + ((a * c) >> 16)
    carry = b * d + (middle >> 16) + ((a * d + (middle & 0xFFFF)) >> 16)
    return low * c_low, carry + low * c_high + high * c_low
