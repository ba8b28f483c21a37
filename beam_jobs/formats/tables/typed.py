"""What the formats with Arrow's own types share: flattened objects, plain cells, and batches of bounded size."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats.tables.batch import Batch, Mark, has_bytes, is_file, is_list
from beam_jobs.formats.tables.json_values import Path
from beam_jobs.formats.tables.reader import Reader, block_bytes
from prebatch.errors import InputError
from prebatch.writer import arrow_values
from prebatch.writer.data_frames import counted_index, numbers_of

MAX_BATCH_ROWS = 16_384


@dataclasses.dataclass
class TypedReader(Reader):
    paths: list[Path] = dataclasses.field(default_factory=list)  # Of `columns + objects`.
    counted: dict[str, range] = dataclasses.field(default_factory=dict)  # Columns that pandas saved as a note.
    keeps_padding: bool = False  # Whether nested values are given as Arrow holds them, and its JSON type as text.

    def describe(self, schema: pa.Schema) -> None:
        self.counted = counted_index(schema, self.count)
        fields = [*schema, *(pa.field(name, pa.int64()) for name in self.counted)]
        described = list(_fields(fields, (), _features(schema)))
        for names, are_objects in ((self.columns, False), (self.objects, True)):
            for path, kind, feature in described:
                if _is_object(kind) == are_objects:
                    names.append(name := ".".join(path))
                    self.paths.append(path)
                    if not self._holds_json(kind) or has_bytes(kind):  # JSON's values tell their own types.
                        self.types[name] = plain(pa.nulls(0, kind)).type
                    self.features[name] = feature

    def batches(self, cells: Mapping[str, pa.Array], first: int, count: int, position: int) -> Iterator[Batch]:
        """Cuts rows by their size once decoded, which a dictionary makes any multiple of their size in the file."""
        for low in range(0, count, MAX_BATCH_ROWS):
            sizes = np.zeros(min(MAX_BATCH_ROWS, count - low), np.int64)
            for column in cells.values():
                sizes += _row_bytes(column[low : low + len(sizes)])
            blocks = (np.cumsum(sizes) - sizes) // (2 * block_bytes(len(cells)))
            starts = (low + np.unique(blocks, return_index=True)[1]).tolist()
            for start, stop in zip(starts, [*starts[1:], low + len(sizes)], strict=True):
                rows = np.arange(first + start, first + stop) + 1
                batch = Batch(self.file, {}, rows, position, first + start, Mark(first + stop))
                batch.keeps_padding = self.keeps_padding
                for name, column in cells.items():
                    if self._holds_json(column.type):
                        batch.add_json(name, batch.nested_values(name, column[start:stop]))
                    else:
                        batch.columns[name] = plain(column[start:stop])
                yield batch

    def _holds_json(self, kind: pa.DataType) -> bool:
        return not self.keeps_padding and arrow_values.holds_json(kind)

    def pick(self, part: pa.RecordBatch, places: Mapping[str, int], first: int) -> dict[str, pa.Array]:
        """`first` is the number of the part's first row."""
        cells = {}
        for name, place in places.items():
            top, *fields = self.paths[place]
            column = numbers_of(self.counted[top], first, len(part)) if top in self.counted else part.column(top)
            cells[name] = pc.struct_field(column, fields) if fields else column
        return cells


@contextlib.contextmanager
def blaming(file: str, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):  # Not the file's fault.
            raise
        raise InputError(f"{file} is damaged or cut short, or is not {format}: {error}") from None


def plain(cells: pa.Array) -> pa.Array:
    """The same values, without the encodings that few of Arrow's functions take."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return plain(cells.dictionary).take(cells.indices)
    if pa.types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(cells))
    if isinstance(kind, pa.FixedShapeTensorType) and not cells.null_count:
        order = kind.permutation or range(len(kind.shape))
        values = cells.storage.flatten().to_numpy(zero_copy_only=False).reshape(len(cells), *kind.shape)
        return nested(values.transpose(0, *(axis + 1 for axis in order)))
    if isinstance(kind, pa.Bool8Type):
        return pc.not_equal(cells.storage, 0)
    if isinstance(cells, pa.ExtensionArray) and kind != pa.uuid():
        return plain(cells.storage)
    if pa.types.is_string_view(kind):
        return cells.cast(pa.large_string())
    return cells.cast(pa.large_binary()) if pa.types.is_binary_view(kind) else cells


def nested(values: np.ndarray) -> pa.Array:
    """An array of any shape, as lists of fixed size."""
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _is_object(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and not is_file(kind)


def _fields(fields: Any, above: Path, features: Any) -> Iterator[tuple[Path, pa.DataType, Any]]:
    for field in fields:
        feature = features.get(field.name) if isinstance(features, dict) else None
        yield (*above, field.name), field.type, feature
        if _is_object(field.type):
            yield from _fields(field.type, (*above, field.name), feature)


def _features(schema: pa.Schema) -> Any:
    try:
        return json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return None


def _row_bytes(cells: pa.Array) -> np.ndarray | int:
    kind = cells.type
    if isinstance(cells, pa.ExtensionArray):
        return _row_bytes(cells.storage)
    if pa.types.is_dictionary(kind) and len(cells.dictionary):
        sizes = np.broadcast_to(_row_bytes(cells.dictionary), len(cells.dictionary))
        return sizes[cells.indices.fill_null(0).to_numpy()]
    if pa.types.is_struct(kind):
        return sum(map(_row_bytes, cells.flatten()))
    if is_list(kind):
        counts = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)
        inner = _row_bytes(cells.flatten())
        if isinstance(inner, int):
            return counts * inner
        return np.diff(np.append(0, np.cumsum(inner))[np.append(0, np.cumsum(counts))])
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):  # A view starts with its length.
        return np.frombuffer(cells.buffers()[1] or b"", np.uint32)[4 * cells.offset :: 4][: len(cells)].astype(np.int64)
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return pc.binary_length(cells).fill_null(0).to_numpy().astype(np.int64)
    return max(kind.bit_width // 8, 1) if pa.types.is_primitive(kind) and kind != pa.null() else 16
