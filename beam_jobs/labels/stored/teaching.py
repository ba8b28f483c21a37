"""Feeds a teacher stored rows, and tells whether it is still the one that labelled the others."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.labels import deciding
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.labels.stored.rules import LabelRules
from beam_jobs.labels.teacher import files as teacher_files
from beam_jobs.labels.teacher import predicting, range_trial
from beam_jobs.labels.teacher.memory import CachedTeacher
from beam_jobs.labels.teacher.predicting import ModelPlan, Predict, Predicted
from beam_jobs.labels.teacher.range_trial import RangeTrial, TrialRows
from beam_jobs.recipe.settings import is_function
from beam_jobs.recipe.watched_files import WatchedFiles
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.execute import OnlyTask, Report, Step
from prebatch.format.columns import as_rows
from prebatch.format.fingerprints import combined
from prebatch.reader.splits import SplitReader
from prebatch.table import probes, ranges
from prebatch.table.commit import Change
from prebatch.table.files import placed
from prebatch.table.ranges import RowRange, StoredSegments
from prebatch.table.state import RowSet
from prebatch.writer import folder
from prebatch.writer.pointers import NO_LABEL


@dataclasses.dataclass(frozen=True)
class _StoredFeed:
    rows: StoredSegments
    offered: list[list[str]]  # By segment.
    are_squeezed: list[bool]  # By segment: whether its images are whole photos, whose size `height` and `width` give.

    @classmethod
    def of(cls, change: Change, rules: LabelRules, row_sets: Sequence[RowSet], unseen: Sequence[str]) -> "_StoredFeed":
        reads = rules.reads.get(rules.teacher)

        def is_offered(name: str) -> bool:
            if name == "key":
                return True
            return name in reads if reads else name not in unseen

        offered = [list(filter(is_offered, row_set.own_columns)) for row_set in row_sets]
        plans = change.state.splits.values()
        squeezed = [any(plan.whole_image and row_set.source in plan.sources for plan in plans) for row_set in row_sets]
        return cls(StoredSegments.of(change.files, [row_set.segment for row_set in row_sets]), offered, squeezed)

    def part(self, task: RowRange) -> str:
        content = self.rows.content(task.segment, self.offered[task.segment])
        return f"{combined([content, task.rows.start, task.wanted.hex()])}.parquet"

    def columns(self, segment: int, reader: SplitReader, model: CachedTeacher) -> list[str]:
        spec = {name: reader.spec[name] for name in self.offered[segment]}
        return model.teacher.reads(spec, self.are_squeezed[segment])

    def predicted(self, task: RowRange, model: CachedTeacher, report: Report) -> Iterator[Predicted]:
        reader = self.rows.reader(task.segment)
        done = 0
        columns = self.columns(task.segment, reader, model)
        for places, batch in ranges.batches(reader, task.places, columns, model.teacher.rows_at_once):
            yield batch["key"].tolist(), model.teacher.predict_batch(batch)
            done += len(places)
            report(done, done)


@dataclasses.dataclass(frozen=True)
class _StoredSample:
    """The first rows of the row set that has the most true labels. Stored rows are shuffled."""

    feed: _StoredFeed
    places: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, change: Change, rules: LabelRules, unseen: Sequence[str]) -> "_StoredSample":
        samples = []
        for row_set in change.state.primary:
            if "image" in row_set.own_columns:
                labels = np.full(row_set.rows, NO_LABEL, np.int32)
                if stored_rows.TRUTH in row_set.arrays:
                    for rows, chunk in change.files.chunks(row_set.arrays[stored_rows.TRUTH]):
                        labels[rows] = chunk["label"]
                is_live = ~change.files.removed(row_set)
                is_labelled = is_live & (labels != NO_LABEL)
                places = np.flatnonzero(is_labelled if is_labelled.any() else is_live)[: range_trial.PHOTOS].copy()
                samples.append(cls(_StoredFeed.of(change, rules, [row_set], unseen), places, labels[places]))
        nothing = cls(_StoredFeed.of(change, rules, [], unseen), np.zeros(0, np.intp), np.zeros(0, np.int32))
        return max(samples, key=lambda one: ((one.labels != NO_LABEL).sum(), len(one.places)), default=nothing)

    def sample(self, planned: list[RowRange], model: CachedTeacher) -> TrialRows:
        if not len(self.places):
            return TrialRows([], self.labels)
        reader = self.feed.rows.reader(0)
        batch = reader.take(self.places, self.feed.columns(0, reader, model))
        return TrialRows([model.teacher.look(row) for row in as_rows(batch)], self.labels)


@dataclasses.dataclass(frozen=True)
class _TeacherProbe:
    """Gives whether a function still says what it `said` of some rows; None if it does not load."""

    feed: _StoredFeed
    model: ModelPlan
    segment: int
    places: np.ndarray
    said: np.ndarray
    title = "Loading"
    runs_model = True

    def tasks(self, state: None) -> list[OnlyTask]:
        return [OnlyTask()]

    def run(self, task: OnlyTask, report: Report) -> list[bool | None]:
        try:
            model = self.model.loaded()
        except Exception:  # The user's code may raise anything. It is reported if the teacher is needed.
            return [None]
        reader = self.feed.rows.reader(self.segment)
        batch = reader.take(self.places, self.feed.columns(self.segment, reader, model))
        return [model.teacher.still_gives(batch, self.said)]

    def finish(self, state: None, results: Iterable[list[bool | None]]) -> list[bool | None]:
        return next(iter(results))


def has_other_weights(change: Change, rules: LabelRules, unseen: Sequence[str]) -> bool:
    """Whether a function that loads gives other predictions than are kept. Other teachers are known by their files."""
    name = stored_rows.predictions_name(rules.teacher)
    if not is_function((rules.pseudo_labels or {})["teacher"]):
        return False
    for row_set in stored_rows.training(change):
        if name not in row_set.arrays:
            continue
        chunks = change.files.chunks(row_set.arrays[name])
        is_predicted = np.concatenate([chunk["prediction"] != NO_LABEL for _, chunk in chunks])
        is_predicted &= ~change.files.removed(row_set) & ~change.changed_rows(row_set, change.changed_columns(row_set))
        if len(places := probes.spread(is_predicted)):
            said = change.files.entries_at(row_set.arrays[name], places)
            return _differs(change, rules, _StoredFeed.of(change, rules, [row_set], unseen), 0, places, said)
    return False


def _has_predicted(change: Change, rules: LabelRules) -> bool:
    return any(rules.teacher in stored_rows.teachers_of(row_set) for row_set in stored_rows.training(change))


def refuse_another(change: Change, rules: LabelRules, unseen: Sequence[str]) -> None:
    if not _has_predicted(change, rules):
        return
    if rules.teacher in change.verified:
        return
    settings = rules.pseudo_labels or {}
    is_known_by_code = not (rules.is_migrated and is_function(settings["teacher"]))
    has_other_code = is_known_by_code and label_rules.name_of(settings, rules.depends) != rules.teacher
    if has_other_code or has_other_weights(change, rules, unseen):
        raise UsageError(
            f"The teacher {settings['teacher']} has changed since it labelled the dataset, so nothing was changed. "
            "Run `prebatch label` with --force first, so that all rows have the same teacher."
        )


def predict(
    change: Change, rules: LabelRules, wanted: Mapping[RowSet, np.ndarray], unseen: Sequence[str]
) -> dict[RowSet, Iterator[np.ndarray]]:
    """For each row set, an entry for every row, cut as side arrays are. Notes what the teacher read."""
    feed = _StoredFeed.of(change, rules, list(wanted), unseen)
    model = _model(change, rules)
    parts = storage.join(change.root, folder.STAGING, checkpoints(change, rules))
    phase = Predict(feed, model, parts, WatchedFiles.of((), model.location, rules.depends))
    all_ranges = feed.rows.ranges(dict(enumerate(wanted.values())))
    tasks = [one for one in all_ranges if one.size]
    _forget_other_weights(change, rules, phase, feed, tasks)
    steps: list[Step] = [phase, len]
    if range_trial.applies_to(model):
        steps.insert(0, RangeTrial(phase, _StoredSample.of(change, rules, unseen), _has_predicted(change, rules)))
    change.executor.run(steps, tasks)
    if reads := predicting.description(phase.url(tasks[-1])).get("reads"):
        rules.reads[rules.teacher] = sorted({*reads, *rules.reads.get(rules.teacher, ())})
        rules.save(change)

    def entries(one: RowRange) -> np.ndarray:
        result = np.zeros(len(one.rows), deciding.predicted_fields(rules.pseudo))
        result["prediction"] = NO_LABEL
        result["confidence"] = np.nan
        if one.size:
            result[one.places - one.rows.start] = predicting.read_part(phase.url(one), phase.model.pseudo)
        return result

    def chunks(segment: int) -> Iterator[np.ndarray]:
        return (chunk for _, chunk in placed(entries(one) for one in all_ranges if one.segment == segment))

    return {row_set: chunks(segment) for segment, row_set in enumerate(wanted)}


def checkpoints(change: Change, rules: LabelRules) -> str:
    """The name of their folder in staging."""
    return combined([rules.teacher, change.classes])


def _forget_other_weights(
    change: Change, rules: LabelRules, phase: Predict, feed: _StoredFeed, tasks: list[RowRange]
) -> None:
    """The checkpoints of a run that was killed may be of other weights."""
    done = {file.url for file in storage.walk(phase.folder)}
    task = next((task for task in tasks if phase.url(task) in done), None)
    if task and is_function(phase.model.location):
        said = predicting.read_part(phase.url(task), phase.model.pseudo)[: probes.ROWS]
        if _differs(change, rules, feed, task.segment, task.places[: probes.ROWS], said):
            folder.clear_staging(change.root, checkpoints(change, rules))


def _differs(
    change: Change, rules: LabelRules, feed: _StoredFeed, segment: int, places: np.ndarray, said: np.ndarray
) -> bool:
    return change.executor.run([_TeacherProbe(feed, _model(change, rules), segment, places, said)], None) == [False]


def _model(change: Change, rules: LabelRules) -> ModelPlan:
    settings: dict[str, Any] = rules.pseudo_labels or {}
    location = settings["teacher"]
    if not is_function(location):
        location = teacher_files.identify(location).location
    change.executor.needs({"teacher": teacher_files.needed(location)})
    return ModelPlan(location, settings, change.classes, change.commit.generation)
