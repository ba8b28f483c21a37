"""Reads tf.Example messages without TensorFlow."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from beam_jobs.formats import protobuf
from prebatch.errors import BadRecordError

BYTES, FLOATS, INTEGERS = "bytes_list", "float_list", "int64_list"

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Integers" oneof_index: 0 }
}
"""


@functools.cache
def _feature_class() -> Any:
    pool = descriptor_pool.DescriptorPool()  # Our own, so that TensorFlow can be imported beside us.
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Feature"))


class Features:
    """One tf.Example. A feature is parsed only when asked for; every fault is a `BadRecordError`."""

    def __init__(self, record: bytes | memoryview) -> None:
        self.raw: dict[str, memoryview] = {}
        for features in protobuf.parts(record, 1):
            for entry in protobuf.parts(features, 1):
                found = dict(protobuf.fields(entry))
                name, value = found.get(1, b""), found.get(2, memoryview(b""))
                if isinstance(name, int) or isinstance(value, int):
                    raise BadRecordError("not a tf.Example")
                self.raw[str(name, "utf-8", "backslashreplace")] = value

    def __contains__(self, name: str) -> bool:
        return name in self.raw

    def parse(self, name: str) -> tuple[str | None, Sequence[Any]]:
        """The feature's kind, which may be unset, and its values."""
        try:
            feature = _feature_class().FromString(self._find(name))
        except message.DecodeError:
            raise BadRecordError(f"feature {name!r} is not a valid list of values") from None
        kind = feature.WhichOneof("kind")
        return kind, getattr(feature, kind).value if kind else ()

    def values(self, name: str, kind: str, count: int | None = None) -> Sequence[Any]:
        found, values = self.parse(name)
        if found not in (kind, None):
            raise BadRecordError(f"feature {name!r} is stored as {found}, not {kind}")
        if count is not None and len(values) != count:
            raise BadRecordError(f"feature {name!r} has {len(values):,} values, not {count:,}")
        return values

    def blob(self, name: str) -> bytes:
        return self.values(name, BYTES, 1)[0]

    def text(self, name: str) -> str:
        try:
            return self.blob(name).decode()
        except UnicodeDecodeError:
            raise BadRecordError(f"feature {name!r} is not UTF-8 text") from None

    def integer(self, name: str) -> int:
        return self.values(name, INTEGERS, 1)[0]

    def floats(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        packed = self._only_list(name, 2)
        first = next(protobuf.fields(packed), (0, 0))
        # One packed run that fills the list needs no Python float for each value.
        if first[0] == 1 and len(packed) > 64 and len(packed) - len(first[1]) <= 6 and len(first[1]) % 4 == 0:
            values = np.frombuffer(first[1], "<f4")
        else:
            values = np.array(self.values(name, FLOATS), np.float32)
        return values if shape is None else _shaped(name, values, shape)

    def uint8(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Bytes stored as one string each, or as one long string. The result may be a strided view."""
        wire = np.frombuffer(self._only_list(name, 1), np.uint8)
        count = math.prod(shape)
        if count and len(wire) == 3 * count and _has_one_byte_strings(wire):
            return wire[2::3].reshape(shape)
        strings = self.values(name, BYTES)
        if len(strings) > 1 and len(set(map(len, strings))) > 1:
            raise BadRecordError(f"feature {name!r} holds strings of different lengths")
        return _shaped(name, np.frombuffer(b"".join(strings), np.uint8), shape)

    def _find(self, name: str) -> memoryview:
        if name not in self.raw:
            raise BadRecordError(
                f"no feature {name!r}; the record has {', '.join(sorted(self.raw)) or 'none'}"
            )
        return self.raw[name]

    def _only_list(self, name: str, number: int) -> memoryview:
        """The feature's list, if it is of this kind and written in the ordinary way; otherwise empty."""
        found = list(protobuf.fields(self._find(name)))
        if len(found) == 1 and found[0][0] == number and isinstance(found[0][1], memoryview):
            return found[0][1]
        return memoryview(b"")


def _has_one_byte_strings(wire: np.ndarray) -> bool:
    """Whether every value is framed as `0A 01 <value>`."""
    return bool((np.ndarray(len(wire) // 3, "<u2", wire, strides=3) == 0x010A).all())


def _shaped(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.size != math.prod(shape):
        raise BadRecordError(
            f"feature {name!r} has {values.size:,} values, but the shape {list(shape)} needs {math.prod(shape):,}"
        )
    return values.reshape(shape)
