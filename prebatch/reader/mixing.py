"""Several datasets read as one, each with its share of the rows. See docs/training/mixing.md."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prebatch.errors import UsageError
from prebatch.format import fingerprints, mix_order, objects
from prebatch.format.columns import Column, Spec
from prebatch.format.order import Lanes, Window
from prebatch.format.roles import TOKENS
from prebatch.format.schedule import Schedule
from prebatch.reader import schedules, splits, tokens
from prebatch.reader.batching import Request
from prebatch.reader.dataset import Dataset
from prebatch.reader.gather import Batch
from prebatch.reader.loops import Loop, LoopTally
from prebatch.reader.source import OF_SPLIT, BatchSource, OpSettings
from prebatch.reader.states import StoredFingerprint
from prebatch.reader.stored_rows import StoredRows
from prebatch.reader.tokens import LOSS_MASK, SEGMENT_IDS
from prebatch.reader.weighting import Weighted
from prebatch.storage.session import Traffic

if TYPE_CHECKING:
    from prebatch.ops import Online, Ops

MAX_DATASETS = 4096
MAX_WEIGHTS = 100_000  # In a whole schedule.

_LABELS = "label", "top_labels"

Weights = Sequence[float] | Mapping[int, Sequence[float]]


def mix(
    datasets: Sequence[Dataset | Weighted],
    weights: Weights,
    *,
    by: str = "rows",
    per: str = "row",
    same_classes: bool = True,
    same_tokenizer: bool = True,
) -> "Mix":
    """Several datasets to train on as one. Each gets a share in proportion to its weight, and has its own epochs.

    Args:
        datasets: What `prebatch.open`, `where` or `weighted` returned.
        weights: One for each dataset; or a schedule, with the weights from each of some steps on.
        by: Weights are shares of "rows", or of the "tokens" that are not padding.
        per: "row" or "batch". With "batch", each global batch comes from one dataset, and shapes may differ.
        same_classes: With False, `label`, `top_labels` and `box_labels` are read even where class names differ.
        same_tokenizer: With False, ids are read even where tokenizers or vocabularies differ.

    Example:
        mixed = prebatch.mix([web, books], {0: [0.8, 0.2], 5000: [0.4, 0.6]}, by="tokens")
    """
    for name, value, choices in (("by", by, ("rows", "tokens")), ("per", per, ("row", "batch"))):
        if value not in choices:
            raise UsageError(f"{name} is {choices[0]!r} or {choices[1]!r}, not {value!r:.80}.")
    sources = _checked_datasets(datasets)
    if isinstance(weights, Mapping) and len(weights) * len(sources) > MAX_WEIGHTS:
        raise UsageError(f"The schedule has {len(weights) * len(sources):,} weights; the limit is {MAX_WEIGHTS:,}.")
    exact = schedules.checked("weights", weights, lambda name, given: _checked_weights(name, given, len(sources)))
    return Mix(sources, exact, MixOptions(by == "tokens", per == "batch", same_classes, same_tokenizer))


class MixOptions(NamedTuple):
    """The keyword arguments of `mix`."""

    by_tokens: bool
    per_batch: bool
    same_classes: bool
    same_tokenizer: bool


class Mix(BatchSource):
    """What `mix` returns. It trains as a dataset does, and a batch's `_source` says where each row is from.

    Example:
        batch = next(prebatch.mix([web, books], [0.8, 0.2]).train(256))
    """

    def __init__(
        self, datasets: tuple[Dataset | Weighted, ...], weights: Schedule[tuple[Fraction, ...]], rules: MixOptions
    ) -> None:
        super().__init__()
        self.datasets = datasets
        self._weights = weights
        self._rules = rules
        self._used = {place: one for place, one in enumerate(datasets) if any(own[place] for own in weights.values)}
        for place, dataset in self._used.items():
            if not len(dataset):
                raise UsageError(f"datasets[{place}], {dataset!r}, has no rows. Leave it out, or give it the weight 0.")
        if rules.same_tokenizer:
            tokens.require_one_tokenizer(self._stored)
        if rules.by_tokens:
            sizes = {place: tokens.tokens_in_a_row(one, place) for place, one in self._used.items()}
            weights = weights.map(lambda own: tuple(weight / sizes.get(place, 1) for place, weight in enumerate(own)))
        self._shares: Schedule[Mapping[int, mix_order.DatasetSlots]] = weights.map(mix_order.shares_of)

    @property
    def weights(self) -> tuple[float, ...] | dict[int, tuple[float, ...]]:
        """As parts of 1; by step if they follow a schedule."""
        return self._weights.map(lambda own: tuple(map(float, own))).plain()

    def __len__(self) -> int:
        """The rows of all its datasets."""
        return sum(map(len, self._used.values()))

    def __repr__(self) -> str:
        return f"<prebatch.Mix of {len(self.datasets):,} datasets, {len(self):,} examples>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": LoopTally()}

    @property
    def spec(self) -> Spec:
        """The columns on which the datasets agree, with a `codec` if all store it so. Shapes are the first one's."""
        return self.specs[0]

    @property
    def specs(self) -> list[Spec]:
        own_specs = list(self._own_specs().values())
        agreed = {}
        for name, column in own_specs[0].items():
            if len({self._kind(spec.get(name)) for spec in own_specs}) == 1:
                is_alike = all(spec[name] == column for spec in own_specs)
                agreed[name] = column if is_alike else dataclasses.replace(column, codec=None)
        shapes = dict.fromkeys(tuple(spec[name].shape for name in agreed) for spec in own_specs)
        return [
            {name: dataclasses.replace(agreed[name], shape=shape) for name, shape in zip(agreed, own, strict=True)}
            for own in shapes
        ]

    @property
    def classes(self) -> list[str] | None:
        """The longest list of class names, if every other is the start of it."""
        longest = max((dataset.classes or [] for dataset in self._used.values()), key=len)
        return None if self._class_clash() else longest or None

    def fingerprint_before(self, step: int, stored: StoredFingerprint = OF_SPLIT) -> str:
        own = {place: (one.fingerprint_before(step, stored), one.split) for place, one in self._used.items()}
        stretches = [
            (start, [(place, *own[place], shares[place].forks) for place in sorted(shares)])
            for start, shares in self._shares.before(step).stretches
        ]
        if len(stretches) == 1 and not self._rules.per_batch:
            return fingerprints.combined(stretches[0][1])
        return fingerprints.combined([self._rules.per_batch, stretches])

    @property
    def stored_datasets(self) -> Sequence[StoredRows]:
        return list(self._stored.values())

    def eval(self, batch_size: int, **options: Any) -> Loop[Batch]:
        raise UsageError("A mix is for training. Evaluate each of its datasets, and weigh the results.")

    def labelled(self) -> "Mix":
        """The mix of each dataset's `labelled()`, with the same weights.

        Example:
            loop = mixed.labelled().train(64)
        """
        datasets = tuple(one.labelled() if place in self._used else one for place, one in enumerate(self.datasets))
        return Mix(datasets, self._weights, self._rules)

    def online(
        self, ops: "Ops | None" = None, *, training: bool, seed: int = 0, threads: int | None = None
    ) -> "Online":
        """A function from batch to batch that applies `ops` to the rows of all datasets, as `Dataset.online` does.

        Example:
            augment = mixed.online("resized_crop(224)|flip_lr|-1_to_1", training=True)
        """
        augment = super().online(ops, training=training, seed=seed, threads=threads)
        if training and augment.has("mixup") and not self._rules.per_batch and (clash := self._class_clash()):
            raise UsageError(
                f"mixup would add up labels that mean different things: {clash}. Leave it out, or take each batch "
                'from one dataset, with per="batch".'
            )
        return augment

    def op_settings(self, ops: "Ops | None") -> OpSettings:
        every = {place: dataset.op_settings(ops) for place, dataset in self._used.items()}

        def agreed(field: str, what: str, advice: str) -> Any:
            return _agreed({place: getattr(one, field) for place, one in every.items()}, what, advice)

        if not agreed("ops", "their recipes' `online`", "Pass the ops to use."):
            return next(iter(every.values()))
        advice = "One op string cannot serve both; build them alike."
        agreed("dialect", "their recipes' `dialect`", advice)
        agreed("whole_image", "whether images are whole photos squeezed to one size", advice)
        spec = self.spec
        roles = {name: role for one in every.values() for name, role in one.roles.items()}
        for name in roles.keys() & spec.keys():
            _agreed({place: one.roles.get(name) for place, one in every.items()}, f"the role of {name!r}", advice)
        attributes = _Attributes({place: one.attributes for place, one in every.items()})
        return dataclasses.replace(next(iter(every.values())), roles=roles, attributes=attributes)

    def blank_counters(self, training: bool) -> Batch:
        counters = {**super().blank_counters(training), "_source": np.zeros(1, np.int32)}
        for one in self._used.values():
            counters |= one.blank_counters(training)
        return counters

    @property
    def _stored(self) -> dict[int, StoredRows]:
        return {place: one.stored_datasets[0] for place, one in self._used.items()}

    def _own_specs(self) -> dict[int, Spec]:
        """Each dataset's columns, as the mix delivers them."""
        specs = {place: dataset.spec for place, dataset in self._used.items()}
        packed = [spec for spec in specs.values() if SEGMENT_IDS in spec and spec[SEGMENT_IDS].is_numeric]
        if any(LOSS_MASK in spec for spec in packed):
            # Plain text has its loss on every token, and `segment_ids` is 0 just where there is none.
            for spec in packed:
                spec.setdefault(LOSS_MASK, Column("bool", spec[SEGMENT_IDS].shape))
        for name in (TOKENS, SEGMENT_IDS):  # A build stores them in the narrowest type that holds its values.
            dtypes = [spec[name].dtype for spec in packed if name in spec]
            if dtypes and all(dtype.startswith("uint") for dtype in dtypes):
                widest = np.result_type(*set(dtypes)).name
                for spec in packed:
                    if name in spec and spec[name].is_numeric:
                        spec[name] = dataclasses.replace(spec[name], dtype=widest)
        return specs

    def _kind(self, column: Column | None) -> str:
        """What the datasets must agree on."""
        if column is None:
            return "absent"
        if self._rules.per_batch and column.is_numeric and column.shape:
            return f"{column.dtype} [{','.join('n' * len(column.shape))}]"
        return str(dataclasses.replace(column, codec=None))

    @property
    def _stored_batch(self) -> int:
        return min(dataset._stored_batch for dataset in self._used.values())

    def _checked_columns(self, names: Sequence[str] | None) -> list[str]:
        if names is None:
            names = list(dict.fromkeys(name for one in self._used.values() for name in one._checked_columns(None)))
        specs = self._own_specs()
        stored = self._stored
        for name in names:
            columns = {place: spec.get(name) for place, spec in specs.items()}
            advice = "Leave it out with columns=[...], or build them alike."
            if name == LOSS_MASK:
                advice = "Without it, the loss would be on every token. Build them alike."
            elif len({column and (column.dtype, len(column.shape)) for column in columns.values()}) == 1:
                advice += ' With per="batch", shapes may differ.'
            _agreed({place: self._kind(column) for place, column in columns.items()}, f"the column {name!r}", advice)
            if self._rules.same_tokenizer:
                vocabularies = {place: tokens.vocabulary_of(dataset, name) for place, dataset in stored.items()}
                advice = "An id would mean two words. Build them as one dataset, or pass same_tokenizer=False to mix."
                _agreed(vocabularies, f"the vocabulary of {name!r}", advice)
        for dataset in stored.values():
            dataset._checked_columns([name for name in names if name != LOSS_MASK or name in dataset.spec])
        roles = {name: column.role for name, column in next(iter(specs.values())).items()}
        labels = [name for name in names if name in _LABELS or objects.holds_classes(name, roles.get(name))]
        if self._rules.same_classes and labels and (clash := self._class_clash()):
            raise UsageError(
                f"The datasets disagree on the column {labels[0]!r}: {clash}. Build them with the same classes; or "
                "pass same_classes=False to mix, and tell them apart by `_source`."
            )
        return list(names)

    def _class_clash(self) -> str | None:
        by_place = {place: dataset.classes or [] for place, dataset in self._used.items()}
        longest = max(by_place, key=lambda place: len(by_place[place]))
        for place, names in by_place.items():
            for label, (own, other) in enumerate(zip(names, by_place[longest], strict=False)):
                if own != other:
                    return f"class {label} is {other!r} in datasets[{longest}] and {own!r} in datasets[{place}]"
        return None

    def _windows(self, layouts: Schedule[Lanes], seed: int, step: int) -> Iterator[Window]:
        first_rows = itertools.accumulate(map(len, self._stored.values()), initial=0)
        mix_parts = [
            mix_order.MixPart(place, one._epochs, first_row)
            for (place, one), first_row in zip(self._used.items(), first_rows, strict=False)
        ]
        return mix_order.mixed_windows(mix_parts, self._shares, self._rules.per_batch, layouts, seed, step)

    def _batches(self, windows: Iterator[Window], request: Request, traffic: Traffic) -> Generator[Batch]:
        readers = [dataset._reader for dataset in self._stored.values()]
        if LOSS_MASK in request.columns:
            readers = [one if LOSS_MASK in one.spec else one.with_alias(LOSS_MASK, SEGMENT_IDS) for one in readers]
        return splits.batches(readers, self.spec, windows, request, traffic)


class _Attributes(Mapping[str, Any]):
    """The datasets' attributes. They need agree only on those that an op asks for."""

    def __init__(self, by_place: Mapping[int, Mapping[str, Any]]) -> None:
        self._by_place = by_place
        self._names = dict.fromkeys(name for own in by_place.values() for name in own)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        advice = "Build them alike, or give the op its numbers, as in normalize(mean, std)."
        return _agreed({place: own.get(name) for place, own in self._by_place.items()}, f"`{name}`", advice)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _agreed(by_place: Mapping[int, Any], what: str, advice: str) -> Any:
    (first, value), *others = by_place.items()
    for place, other in others:
        if other != value:
            raise UsageError(
                f"The datasets disagree on {what}: it is {str(value) or 'empty':.200} in datasets[{first}] and "
                f"{str(other) or 'empty':.200} in datasets[{place}]. {advice}"
            )
    return value


def _items(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str | Mapping | set | BatchSource) or not isinstance(values, Iterable):
        raise UsageError(f"{name} must be a list, not {values!r:.80}.")
    return tuple(values)


def _checked_datasets(given: Any) -> tuple[Dataset | Weighted, ...]:
    datasets = _items("datasets", given)
    for place, dataset in enumerate(datasets):
        if not isinstance(dataset, Dataset | Weighted):
            raise UsageError(f"datasets[{place}] is {dataset!r:.80}. Pass what prebatch.open returns.")
    if not 1 <= len(datasets) <= MAX_DATASETS:
        raise UsageError(f"A mix takes 1 to {MAX_DATASETS:,} datasets, not {len(datasets):,}.")
    return datasets


def _checked_weights(name: str, given: Any, count: int) -> tuple[Fraction, ...]:
    """As parts of 1, from the numbers as they are written, so that 0.1 and 0.2 give the batches of 1 and 2."""
    values = _items(name, given)
    if len(values) != count:
        raise UsageError(f"There are {count} datasets and {len(values)} {name}. Give one each.")
    for place, value in enumerate(values):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise UsageError(f"{name}[{place}] must be a finite number, 0 or above, not {value!r:.80}.")
    exact = [Fraction(repr(float(value))) for value in values]
    if not (total := sum(exact)):
        raise UsageError(f"Every weight is 0 in {name}. At least one must be above it.")
    return tuple(weight / total for weight in exact)
