"""`decontaminate`: gathers the benchmarks' words before staging, so that every worker can check its own texts."""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from beam_jobs.copies import benchmark_files, benchmarks
from beam_jobs.copies.benchmarks import GRAM_WORDS, Grams
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import SPLIT_PREFIX
from beam_jobs.source import Filtered, Record, Source
from beam_jobs.steps import items, traits
from beam_jobs.steps.items import Item
from beam_jobs.steps.job import InputTask, Job
from prebatch import storage
from prebatch.errors import BadRecordError, InputError
from prebatch.execute import Report


class _Named(NamedTuple):
    """One of the paths in `decontaminate`."""

    url: str
    size: int = 0


class _Gathered(NamedTuple):
    rank: tuple[int, str]  # Of two texts with the same words, the first is named.
    url: str


@dataclasses.dataclass(frozen=True)
class GatherBenchmarks:
    """It hands on the input's tasks as they are."""

    job: Job
    title = "Benchmarks"

    def tasks(self, planned: list[InputTask]) -> list[InputTask | _Named]:
        recipe = self.job.recipe
        named = [_Named(url) for url in recipe.decontaminate if not url.startswith(SPLIT_PREFIX)]
        return [*named, *(task for task in planned if splits.benchmark_sources(recipe) and not task.is_unlabelled)]

    def run(self, task: InputTask | _Named, report: Report) -> _Gathered:
        url = storage.join(self.job.channel.folder, uuid.uuid4().hex + benchmarks.SUFFIX)
        if isinstance(task, InputTask):
            Grams.joined(_of_splits(self.job, task, report)).write(url)
            return _Gathered((task.number, ""), url)
        grams = Grams.joined(
            part for file in benchmark_files.files_of([task.url]) for part in benchmark_files.of_file(file.url)
        )
        if not len(grams.hashes):
            raise _too_short(task.url)
        grams.write(url)
        return _Gathered((-1, task.url), url)

    def finish(self, planned: list[InputTask], results: Iterable[_Gathered]) -> list[InputTask]:
        grams = Grams.joined(Grams.read(one.url) for one in sorted(results))
        read = {benchmarks.Quote(name, "").split for name in grams.names}
        if unread := splits.benchmark_sources(self.job.recipe) - read:
            split = min(unread)
            raise InputError(f"`decontaminate` names the split {split}, but the build reads no text of such a split.")
        if not len(grams.hashes):
            raise _too_short(", ".join(self.job.recipe.decontaminate))
        grams.write(_url(self.job))
        return planned


def grams_of(job: Job) -> Grams | None:
    """Read once by each worker process."""
    return _read(_url(job)) if job.recipe.decontaminate else None


def as_file(job: Job) -> bytes:
    """For the dataset to keep."""
    return storage.read(_url(job))


_read = functools.lru_cache(maxsize=1)(Grams.read)


def _url(job: Job) -> str:
    return storage.join(job.channel.folder, benchmarks.FILE_NAME)


def _too_short(named: str) -> InputError:
    return InputError(
        f"No text in {named} has {GRAM_WORDS} words, so `decontaminate` could find nothing. For short texts, make "
        "them an evaluation split and set `near_dedupe`."
    )


def _of_splits(job: Job, task: InputTask, report: Report) -> Iterator[Grams]:
    source = job.source(task)
    units = job.units(task)
    if not units:  # No record starts in its stretch of a file.
        return
    wanted = splits.benchmark_sources(job.recipe)
    json_columns = source.json_columns(units[0])
    with contextlib.closing(items.of_units(job.recipe, source, units, False)) as stream:
        for item in stream:
            report(min(item.position, task.size))
            if item.split in wanted and (columns := _columns(source, item)):
                name = traits.text_column(job.recipe, list(columns))
                values = traits.encoded(columns[name], name, name in json_columns)
                yield Grams.of_texts(benchmarks.names_of_rows(item.split, columns["key"]), values)


def _columns(source: Source, item: Item) -> dict[str, list] | None:
    """None for a record that staging will list as dropped."""
    if not isinstance(item, Record):
        return item.table.to_pydict()
    if item.filtered or item.bad:
        return None
    try:
        return {name: [value] for name, value in {**source.decode(item), "key": item.key}.items()}
    except (Filtered, BadRecordError):
        return None
