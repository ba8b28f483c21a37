"""Writes TFRecord files and tf.Examples without TensorFlow, for generated input."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from beam_jobs.formats.tfrecord import FOOTER, HEADER, checksum
from prebatch import storage

_WINDOW_BITS = {"gzip": 31, "zlib": 15}


def write_tfrecord(url: str, records: Iterable[bytes], compression: Literal["none", "gzip", "zlib"] = "none") -> None:
    deflater = None if compression == "none" else zlib.compressobj(wbits=_WINDOW_BITS[compression])
    with storage.writing(storage.absolute(url)) as file:
        for record in records:
            header = HEADER.pack(len(record), checksum(len(record).to_bytes(8, "little")))
            framed = header + record + FOOTER.pack(checksum(record))
            file.write(deflater.compress(framed) if deflater else framed)
        if deflater:
            file.write(deflater.flush())


def encode_example(features: Mapping[str, Any]) -> bytes:
    """A tf.Example of numbers, `str` or `bytes`, single or in lists or arrays.

    A uint8 array becomes one string for each value, as the object-centric datasets store their pixels.
    """
    entries = (field(1, field(1, name.encode()) + field(2, _feature(value))) for name, value in features.items())
    return field(1, b"".join(entries))


def field(number: int, value: bytes | int) -> bytes:
    """One field of a protocol buffer message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _feature(value: Any) -> bytes:
    items = [value] if isinstance(value, str | bytes) else value
    if isinstance(items, list) and items and isinstance(items[0], str | bytes):
        return field(1, b"".join(field(1, item.encode() if isinstance(item, str) else item) for item in items))
    array = np.asarray(value).reshape(-1)
    if array.dtype == np.uint8:
        wire = np.empty((array.size, 3), np.uint8)
        wire[:, 0], wire[:, 1], wire[:, 2] = 0x0A, 1, array
        return field(1, wire.tobytes())
    if array.dtype.kind == "f":
        return field(2, field(1, array.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(_varint(int(number)) for number in array)))


def _varint(number: int) -> bytes:
    number &= 0xFFFFFFFFFFFFFFFF
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
