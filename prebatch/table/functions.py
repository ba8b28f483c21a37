"""A user's function of batches: loading it once in a process, noting what it reads, and checking what it gives."""

import contextlib
import threading
from collections.abc import Callable, Hashable, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from prebatch.errors import PrebatchError, UsageError, describe
from prebatch.format.columns import Column, Spec, arrow_schema, spec_of
from prebatch.reader.gather import Batch
from prebatch.writer import rows

T = TypeVar("T")

_loading = threading.Lock()
_loaded: dict[Hashable, Any] = {}


class Function(Protocol):
    """Describes a function, and can travel to a worker."""

    @property
    def name(self) -> str:
        """For messages."""

    @property
    def rows_at_once(self) -> int: ...

    def call(self, batch: Batch, source: str) -> Mapping[str, Any]:
        """A value for each row of a batch of that split of the input, by column. Any thread may call it."""


class Stored(NamedTuple):
    """What a function may give for a column whose stored type it knows, with any codec applied."""

    column: Column
    values: pa.Array


class WatchedBatch(dict[str, np.ndarray]):
    """A batch that notes which columns are looked at, or looked for in vain."""

    def __init__(self, batch: Batch, read: set[str]) -> None:
        super().__init__(batch)
        self.read = read

    def __getitem__(self, name: str) -> np.ndarray:
        self.read.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and not super().__contains__(name):
            self.read.add(name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        """Overriding it makes `dict(batch)` and `**batch` go through `__getitem__`."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.read.add(name)
        return super().pop(name, *default)

    def items(self) -> ItemsView[str, np.ndarray]:  # type: ignore[override]
        return ItemsView(self)

    def values(self) -> ValuesView[np.ndarray]:  # type: ignore[override]
        return ValuesView(self)

    def copy(self) -> "WatchedBatch":
        return WatchedBatch(dict(super().items()), self.read)


def loaded_once(identity: Hashable, load: Callable[[], T]) -> T:
    """A process holds one model at a time. `identity` should name the command's run, since weights may change."""
    with _loading:
        if identity not in _loaded:
            _loaded.clear()
            _loaded[identity] = load()
        return _loaded[identity]


def unload() -> None:
    with _loading:
        _loaded.clear()


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Around a user's code."""
    try:
        yield
    except (StopIteration, SystemExit) as error:  # They would end a loop, or the command, as if all were well.
        raise PrebatchError(f"{describe(error)} {where}") from error
    except Exception as error:
        error.add_note(where)
        raise


def columns_of(name: str, outputs: Any, keys: np.ndarray, expected: Spec | None = None) -> pa.RecordBatch:
    """What the function `name` gave for the rows with `keys`, as it is stored. It must be of the `expected` types."""
    if not isinstance(outputs, Mapping) or not outputs or not all(isinstance(column, str) for column in outputs):
        raise UsageError(
            f"{name} must give a dict from column name to array, as in {{'score': scores}}, "
            f"but gave a {type(outputs).__name__}."
        )
    arrays, spec = {}, {}
    for column, values in outputs.items():
        spec[column], arrays[column] = _column(name, column, values, keys, (expected or {}).get(column))
    if expected is None:
        return pa.record_batch(list(arrays.values()), arrow_schema(spec))
    for column in expected | spec:
        if expected.get(column) != spec.get(column):
            raise UsageError(
                f"{name} gives {column!r} as {spec.get(column, 'absent')} for the batch of {keys[0]!r}, but as "
                f"{expected.get(column, 'absent')} for other rows. Give every row the same type and shape, and wrap "
                "values whose length varies in prebatch.Ragged."
            )
    return pa.record_batch([arrays[column] for column in expected], arrow_schema(expected))


def _column(name: str, column: str, values: Any, keys: np.ndarray, expected: Column | None) -> tuple[Column, pa.Array]:
    if isinstance(values, Stored):
        return values
    if not isinstance(values, list | tuple):
        values = _as_array(name, column, values)
    count = len(values) if isinstance(values, list | tuple) or values.ndim else 0
    if count != len(keys):
        raise UsageError(f"{name} must give {column!r} a value for each row, but gave {count} for {len(keys)} rows.")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        kind = Column(values.dtype.name, values.shape[1:])
        return kind, kind.to_arrow(np.ascontiguousarray(values))
    listed = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if all(isinstance(value, np.ndarray | list) for value in listed):
        varies = len({len(value) for value in listed}) > 1 or (expected and not expected.is_fixed_width)
        listed = [rows.Ragged(np.asarray(value)) if varies else np.asarray(value) for value in listed]
    elif all(isinstance(value, int | float) for value in listed):
        return _column(name, column, np.asarray(listed), keys, expected)
    batch = rows.from_examples([{"key": key, "value": value} for key, value in zip(keys, listed, strict=True)], {})
    return spec_of(batch.schema)["value"], batch["value"]


def _as_array(name: str, column: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"NumPy cannot take the {type(values).__name__} that {name} gives as {column!r}: {str(error)[:200]} "
            "For a PyTorch tensor, give tensor.detach().float().cpu().numpy()."
        ) from None
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # Exact, and Arrow has no bfloat16.
