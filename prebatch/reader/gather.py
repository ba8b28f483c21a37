"""Copies scattered rows of stored batches into arrays: the one copy that an example costs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from prebatch.errors import CorruptDataError, UsageError
from prebatch.format import blocks, codecs, pages
from prebatch.format.columns import BYTES, STRING, Column
from prebatch.format.index import MAX_STORED_BATCH_BYTES, Index, stored_width
from prebatch.native import gather as kernels
from prebatch.reader import arrays
from prebatch.reader.arrays import item_bytes
from prebatch.reader.rows import LocatedRows
from prebatch.threads import Workers

Batch = dict[str, np.ndarray]

LENGTH_SUFFIX = "_length"

_SMALL_ROW_BYTES = 16 << 10  # Smaller rows are mostly Python's work, for which threads would only queue.
_CACHED_BYTES = 64 << 10  # Small frames are gathered this many at a time, and large ones decoded in place.
_EXPANSION = 10  # A guess at decoded bytes to a stored one, for rows of no fixed size.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """How columns are delivered."""

    pad: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Lists, as one array and NAME_length.
    truncate: bool = False  # Whether a longer list is cut, or refused.
    undecoded: tuple[str, ...] = ()  # Columns with a codec of fixed width, as uint8 [rows, bytes].
    allocate: Callable[[int], Any] | None = None  # Gives a writable buffer of that many bytes, for an array.


class Decoders(Workers):
    """Threads that start only when a column has a codec."""

    def run(self, work: Callable[[range], None], rows: int, row_bytes: int) -> None:
        """Calls `work` on parts of `range(rows)`."""
        if self._count == 1 or rows < 2 or row_bytes < _SMALL_ROW_BYTES:
            work(range(rows))
        else:
            parts = min(2 * self._count, rows)
            self.map(work, (range(rows * part // parts, rows * (part + 1) // parts) for part in range(parts)))


@dataclasses.dataclass(frozen=True)
class Cells:
    """One column of some rows, in memory."""

    index: Index
    name: str
    rows: LocatedRows
    buffers: list[memoryview]  # For each of `rows.stored_batches`.
    starts: np.ndarray  # Where in each the column lies, as in `Index.starts`.
    column: Column
    pages: list[kernels.Pages | None] | None = None  # For each buffer whose bytes are checked as they are read.

    @classmethod
    def of(
        cls,
        index: Index,
        name: str,
        rows: LocatedRows,
        buffers: list[memoryview],
        pages: list[kernels.Pages | None] | None,
    ) -> "Cells":
        starts = index.starts[name][rows.stored_batches].astype(np.int64)
        return cls(index, name, rows, buffers, starts, index.spec[name], pages)

    def numpy(self, form: Form, decoders: Decoders) -> Batch:
        """The column and, if it is padded, its lengths."""
        if self.name not in self.index.ways:
            return self._numpy(form, decoders)
        columns, way_of = self.index.ways[self.name]
        ways = way_of[self.rows.stored_batches][self.rows.source]
        result = Batch()
        for way in np.unique(ways).tolist():
            places = np.flatnonzero(ways == way)
            alike = dataclasses.replace(self, rows=self.rows[places], column=columns[way])
            part = alike._numpy(form, decoders)
            if columns[way].dtype != self.column.dtype:
                part[self.name] = part[self.name].astype(self.column.dtype)
            if len(places) == len(self.rows):
                return part
            scatter(part, places, result, len(self.rows), form)
        return result

    def arrow(self) -> pa.Array:
        """The values as they are stored, of the column's `arrow_type`."""
        if stored_width(self.column) is not None:
            return arrays.of_fixed(self.column, self._fixed(Form()))
        spans = self._spans()
        if spans.size.sum() > MAX_STORED_BATCH_BYTES:
            raise UsageError(f"{len(self.rows):,} rows of {self.name!r} are over 2 GB. Ask for fewer rows at a time.")
        with self._damage():
            return arrays.of_packed(self.column, *self._packed(spans))

    def _numpy(self, form: Form, decoders: Decoders) -> Batch:
        column, name = self.column, self.name
        if column.is_fixed_width:
            return {name: self._fixed(form).view(column.dtype).reshape(len(self.rows), *column.shape)}
        if name in form.undecoded and stored_width(column) is not None:
            return {name: self._fixed(form)}
        spans = self._spans()
        if spans.pages:
            self._copy(spans)
            spans = spans._replace(pages=None)
        if column.codec == blocks.NAME:
            return {name: self._from_blocks(spans, form, decoders)}
        if column.codec and name not in form.pad:
            return {name: self._decoded(spans.views(), form, decoders)}
        if column.codec:
            lists = [row.reshape(-1).view(np.uint8) for row in self._decoded(spans.views(), form, decoders)]
            sizes = np.fromiter(map(len, lists), np.int64, len(lists))
            spans = kernels.Spans(lists, np.arange(len(lists), dtype=np.int32), np.zeros_like(sizes), sizes)
        if name in form.pad:
            return self._padded(spans, form)
        if column.dtype in (STRING, BYTES):
            with self._damage():
                return {name: kernels.objects(spans, column.dtype == STRING)}
        ends, packed = self._packed(spans)
        return {name: column.list_rows(packed, ends // column.item_bytes)}

    def _fixed(self, form: Form) -> np.ndarray:
        out = empty((len(self.rows), stored_width(self.column) or 0), "uint8", form)
        self._copy(self._spans(), out)
        return out

    def _from_blocks(self, spans: kernels.Spans, form: Form, decoders: Decoders) -> np.ndarray:
        column = self.column
        width = spans.size.item()
        out = empty((len(self.rows), *column.shape), "uint8", form)
        step = max(_CACHED_BYTES // width, 1)

        def decode(part: range) -> None:
            frames = np.empty((min(step, len(part)), width), np.uint8)
            for start in part[::step]:
                some = slice(start, min(start + step, part.stop))
                if step == 1:
                    buffer = spans.buffers[spans.source[start]]
                    frames = np.frombuffer(buffer, np.uint8, width, spans.begin[start])[None]
                else:
                    kernels.copy(spans._replace(source=spans.source[some], begin=spans.begin[some]), frames)
                blocks.decode(frames[: some.stop - start], column.shape, out[some])

        decoders.run(decode, len(out), column.row_bytes)
        return out

    def _copy(self, spans: kernels.Spans, out: np.ndarray | None = None, places: np.ndarray | None = None) -> None:
        with self._damage():
            row = kernels.copy(spans, out, places)
        if row is not None:
            block = self.index.blocks[self.name][self.rows.stored_batches[spans.source[row]]]
            raise pages.damaged(self.index.url(block), self.index.offset[block] + spans.begin[row])

    def _spans(self) -> kernels.Spans:
        rows = self.rows
        width = stored_width(self.column)
        begin = self.starts[:, 0].take(rows.source) + rows.within.astype(np.int64) * (4 if width is None else width)
        spans = kernels.Spans(self.buffers, rows.source, begin, np.array([8 if width is None else width]), self.pages)
        if width is not None:
            return spans
        offsets = np.empty((len(rows), 8), np.uint8)
        self._copy(spans, offsets)
        first, last = offsets.view("<u4").T.astype(np.int64, order="C") * item_bytes(self.column)
        begin = self.starts[:, 1].take(rows.source) + first
        size = last - first
        lengths = np.fromiter(map(len, self.buffers), np.int64, len(self.buffers))
        with self._damage():
            if ((size < 0) | (begin < 0) | (begin + size > lengths.take(rows.source))).any():
                raise ValueError("a row is out of bounds")
        return spans._replace(begin=begin, size=size)

    def _packed(self, spans: kernels.Spans) -> tuple[np.ndarray, np.ndarray]:
        ends = np.concatenate([[0], np.cumsum(spans.size)])
        values = np.empty(ends[-1], np.uint8)
        self._copy(spans, values, ends[:-1])
        return ends, values

    def _padded(self, spans: kernels.Spans, form: Form) -> Batch:
        name = self.name
        length = form.pad[self.name]
        item = self.column.item_bytes
        if not form.truncate and spans.size.max(initial=0) > length * item:
            row = int(np.argmax(spans.size > length * item))
            raise UsageError(
                f"{name!r} of row {self.rows.numbers[row]} has {spans.size[row] // item:,} values, more than the "
                f"{length:,} that it is padded to. Pad it to a greater length, or pass truncate=True."
            )
        sizes = np.minimum(spans.size, length * item)
        out = empty((len(self.rows), length, *self.column.shape[1:]), self.column.dtype, form)
        out.fill(0)
        places = np.arange(len(self.rows)) * (length * item)
        self._copy(spans._replace(size=sizes), out.reshape(-1).view(np.uint8), places)
        return {name: out, name + LENGTH_SUFFIX: (sizes // item).astype(np.int32)}

    def _decoded(self, frames: list[memoryview], form: Form, decoders: Decoders) -> np.ndarray:
        column = self.column
        if column.is_numeric:
            row_bytes = column.row_bytes
            rows = empty((len(frames), *column.shape), column.dtype, form)
            decode_into = codecs.row_decoder(column)

            def fill(row: int) -> None:
                decode_into(frames[row], rows[row, ...])

        else:
            row_bytes = _EXPANSION * sum(map(len, frames)) // max(len(frames), 1)
            rows = np.empty(len(frames), object)
            decode = codecs.value_decoder(column)
            convert = _converter(column)

            def fill(row: int) -> None:
                rows[row] = convert(decode(frames[row]))

        def fill_all(part: range) -> None:
            for row in part:
                try:
                    fill(row)
                except ValueError as error:
                    raise CorruptDataError(
                        f"{self._urls(self.rows.source[row : row + 1])} is damaged: {self.name!r} of row "
                        f"{self.rows.numbers[row]} does not decode as {column}: {error}. Rebuild the dataset."
                    ) from None

        decoders.run(fill_all, len(frames), row_bytes)
        return rows

    @contextlib.contextmanager
    def _damage(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CorruptDataError(
                f"{self._urls(self.rows.source)} is damaged: {self.name!r} cannot be read: {error}. "
                "Rebuild the dataset."
            ) from None

    def _urls(self, sources: np.ndarray) -> str:
        blocks = self.index.blocks[self.name][self.rows.stored_batches[sources]]
        urls = list(dict.fromkeys(map(self.index.url, blocks.tolist())))
        return " or ".join(urls[:3]) + (" or a file beside them" if len(urls) > 3 else "")


def empty(shape: tuple[int, ...], dtype: Any, form: Form) -> np.ndarray:
    if form.allocate is None or np.dtype(dtype).hasobject or not math.prod(shape):
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, form.allocate(math.prod(shape) * np.dtype(dtype).itemsize))


def scatter(part: Batch, places: np.ndarray | slice, whole: Batch, count: int, form: Form) -> None:
    """Puts some rows in their places in a batch of `count`, whose arrays it makes when they are first needed."""
    for name, values in part.items():
        if name not in whole:
            whole[name] = empty((count, *values.shape[1:]), values.dtype, form)
        whole[name][places] = values


def blank(column: Column, count: int) -> np.ndarray:
    """`count` rows of padding."""
    if column.is_numeric:
        return np.zeros((count, *column.shape), column.dtype)
    if column.codec in codecs.OWN_SIZE:
        shape = (1, 1, 3) if column.codec == codecs.ORIGINAL else (0, 1, 1)
        return np.fromiter((np.zeros(shape, np.uint8) for _ in range(count)), object, count)
    return np.fromiter(map(_converter(column), [b""] * count), object, count)


def blanks(name: str, column: Column, count: int, form: Form) -> Batch:
    """The same, in the form in which the column is delivered."""
    if name in form.pad:
        padded = np.zeros((count, form.pad[name], *column.shape[1:]), column.dtype)
        return {name: padded, name + LENGTH_SUFFIX: np.zeros(count, np.int32)}
    if name in form.undecoded and column.codec and (width := stored_width(column)):
        return {name: np.zeros((count, width), np.uint8)}
    return {name: blank(column, count)}


def _converter(column: Column) -> Callable[[Any], Any]:
    """Makes a row's value from its bytes, for a column whose rows do not stack."""
    if column.codec in codecs.OWN_SIZE:
        return np.asarray
    if column.dtype == STRING:
        return lambda value: str(value, "utf-8")
    if column.dtype == BYTES:
        return bytes
    return lambda value: np.frombuffer(value, column.dtype).reshape(-1, *column.shape[1:]).copy()
