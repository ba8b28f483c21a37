"""A dataset whose rows come more or less often than once in an epoch. See docs/training/sampling.md."""

import functools
import operator
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from prebatch.errors import UsageError, unknown
from prebatch.format import fingerprints
from prebatch.format.columns import Spec
from prebatch.format.epochs import Epochs
from prebatch.format.order import Lanes, Window
from prebatch.format.roles import LABEL
from prebatch.format.schedule import Schedule
from prebatch.format.train_order import train_windows
from prebatch.format.turns import MAX_TURNS, RowWeights
from prebatch.reader import choosing
from prebatch.reader.batching import Request
from prebatch.reader.choosing import NO_LABEL
from prebatch.reader.gather import Batch
from prebatch.reader.loops import Loop
from prebatch.reader.source import OF_SPLIT, BatchSource, OpSettings
from prebatch.reader.states import StoredFingerprint
from prebatch.reader.stored_rows import StoredRows
from prebatch.storage.session import Traffic

if TYPE_CHECKING:
    from prebatch.ops import Ops

BALANCED = "balanced"
# An epoch's plan takes time for each row and memory for each few hundred turns, so neither may dwarf the other.
MAX_ROWS_FOR_A_TURN = 10_000
MAX_MEAN_WEIGHT = 100
_ANY_MEAN_TURNS = 1 << 24  # An epoch this short may have any mean weight.


class Weighted(BatchSource):
    """What `ds.weighted` returns. Its length is an epoch's, and `_index` numbers the rows of `dataset`.

    Example:
        batch = next(ds.weighted("balanced").train(256))
    """

    def __init__(self, dataset: StoredRows, weights: str | float | npt.ArrayLike) -> None:
        super().__init__()
        self.dataset = dataset
        self.split = dataset.split
        self._given = weights if isinstance(weights, str) else _numbers(weights, len(dataset))
        values, groups = _weights_and_groups(dataset, self._given)
        _check(values)
        self._weights = RowWeights.of(values, groups)
        self._labelled: Weighted | None = None

    def __len__(self) -> int:
        return self._weights.total

    def __repr__(self) -> str:
        return f"<prebatch.Weighted, {len(self):,} examples an epoch, of {self.dataset!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """With its weights, so that a copy reads no column."""
        return _restored, (self.dataset, self._given, self._weights)

    @property
    def spec(self) -> Spec:
        return self.dataset.spec

    @property
    def classes(self) -> list[str] | None:
        return self.dataset.classes

    def fingerprint_before(self, step: int, stored: StoredFingerprint = OF_SPLIT) -> str:
        return fingerprints.combined([self.dataset.fingerprint_before(step, stored), "weighted", self._checksum])

    @property
    def stored_datasets(self) -> Sequence[StoredRows]:
        return (self.dataset,)

    def take(self, indices: Iterable[int], columns: Sequence[str] | None = None) -> Batch:
        """A batch of these rows, as from `dataset.take`.

        Args:
            indices: Values of `_index`.
            columns: The columns to read; by default, all.

        Example:
            weighted.take(batch["_index"], ["key"])
        """
        return self.dataset.take(indices, columns)

    def where(self, condition: str | npt.ArrayLike) -> "Weighted":
        """The rows of `dataset.where`, weighted in the same way.

        Args:
            condition: As for `dataset.where`.

        Example:
            good = ds.weighted("balanced").where("score >= 3")
        """
        if not self._is_array:
            return Weighted(self.dataset.where(condition), self._given)
        if isinstance(condition, str):
            condition = self.dataset.matches(condition)
        chosen = choosing.checked_mask(condition, len(self.dataset))
        return Weighted(self.dataset.where(chosen), np.asarray(self._given)[chosen])

    def labelled(self) -> "Weighted":
        """The rows that have a true label, weighted in the same way.

        Example:
            loop = ds.weighted("score").labelled().train(64)
        """
        if self._labelled is None:
            rows = self.dataset.labelled()
            chosen = self.dataset._has_true_label() if self._is_array else None
            if rows is self.dataset or (self._is_array and chosen is None):
                return self
            self._labelled = Weighted(rows, self._given) if chosen is None else self.where(chosen)
        return self._labelled

    def eval(self, batch_size: int, **options: Any) -> Loop[Batch]:
        raise UsageError("Weights are for training. Evaluate its `.dataset`, which gives every row once.")

    def op_settings(self, ops: "Ops | None") -> OpSettings:
        return self.dataset.op_settings(ops)

    def blank_counters(self, training: bool) -> Batch:
        return {**super().blank_counters(training), "_turn": np.zeros(1, np.int32)}

    @property
    def _is_array(self) -> bool:
        return np.ndim(self._given) > 0

    @functools.cached_property
    def _checksum(self) -> str:
        return self._weights.checksum()

    @property
    def _stored_batch(self) -> int:
        return self.dataset._stored_batch

    @property
    def _epochs(self) -> Epochs:
        return Epochs(self.dataset._epochs.batch_rows, self._stored_batch, self._weights)

    def _checked_columns(self, names: Sequence[str] | None) -> list[str]:
        return self.dataset._checked_columns(names)

    def _windows(self, layouts: Schedule[Lanes], seed: int, step: int) -> Iterator[Window]:
        return train_windows(self._epochs, layouts, seed, step)

    def _batches(self, windows: Iterator[Window], request: Request, traffic: Traffic) -> Generator[Batch]:
        return self.dataset._batches(windows, request, traffic)


def _restored(dataset: StoredRows, given: str | np.ndarray, weights: RowWeights) -> Weighted:
    copy = object.__new__(Weighted)
    BatchSource.__init__(copy)
    vars(copy).update(dataset=dataset, split=dataset.split, _given=given, _weights=weights, _labelled=None)
    return copy


def _numbers(given: Any, rows: int) -> np.ndarray:
    values = np.array(given)
    if values.dtype.kind not in "biuf":
        raise UsageError(
            f"weighted takes a column's name, a number, a number for each row, or {BALANCED!r}; not {given!r:.80}."
        )
    if values.shape not in ((), (rows,)):
        raise UsageError(
            f"weighted needs a number for each of the {rows:,} rows, and this array is {list(values.shape)}. For a "
            "weight by class, pass class_weights[ds.take(range(len(ds)), ['label'])['label']]."
        )
    return values


def _weights_and_groups(dataset: StoredRows, given: str | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's weight, and a value that rows share if their turns are to be rounded together."""
    if not isinstance(given, str):
        values = np.broadcast_to(given, len(dataset))
    elif given != BALANCED:
        values = _column(dataset, given, "biuf", "A weight is one number")
    elif BALANCED in dataset.spec:
        raise UsageError(f"{dataset!r} has a column called {BALANCED!r}. Pass the weights that you mean as an array.")
    else:
        return _balanced(dataset)
    return values, values


def _balanced(dataset: StoredRows) -> tuple[np.ndarray, np.ndarray]:
    """An epoch keeps its length, and the classes that have rows share it equally."""
    labels = _column(dataset, LABEL, "biu", f"{BALANCED!r} needs one whole number as a row's class")
    classes, counts = np.unique(labels, return_counts=True)
    if NO_LABEL in classes.tolist():
        raise UsageError(
            f"{counts[classes == NO_LABEL][0]:,} rows of {dataset!r} have no label, and so no class to balance. Leave "
            "them out first, with .labelled() or .where('label >= 0')."
        )
    groups = classes.searchsorted(labels).astype(np.min_scalar_type(len(classes)))
    return (len(labels) / (len(classes) * counts))[groups], groups


def _column(dataset: StoredRows, name: str, kinds: str, rule: str) -> np.ndarray:
    if name not in dataset.spec:
        raise unknown("column", name, [*dataset.spec, BALANCED])
    column = dataset.spec[name]
    if column.shape or not column.is_numeric or np.dtype(column.dtype).kind not in kinds:
        raise UsageError(f"{rule}, and {name!r} is {column}. Work out a weight for each row, and pass that array.")
    return dataset._reader.for_each_row([name], operator.itemgetter(name), column.dtype)


def _check(values: np.ndarray) -> None:
    is_valid = (values >= 0) & (values <= np.float64(MAX_TURNS))
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise UsageError(
            f"Row {row:,} has the weight {values[row]}. A weight is how often a row comes in an epoch, from 0 to "
            f"{MAX_TURNS:,}. `where` leaves rows out."
        )
    rows = len(values)
    turns = float(values.sum(dtype=np.float64))
    least = max(rows / MAX_ROWS_FOR_A_TURN, 0.75)
    most = max(rows * MAX_MEAN_WEIGHT, _ANY_MEAN_TURNS)
    if not least <= turns <= most:
        raise UsageError(
            f"A weight is how often a row comes in an epoch, and those of these {rows:,} rows add up to {turns:,.6g}. "
            f"That must be from {max(least, 1):,.0f} to {most:,}. For an epoch as long as the dataset, pass "
            "weights / weights.mean()."
        )
