"""What a source is: the only code that knows a raw format. docs/building/plugins.md describes it for users."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from beam_jobs.recipe.settings import Settings
from prebatch.errors import InputError
from prebatch.storage import FileInfo

if TYPE_CHECKING:
    from transforms.packed_rows import RowFormat

# Column name to a NumPy array or scalar, a Python number, `str`, `bytes`, or `prebatch.Ragged`.
Example = dict[str, Any]

# Entries that `decode` adds for `pseudo_labels.label_key`. They steer labelling and are never stored.
PREDICTION = "_prediction"
CONFIDENCE = "_confidence"
LABELLED = "_labelled"

# The reason to filter a row that the dataset's own README leaves out, and so does not count.
NOT_DECLARED = "not_in_configuration"

ALL_SPLITS = "*"  # In a plan's `counts`, for a number that the input declares only for all splits together.

TAKES_BATCHES = "takes_batches"  # The attribute that `batch_filter` sets.

F = TypeVar("F", bound=Callable[..., Any])


class Part(NamedTuple):
    """The whole records from byte `start` of a file up to byte `stop`."""

    start: int
    stop: int
    first: int  # The number of the first of them in the file.
    records: int | None  # None for the file's last part, which is not counted.
    lines: int  # Before it, where messages count those apart from records.


@dataclasses.dataclass(frozen=True, slots=True)
class Unit:
    """A share of the input that one worker reads alone.

    Args:
        where: All that `read` needs to know, as JSON values.
        size: Input bytes, for balancing workers and showing progress.
        part: Set by the build, and only where the source has a `cutter` for the unit.

    Example:
        Unit({"url": file.url}, file.size)
    """

    where: dict[str, Any]
    size: int
    part: Part | None = None

    @property
    def span(self) -> tuple[int, int]:
        """The bytes to read, for a unit that is a file or a part of one."""
        return (self.part.start, self.part.stop) if self.part else (0, self.size)

    @property
    def first(self) -> int:
        """The number of its first record in its file."""
        return self.part.first if self.part else 0

    def only(self, part: Part) -> "Unit":
        """A file that could not be cut, such as a compressed one, stays a unit without a part."""
        size = part.stop - part.start
        return self if size == self.size else Unit(self.where, size, part)


class Counted(NamedTuple):
    end: int  # Where the next record starts.
    records: int
    lines: int = 0


class Cutter(Protocol):
    """Finds the records of a unit that is one file. Workers call it, and `beam_jobs.cutting` says how."""

    @property
    def costliness(self) -> int:
        """How many times larger than usual the smallest part should be."""

    def guess(self, offset: int, step: int) -> int:
        """A place near `offset` where a record probably starts, or the file's size if it cannot be entered midway.

        Parts are to have about `step` bytes, and it should read no more than that.
        """

    def count(self, start: int, stop: int) -> Counted | None:
        """The records from `start` to `stop` or, if none starts there, to a later start.

        None where the bytes make no sense, as they may if `start` is a wrong guess.
        """


@dataclasses.dataclass(frozen=True)
class Plan:
    """The input, cut up. It must not depend on the number of workers.

    Args:
        units: What the workers read.
        files: Every file that shapes the rows, side files too. A change to one rebuilds.
        classes: Class names in label order.
        attributes: Kept in the manifest for online ops.
        warnings: Shown prominently; errors with `strict`.
        roles: Defaults for the recipe's `roles`.
        counts: Records that the input declares, by split.
        codecs: Defaults for the recipe's `codecs`.

    Example:
        Plan([Unit({"url": file.url}, file.size) for file in files], files)
    """

    units: list[Unit]
    files: list[FileInfo]
    classes: list[str] | None = None
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    codecs: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One example, still undecoded, so that `subset` and a resumed build can pass over it cheaply.

    Args:
        split: The split that it belongs to.
        key: Names it, and no other record of the split.
        file: Where it came from, for messages and the quarantine list.
        payload: Whatever `decode` needs.
        size: The payload's bytes in memory, which bounds how many records wait for a decoder.
        position: How many of the unit's `size` bytes have been read, for the progress bar.
        filtered: A reason to count the record as filtered, undecoded.
        bad: A reason to quarantine it, undecoded.

    Example:
        Record("train", "clips/17.wav", url, payload=data, size=len(data))
    """

    split: str
    key: str
    file: str
    payload: Any = None
    size: int = 0
    position: int = 0
    filtered: str | None = None
    bad: str | None = None


@dataclasses.dataclass(frozen=True)
class Rows:
    """Many finished examples at once, for sources that work on Arrow columns. Keep it to some megabytes.

    Args:
        split: The split that they belong to.
        table: A string `key`, then numbers, strings, bytes, lists of numbers or tensors. No nulls.
        file: Where they came from, for messages.
        position: How many of the unit's `size` bytes have been read, for the progress bar.

    Example:
        Rows("train", pa.table({"key": ["a", "b"], "label": [0, 1]}), url)
    """

    split: str
    table: pa.Table
    file: str
    position: int = 0


class Filtered(Exception):
    """Raised by `decode` to count a record as filtered; the argument is a short reason such as `unlabelled`."""


def batch_filter(function: F) -> F:
    """Marks a filter that judges many examples in one call, as a classifier does.

    Args:
        function: Takes a dict from column name to an array with an entry for each example, and then the recipe's
            arguments. It returns a bool for each example, true to keep it.

    Example:
        @batch_filter
        def is_good(batch, least):
            return classifier.predict(list(batch["text"])) >= least
    """
    setattr(function, TAKES_BATCHES, True)
    return function


class Tokenised(NamedTuple):
    """Has a row for each one given, in order."""

    table: pa.Table  # `key`, the columns to store for each document, and those of `fragments.CARRIED`.
    lengths: np.ndarray  # In tokens, also of those that are filtered.
    filtered: dict[int, str]  # Reasons, by row.
    bad: dict[int, str]


class Packer(Protocol):
    """For a source whose examples are documents, several of which share a stored row."""

    @property
    def row_format(self) -> "RowFormat": ...

    @property
    def files(self) -> dict[str, bytes]:
        """To keep with the dataset, by name."""

    def tokenised(self, rows: pa.RecordBatch) -> Tokenised:
        """Takes the examples that filters and `preprocess` have left."""


class Source(Settings):
    """Reads one raw format. Its annotated fields are recipe keys.

    A field named like one of the pipeline's own keys (`seed`, `classes`, `pseudo_labels`) gets that value.
    `plan` runs in the launcher and `read` on other machines, so they share nothing but the unit.

    Example:
        class Notes(Source):
            def plan(self, input):
                files = find_files(input)
                return Plan([Unit({"url": file.url}, file.size) for file in files], files)

            def read(self, unit):
                url = unit.where["url"]
                yield Record("train", url, url, storage.read(url))

            def decode(self, record):
                return {"text": record.payload.decode()}
    """

    RECIPE_DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # For the pipeline's own keys, where a recipe leaves them out.

    def plan(self, input: str) -> Plan:
        """Finds the input and cuts it into units, without reading it in bulk."""
        raise NotImplementedError

    def plan_several(self, inputs: Sequence[str]) -> Plan:
        """For a repeated `--input`. A source that finds classes or types in its input settles them across all."""
        plans = [self.plan(input) for input in inputs]
        for input, plan in zip(inputs, plans, strict=True):
            if not plan.units:
                raise InputError(f"No input found in {input}. {' '.join(plan.warnings[:1])}".strip())
            if plan.classes != plans[0].classes:
                raise InputError(f"{inputs[0]} and {input} have different classes. Set `classes` to a list of all.")
            if plan.attributes != plans[0].attributes:
                raise InputError(f"{inputs[0]} and {input} describe their rows differently. Build them apart.")
        counts = sum((collections.Counter(plan.counts) for plan in plans), collections.Counter[str]())
        return dataclasses.replace(
            plans[0],
            units=[unit for plan in plans for unit in plan.units],
            files=list(dict.fromkeys(file for plan in plans for file in plan.files)),
            warnings=list(dict.fromkeys(warning for plan in plans for warning in plan.warnings)),
            counts=dict(counts) if all(plan.counts.keys() == counts.keys() for plan in plans) else {},
        )

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        """Yields a unit's records, in the same order every time. Raises `InputError` for a damaged file."""
        raise NotImplementedError

    def cutter(self, unit: Unit) -> Cutter | None:
        """For a large unit that is one file, if `read` can also take a `part` of it. It must not read the file."""
        return None

    def decode(self, record: Record) -> Example:
        """Gives the columns besides `key`, or raises `BadRecordError`. Several threads call it at once."""
        return dict(record.payload)

    def json_columns(self, unit: Unit) -> list[str]:
        """The columns of `unit` whose text is JSON, which `dedupe` compares by value and not by spelling."""
        return []

    def has_positional_keys(self, unit: Unit) -> bool:
        """Whether the keys of `unit` are `name:number`, from each record's place. None is then an identity."""
        return False

    def packer(self) -> Packer | None:
        """Asked often, so it should be made once."""
        return None
