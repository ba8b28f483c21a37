"""One split of a built dataset, as a training program sees it."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from prebatch import storage
from prebatch.errors import UsageError, unknown
from prebatch.format import codecs, order
from prebatch.format import manifest as manifests
from prebatch.format.columns import DEFAULT_ROLES, Spec
from prebatch.format.manifest import Manifest
from prebatch.format.verify import verify
from prebatch.reader import batching, hosts, splits
from prebatch.reader.batching import Batch
from prebatch.reader.loops import Loop, Tally
from prebatch.reader.options import CONNECTIONS, READ_AHEAD_BYTES, Options
from prebatch.storage.session import Session

if TYPE_CHECKING:
    from prebatch.ops import Online

LABELLED_SUFFIX = "_labelled"


def open(
    path_or_url: str | os.PathLike[str],
    split: str = "train",
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float | None = None,
    read_ahead_bytes: float = READ_AHEAD_BYTES,
    connections: int = CONNECTIONS,
    retries: int | None = None,
    timeout: float | None = None,
    decode_threads: int | None = None,
) -> "Dataset":
    """Opens one split of the dataset that `prebatch build --output` wrote there.

    `decode_threads` serves columns with a codec. The other options apply to gs://, s3:// and HTTP, and are in
    docs/streaming.md.
    """
    root = storage.absolute(path_or_url)
    options = Options.of(cache_dir, cache_bytes, read_ahead_bytes, connections, retries, timeout, decode_threads)
    with _requests(options):
        manifest = manifests.read(root)
    return Dataset(root, manifest, split, options)


class Dataset:
    def __init__(self, root: str, manifest: Manifest, split: str, options: Options | None = None) -> None:
        if split not in manifest.splits:
            raise UsageError(f"{unknown('split', split, manifest.splits)} {root} has {', '.join(manifest.splits)}.")
        self.root = root
        self.manifest = manifest
        self.split = split
        self._split = manifest.splits[split]
        self._options = options or Options.of()
        self._reader = splits.SplitReader(root, manifest, split, self._options)
        self._latest = Tally()

    def __len__(self) -> int:
        return self._split.examples

    def __repr__(self) -> str:
        return f"<prebatch.Dataset {self.root} split={self.split!r}, {len(self):,} examples>"

    @property
    def spec(self) -> Spec:
        """Each column's `dtype` and the `shape` of one row."""
        return dict(self._split.columns)

    @property
    def classes(self) -> list[str] | None:
        """Class names in label order; None where the dataset has none."""
        return self.manifest.classes

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows or their stored order may have. Save it with a checkpoint."""
        return self.manifest.fingerprint

    def verify(self) -> None:
        """Checks every file of the dataset, in all splits. Raises `CorruptDataError`."""
        manifests.read(self.root)
        verify(self.root, self.manifest)

    def stats(self) -> dict[str, Any]:
        """The `stats()` of the loop that this dataset made last."""
        return self._latest.stats()

    def train(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        start_step: int = 0,
        host_index: int | None = None,
        host_count: int | None = None,
        devices: int | None = None,
        columns: Sequence[str] | None = None,
    ) -> Loop[Batch]:
        """This host's slice of endless shuffled global batches. Resume with `start_step`, on any host count."""
        layout = hosts.layout_for(batch_size, self._split.stored_batch, host_index, host_count)
        request = batching.Request(self._columns(columns), hosts.batch_shape(layout, devices), training=True)
        windows = functools.partial(
            order.train_windows, self._reader.index.rows, layout, hosts.whole_number("seed", seed)
        )
        tally = Tally(step=hosts.whole_number("start_step", start_step, 0))
        hosts.warn_of_shared_lanes(layout)
        return self._loop(windows, request, tally, steps=None)

    def eval(
        self,
        batch_size: int,
        *,
        host_index: int | None = None,
        host_count: int | None = None,
        devices: int | None = None,
        columns: Sequence[str] | None = None,
    ) -> Loop[Batch]:
        """Every example once, in stored order. All hosts get as many full batches; `_mask` marks real rows."""
        layout = hosts.layout_for(batch_size, self._split.stored_batch, host_index, host_count)
        request = batching.Request(self._columns(columns), hosts.batch_shape(layout, devices), training=False)
        steps = order.eval_steps(len(self), layout.batch_size)
        return self._loop(lambda _: order.eval_windows(len(self), layout), request, Tally(), steps)

    def paired(
        self,
        batch_size: int,
        *,
        unlabelled_multiplier: float = 1.0,
        seed: int = 0,
        start_step: int = 0,
        **options: Any,
    ) -> Loop[tuple[Batch, Batch]]:
        """Endless (unlabelled, labelled) pairs: this whole split, and its `_labelled` twin if it has one.

        `batch_size` is the labelled one. Each stream has its own seed; `options` are those of `train`.
        """
        batch_size = hosts.whole_number("batch_size", batch_size, 1)
        sides = [(self, unlabelled_size(batch_size, unlabelled_multiplier)), (self.labelled(), batch_size)]
        seeds = pair_seeds(hosts.whole_number("seed", seed))
        tally = Tally()

        def loops(step: int) -> list[Loop[Batch]]:
            both = [
                dataset.train(size, seed=own_seed, start_step=step, **options)
                for (dataset, size), own_seed in zip(sides, seeds, strict=True)
            ]
            for loop in both:
                loop.tally.traffic = tally.traffic
            self._latest = tally
            return both

        def open_at(step: int) -> Generator[tuple[Batch, Batch]]:
            first, second = (loop.__iter__() for loop in loops(step))
            with contextlib.closing(first), contextlib.closing(second):
                yield from zip(first, second, strict=True)

        tally.step = loops(start_step)[0].step  # Making them checks the arguments now.
        return Loop(open_at, tally)

    def labelled(self) -> "Dataset":
        """The rows of this split that have true labels: its `_labelled` twin or, with no twin, itself."""
        twin = self.split + LABELLED_SUFFIX
        return Dataset(self.root, self.manifest, twin, self._options) if twin in self.manifest.splits else self

    def online(self, ops: str | None = None, *, training: bool, seed: int = 0) -> "Online":
        """A function from batch to batch that applies `ops`, by default the recipe's `online` for this split."""
        from prebatch.ops import online

        recipe = self.manifest.recipe
        return online(
            ops_for_split(recipe.get("online", ""), self.split) if ops is None else ops,
            dialect=recipe.get("dialect", "s4l"),
            training=training,
            seed=seed,
            roles={**DEFAULT_ROLES, **recipe.get("roles", {})},
            shapes={name: column.shape for name, column in self._split.columns.items()},
            whole_image=self._split.whole_image,
            attributes=self.manifest.attributes,
        )

    def _columns(self, columns: Sequence[str] | None) -> tuple[str, ...]:
        spec = self._split.columns
        if columns is None:
            columns = [name for name, column in spec.items() if column.is_numeric or column.codec == codecs.ORIGINAL]
        names = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
        for name in names:
            if name not in (*spec, "_index", "_epoch", "_mask"):
                raise unknown("column", name, spec)
            if name in spec:
                codecs.require(name, spec[name])
        return tuple(name for name in names if name in spec)

    def _loop(
        self,
        windows: Callable[[int], Iterator[order.Window]],
        request: batching.Request,
        tally: Tally,
        steps: int | None,
    ) -> Loop[Batch]:
        def open_at(step: int) -> Generator[Batch]:
            return splits.batches([self._reader], windows(step), request, tally.traffic)

        self._latest = tally
        return Loop(open_at, tally, steps)


@contextlib.contextmanager
def _requests(options: Options) -> Iterator[None]:
    with contextlib.closing(Session(options.policy)) as session, session.applied():
        yield


def unlabelled_size(batch_size: int, multiplier: float) -> int:
    size = int(batch_size * multiplier + 1e-9)  # 100 * 0.29 is just under 29.
    if size < 1:
        raise UsageError(f"unlabelled_multiplier {multiplier} leaves no rows of {batch_size}.")
    return size


def pair_seeds(seed: int) -> tuple[int, int]:
    """The seeds of the unlabelled and the labelled stream. With one seed, equal splits would pair rows alike."""
    return order.derive(seed, 0), order.derive(seed, 1)


def ops_for_split(ops: str | dict[str, str], split: str) -> str:
    """Reads a recipe's `preprocess` or `online`: one string, or a map by split with an optional `default`."""
    if isinstance(ops, str):
        return ops
    return next((ops[name] for name in (split, split.removesuffix(LABELLED_SUFFIX), "default") if name in ops), "")
