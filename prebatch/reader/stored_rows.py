"""The rows of one split of one version, or some of them: what a dataset is before any weights."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import numpy.typing as npt

from prebatch.errors import UsageError, unknown
from prebatch.format import codecs, fingerprints, objects
from prebatch.format import manifest as manifests
from prebatch.format.columns import DEFAULT_ROLES, Column, Spec
from prebatch.format.epochs import Epochs
from prebatch.format.manifest import Manifest
from prebatch.format.order import Lanes, Window
from prebatch.format.roles import PICTURES
from prebatch.format.schedule import Schedule
from prebatch.format.selection import Selection
from prebatch.format.splits import LABELLED_SUFFIX
from prebatch.format.train_order import train_windows
from prebatch.reader import choosing, splits
from prebatch.reader.batching import Request
from prebatch.reader.choosing import Choice
from prebatch.reader.gather import Batch
from prebatch.reader.loops import LoopTally
from prebatch.reader.options import Options
from prebatch.reader.source import OF_SPLIT, BatchSource, OpSettings, listed
from prebatch.reader.states import StoredFingerprint
from prebatch.storage.session import Session, Traffic

if TYPE_CHECKING:
    from prebatch.ops import Ops


class StoredRows(BatchSource):
    """The part of `Dataset` that `Weighted` and `Mix` build on."""

    def __init__(
        self, root: str, manifest: Manifest, split: str, options: Options | None = None, *, is_pinned: bool = True
    ) -> None:
        if split not in manifest.splits:
            raise UsageError(f"{unknown('split', split, manifest.splits)} {root} has {', '.join(manifest.splits)}.")
        super().__init__()
        self.root = root
        self.manifest = manifest
        self.split = split
        self._is_pinned = is_pinned  # The caller chose this version, and did not just get the latest.
        self._reader = splits.SplitReader(root, manifest, split, options)
        self._split = manifest.splits[split]
        self._choice: Choice | None = None  # Of `where`.
        self._labelled: Self | None = None  # Kept, since finding those rows may read a column.

    def __len__(self) -> int:
        return self._reader.index.examples

    def __repr__(self) -> str:
        version = f", version={self.version}" if self.version > 1 else ""
        among = f" of {self._split.examples:,}" if self._choice else ""
        return f"<prebatch.Dataset {self.root} split={self.split!r}{version}, {len(self):,}{among} examples>"

    def __copy__(self) -> Self:
        return self.for_adapter()

    @property
    def spec(self) -> Spec:
        return self.manifest.spec(self.split)

    @property
    def classes(self) -> list[str] | None:
        """Class names in label order; None where the dataset has none."""
        return self.manifest.classes

    @functools.cached_property
    def split_fingerprint(self) -> str:
        """Of the split's stored rows. A change to another split leaves it alone."""
        return fingerprints.split_fingerprint(self.manifest, self.split)

    def fingerprint_before(self, step: int, stored: StoredFingerprint = OF_SPLIT) -> str:
        return fingerprints.combined([stored(self), self._choice.checksum]) if self._choice else stored(self)

    @property
    def stored_datasets(self) -> Sequence[Self]:
        return (self,)

    @property
    def is_version_in_doubt(self) -> bool:
        """It has been changed and was opened with no `version`, so a step's number may have meant other rows."""
        return self.version > 1 and not self._is_pinned

    def manifest_of(self, version: int | None) -> Manifest:
        """Reads the manifest of another version, or with None of the latest."""
        with requests_with(self._reader.options):
            return manifests.read(self.root, version)

    @property
    def version(self) -> int:
        """1 for a first build, and one more for each change."""
        return self.manifest.version

    def matches(self, condition: str) -> np.ndarray:
        """A bool for each row: whether it meets the condition. It reads the condition's columns a part at a time.

        Args:
            condition: Comparisons and `in`, joined by `and`, `or` and `not`. `label` also takes a class's name.

        Example:
            ds.matches('score >= 3 and lang == "en"').sum()
        """
        return choosing.matches(self._reader, condition, self.classes)

    def where(self, condition: str | npt.ArrayLike) -> Self:
        """A dataset of some of these rows, numbered anew from 0. It writes nothing.

        Args:
            condition: As for `matches`, or a bool for each row.

        Example:
            good = ds.where('score >= 3 and lang == "en"')
        """
        conditions = self._choice.conditions if self._choice else ()
        if not isinstance(condition, str):
            return self._only(choosing.checked_mask(condition, len(self)), None)
        return self._only(self.matches(condition), None if conditions is None else (*conditions, condition))

    def labelled(self) -> Self:
        """The rows that have a true label: neither -1 nor a model's. Raises `UsageError` if there are none.

        Example:
            loop = ds.labelled().train(64)
        """
        if self._labelled is None:
            apart = self._labelled_split()
            rows = apart if apart is not None and len(apart) else self
            chosen = rows._has_true_label()
            if chosen is not None:
                rows = rows._only(chosen, None)
            if not len(rows):
                raise UsageError(
                    f"No row of {self!r} has a true label. Give some with `prebatch annotate`, or name them in the "
                    "recipe's `labelled`."
                )
            if rows is self:
                return self
            self._labelled = rows
        return self._labelled

    def take(self, indices: Iterable[int], columns: Sequence[str] | None = None) -> Batch:
        """A batch of these rows, in this order.

        Args:
            indices: Numbers of rows, as in a batch's `_index`.
            columns: The columns to read; by default, all.

        Example:
            ds.take([0, 17], ["key", "label"])
        """
        numbers = self._numbers(indices)
        names = self._checked_columns([name for name in self._all_or(columns) if name != "_index"])
        batch = self._reader.take(numbers, names) if names else {}
        return {**batch, "_index": numbers}

    def op_settings(self, ops: "Ops | None") -> OpSettings:
        from prebatch.ops import check
        from prebatch.ops.by_split import ops_for_split

        recipe = self.manifest.recipe
        ops = ops_for_split(recipe.get("online", ""), self.split) if ops is None else ops
        dialect = recipe.get("dialect", "s4l")
        check(ops, dialect, ops_for_split(recipe.get("preprocess", ""), self.split), recipe.get("ops", ()))
        pictures = {name: column.role for name, column in self.spec.items() if column.role in PICTURES}
        declared = recipe.get("roles", {})
        of_objects = objects.roles_of({name: column.shape for name, column in self.spec.items()}, declared)
        return OpSettings(
            ops,
            dialect,
            {**DEFAULT_ROLES, **declared, **pictures, **of_objects},
            self._split.whole_image,
            self.manifest.attributes,
        )

    @property
    def _stored_batch(self) -> int:
        return self._split.stored_batch

    def _checked_columns(self, names: Sequence[str] | None) -> list[str]:
        spec = self._split.columns
        if names is None:
            names = [name for name, column in self.spec.items() if _is_read_by_default(column)]
        for name in names:
            if name not in spec:
                raise unknown("column", name, spec)
            codecs.require(name, spec[name])
        return list(names)

    @property
    def _rows_named(self) -> str:
        return f"{self.split!r} after `where`" if self._choice else repr(self.split)

    @property
    def _epochs(self) -> Epochs:
        return Epochs(self._reader.index.rows, self._stored_batch)

    def _windows(self, layouts: Schedule[Lanes], seed: int, step: int) -> Iterator[Window]:
        return train_windows(self._epochs, layouts, seed, step)

    def _batches(self, windows: Iterator[Window], request: Request, traffic: Traffic) -> Generator[Batch]:
        return splits.batches([self._reader], self._split.columns, windows, request, traffic)

    def _only(self, chosen: np.ndarray, conditions: tuple[str, ...] | None) -> Self:
        if chosen.all():
            return self
        index = self._reader.index
        shown = index.selection or Selection.of(None, index.stored_rows)
        return self._with_choice(Choice(shown.narrowed(chosen), conditions))

    def _with_choice(self, choice: Choice) -> Self:
        view = self.for_adapter()
        view._reader = self._reader.showing(choice.selection)
        view._choice = choice
        view._labelled = None
        view._latest = LoopTally()
        return view

    def _labelled_split(self) -> Self | None:
        """The same rows in the split `NAME_labelled`, where they lie close together, if it can be told which."""
        name = self.split + LABELLED_SUFFIX
        conditions = self._choice.conditions if self._choice else ()
        if name not in self.manifest.splits or conditions is None:
            return None
        rows = type(self)(self.root, self.manifest, name, self._reader.options, is_pinned=self._is_pinned)
        for condition in conditions:
            rows = rows.where(condition)
        return rows

    def _has_true_label(self) -> np.ndarray | None:
        return choosing.has_true_label(self._reader, self.manifest, self.split)

    def _all_or(self, columns: Sequence[str] | None) -> list[str]:
        return list(self._split.columns) if columns is None else listed(columns)

    def _numbers(self, indices: Iterable[int]) -> np.ndarray:
        numbers = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            if numbers.ndim == 1 and all(type(number) is int for number in numbers.tolist()):
                raise IndexError(
                    f"Row {max(numbers, key=abs)} is out of range: {self._rows_named} has {len(self):,} rows."
                )
            raise UsageError(
                f"Rows are chosen by a flat list of whole numbers, not by {numbers.dtype} {list(numbers.shape)}."
            )
        outside = numbers[(numbers < 0) | (numbers >= len(self))] if numbers.size else numbers
        if outside.size:
            hint = " An `_index` of -1 marks padding; keep the rows of `_mask`." if outside[0] == -1 else ""
            raise IndexError(f"Row {outside[0]} is out of range: {self._rows_named} has {len(self):,} rows.{hint}")
        return numbers.astype(np.int64)


@contextlib.contextmanager
def requests_with(options: Options) -> Iterator[None]:
    """Within it, requests to a store follow these options."""
    with contextlib.closing(Session(options.policy)) as session, session.applied():
        yield


def _is_read_by_default(column: Column) -> bool:
    is_small_list_of_objects = column.role in (objects.BOXES, objects.POINTS, objects.PER_BOX)
    return column.is_numeric or column.codec == codecs.ORIGINAL or is_small_list_of_objects
