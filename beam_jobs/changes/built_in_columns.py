"""Computes again the columns that a build made by itself: text features, and the outputs of `analysis`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.steps import lineage
from beam_jobs.steps.lineage import ANALYSIS, TEXT_FEATURES, GraphColumns
from prebatch.errors import InputError, UsageError
from prebatch.format import manifest as manifests
from prebatch.format.columns import STRING, Spec, spec_from_json, spec_to_json
from prebatch.format.fingerprints import combined
from prebatch.format.manifest import StoredFile
from prebatch.ops.text_features import ATTRIBUTE, TextFeatures
from prebatch.reader.gather import Batch
from prebatch.table import derive, functions
from prebatch.table.commit import Change
from prebatch.table.derive import Feeding, Probed
from prebatch.table.functions import Stored
from prebatch.table.state import Derivation, RowSet
from prebatch.writer import encoders
from transforms import quiet_import

TRANSFORM = "transform"  # The artifact that is the graph's folder.

_BATCH_ROWS = 1024
_BATCH_BYTES = 8 << 20
_BUILD_AGAIN = "Mend the input, and run `prebatch build --overwrite`."


class GraphFolder(NamedTuple):
    """All that a worker needs to load a dataset's graph."""

    root: str
    path: str
    files: dict[str, StoredFile]  # By their paths within the folder.

    @classmethod
    def of(cls, change: Change) -> "GraphFolder":
        path = change.artifacts[TRANSFORM]
        listed = change.files.files.items()
        own = {name.removeprefix(f"{path}/"): file for name, file in listed if name.startswith(f"{path}/")}
        return cls(change.root, path, own)

    def read(self, name: str) -> bytes:
        return manifests.read_listed(self.root, f"{self.path}/{name}", self.files[name])

    def load(self) -> Any:
        """A `SavedGraph`, whose module imports TensorFlow."""
        return saved_graphs().SavedGraph({name: self.read(name) for name in self.files})


def saved_graphs() -> Any:
    return quiet_import.with_tensorflow("beam_jobs.steps.analysis.saved")


def infer(change: Change) -> None:
    """For a dataset of an earlier release, which recorded no lineage. Only a user's function needs TensorFlow."""
    vocabularies = change.attributes.get("vocabularies", {})
    graph = GraphColumns(list(vocabularies), {one["column"]: [text] for text, one in vocabularies.items()})
    if (change.recipe.get("analysis") or {}).get("preprocessing_fn"):
        graph = GraphFolder.of(change).load().columns()
    # That release let a table replace such a column, which is then the user's own.
    history = change.before.history
    annotated = {name for entry in history if entry["command"] == "annotate" for name in entry["columns"]}
    inferred = lineage.of_build(change.attributes, graph, change.state.stored)
    change.state.derivations = [one for one in inferred if annotated.isdisjoint(one.columns)]
    changed = set(annotated)
    if any(entry["command"] == "label" for entry in history):
        changed.update(overlays.COLUMNS)
    _mend(change, changed)


def _mend(change: Change, changed: set[str]) -> None:
    """That release also left a column as it was when its input changed."""
    for derivation in change.state.derivations:
        if changed.intersection(derivation.reads) and not derivation.lost:
            row_sets = [row_set for row_set in change.state.stored if derivation.covers(row_set)]
            _run(change, [derivation], {one: derive.computable(change, one, derivation.reads) for one in row_sets})
            changed.update(derivation.columns)


def why_fixed(derivation: Derivation, column: str) -> str:
    """Why a table cannot replace one of a built-in derivation's columns."""
    if derivation.lost:
        return f"{_why_lost(derivation, column)} {_BUILD_AGAIN}"
    reads = ", ".join(derivation.reads) or "the keys"
    return f"The column {column!r} is computed from {reads}, so a table cannot replace it. Change {reads} instead."


def _why_lost(derivation: Derivation, column: str) -> str:
    return (
        f"The build computed {column!r} from the input's {derivation.lost[0]!r}, which an output of the "
        "preprocessing_fn replaced. That input is not stored, so the column cannot be computed or given anew."
    )


def cover(change: Change, derivation: Derivation) -> None:
    """Extends a derivation to the splits of the input that have come to have what it reads, as a build would."""
    assert derivation.sources is not None
    is_graph = derivation.function["location"] == ANALYSIS
    row_sets = change.state.stored
    known = {row_set.source for row_set in row_sets if row_set not in change.added}
    for source in dict.fromkeys(one.source for one in row_sets if not derivation.covers(one)):
        specs = [row_set.columns.keys() for row_set in row_sets if row_set.source == source]
        is_fed = all(names >= set(derivation.reads) for names in specs)
        has_them = source not in known and all(names >= set(derivation.columns) for names in specs)
        can_get_them = is_graph and not derivation.lost and all(one.isdisjoint(derivation.columns) for one in specs)
        if is_fed and (has_them or can_get_them):
            derivation.sources.append(source)


def refresh(change: Change, derivation: Derivation, stale: Mapping[RowSet, np.ndarray]) -> None:
    """Computes a built-in derivation's columns for these rows."""
    column = derivation.columns[0]
    if derivation.lost:
        raise UsageError(f"Some rows need new values, so nothing was changed. {_why_lost(derivation, column)}")
    for row_set in stale:
        for name in derivation.reads:
            if name not in row_set.columns:
                raise UsageError(
                    f"The column {column!r} is computed from {name!r}, which the rows of {row_set.source} would lack, "
                    "so nothing was changed."
                )
        if derivation.function["location"] == TEXT_FEATURES and row_set.columns["text"].dtype != STRING:
            raise UsageError(f"The column {column!r} is computed from 'text', which must therefore stay text.")
    _run(change, [derivation], stale)


def call_of(change: Change, derivations: Sequence[Derivation]) -> tuple[Feeding, Spec]:
    """One call for derivations of one kind, and the columns that it gives."""
    gives: Spec = {}
    inputs = ["key"]
    for derivation in derivations:
        gives |= spec_from_json(derivation.function["gives"])
        inputs += [*derivation.reads, *derivation.lost]
    reads = list(dict.fromkeys(inputs))
    stored = [kind for row_set in change.state.stored for name, kind in row_set.columns.items() if name in reads]
    row_bytes = max((kind.row_bytes for kind in (*stored, *gives.values()) if kind.is_numeric), default=1)
    rows_at_once = min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _BATCH_ROWS)
    function: functions.Function
    if derivations[0].function["location"] == TEXT_FEATURES:
        settings = change.attributes[ATTRIBUTE]
        function = _TextFunction(TextFeatures(**settings), gives, change.recipe.get("codecs", {}), rows_at_once)
    else:
        settings = sorted((name, file.checksum) for name, file in GraphFolder.of(change).files.items())
        function = _GraphFunction(GraphFolder.of(change), reads, gives, rows_at_once, change.commit.generation)
    return Feeding(function, combined([settings, spec_to_json(gives)]), reads, is_watched=False), gives


def apply_graph(change: Change, arrived: Sequence[RowSet]) -> None:
    """Gives an append's rows all the graph's columns at once, while they have the inputs that outputs replace."""
    of_graph = [one for one in change.state.derivations if one.function["location"] == ANALYSIS]
    if label_rules.of(change).apply and any("label" in one.columns for one in of_graph):
        raise UsageError(
            "The preprocessing_fn replaced `label` with an output, so the label rules cannot be applied to new rows. "
            "Run `prebatch build --overwrite` with all the input."
        )
    known = {row_set.source for row_set in change.state.stored}
    for source in dict.fromkeys(row_set.source for row_set in arrived):
        row_sets = [row_set for row_set in arrived if row_set.source == source]
        applied = []
        for derivation in of_graph:
            assert derivation.sources is not None
            absent = [name for name in (*derivation.reads, *derivation.lost) if name not in row_sets[0].columns]
            if not absent and source not in known:
                derivation.sources.append(source)
            if source not in derivation.sources:
                continue
            if not absent:
                applied.append(derivation)
            elif derivation.lost:
                raise InputError(
                    f"The new rows of {source} lack {absent[0]!r}, from which {derivation.columns[0]!r} is computed, "
                    "so nothing was added."
                )
        if applied:
            _run(change, applied, {row_set: np.ones(row_set.rows, bool) for row_set in row_sets})


def retire_stale(change: Change, arrived: Sequence[RowSet]) -> None:
    """An append's rows come with these columns. Where its table has replaced their input, they are made anew."""
    for derivation in filter(lineage.is_built_in, change.state.derivations):
        for row_set in arrived:
            if change.changed_rows(row_set, derivation.reads).any():
                row_set.retired += derivation.columns
                for name in derivation.columns:
                    change.note_changed(row_set, name, np.ones(row_set.rows, bool))


def _run(change: Change, derivations: Sequence[Derivation], stale: Mapping[RowSet, np.ndarray]) -> None:
    """Unlike a user's model, these functions cannot have changed, so they are not tried on stored rows first."""
    call, gives = call_of(change, derivations)
    derive.run(change, call, Probed(gives, call.offered, True, call.identity), gives, stale)


@dataclasses.dataclass(frozen=True)
class _TextFunction:
    features: TextFeatures
    gives: Spec
    codecs: dict[str, Any]
    rows_at_once: int
    name = TEXT_FEATURES

    def call(self, batch: Batch, source: str) -> Mapping[str, Any]:
        are_bytes = not self.gives.keys().isdisjoint(("token_ids", "token_len"))
        features = dataclasses.replace(self.features, bytes=are_bytes, projection=not are_bytes)
        made = features.columns(pa.array(batch["text"], pa.string()))
        stored = {}
        for name, column in self.gives.items():
            if column.codec:
                values = pa.array(map(encoders.encoder(self.codecs[name]).encode, made[name]), column.arrow_type())
            else:
                values = column.to_arrow(made[name])
            stored[name] = Stored(column, values)
        return stored


@dataclasses.dataclass(frozen=True)
class _GraphFunction:
    folder: GraphFolder
    reads: list[str]
    gives: Spec
    rows_at_once: int
    run: str
    name = ANALYSIS

    def call(self, batch: Batch, source: str) -> Mapping[str, Any]:
        graph = functions.loaded_once((self.run, *self.gives), self._load)
        return {name: Stored(self.gives[name], values) for name, values in graph.apply(batch, self.gives).items()}

    def _load(self) -> Any:
        graph = self.folder.load()
        graph.prepare(self.reads, list(self.gives))
        return graph
