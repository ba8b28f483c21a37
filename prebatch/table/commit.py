"""One change from start to end: it adds files to a held folder, and publishes a version or leaves no trace."""

import copy
import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prebatch import storage
from prebatch.errors import UsageError, unknown
from prebatch.execute import Executor
from prebatch.format import objects, roles
from prebatch.format.manifest import Manifest
from prebatch.format.splits import LABELLED_SUFFIX, Split
from prebatch.table.files import Files
from prebatch.table.state import RowSet, State
from prebatch.writer import cuts, folder
from prebatch.writer.commits import Commit
from prebatch.writer.staging import Staging


class Change:
    """The verbs edit `state`. Its other fields start as the manifest's, and go into the next one."""

    def __init__(self, commit: Commit, executor: Executor) -> None:
        self.commit = commit
        self.executor = executor
        self.root = commit.output
        self.before = commit.before
        self.warnings = commit.warnings
        self.files = Files(self.root, self.before, f"data/{commit.generation}")
        self.staging = Staging(storage.join(self.root, folder.STAGING, commit.generation))
        self.state = State.from_json(copy.deepcopy(self.before.table))
        self.classes = self.before.classes
        self.recipe = copy.deepcopy(self.before.recipe)
        self.attributes = copy.deepcopy(self.before.attributes)
        self.artifacts = dict(self.before.artifacts)
        self.provenance = dict(self.before.provenance)
        self.history = copy.deepcopy(self.before.history)
        self.stored_warnings = list(self.before.warnings)
        self.added: list[RowSet] = []  # The row sets that this change brought.
        self.verified: set[str] = set()  # The functions that were found to give what is stored.
        self._changed: dict[RowSet, dict[str, np.ndarray]] = {}
        self.start_here()

    @property
    def seed(self) -> int:
        return self.recipe.get("seed", 0)

    @property
    def shard_bytes(self) -> int:
        return self.recipe.get("shard_bytes", cuts.SHARD_BYTES)

    def start_here(self) -> None:
        """What was done so far only described the dataset, and is by itself no reason for a version."""
        self._start = self._described()
        self._changed.clear()
        self.notes_at_start = copy.deepcopy(self.state.notes)
        self.dropped_at_start = [row_set.to_json() for row_set in self.state.dropped]

    @property
    def is_changed(self) -> bool:
        return self._described() != self._start

    def sources_of(self, splits: Sequence[str]) -> list[str]:
        """The input's splits whose rows these splits show; with none named, all."""
        plans = self.state.splits
        sources = []
        names = [splits] if isinstance(splits, str) else splits
        for name in names or plans:
            plan = plans.get(name) or plans.get(name.removesuffix(LABELLED_SUFFIX))
            if not plan:
                raise unknown("split", name, plans)
            sources += plan.sources
        return list(dict.fromkeys(sources))

    def stored_of(self, sources: Sequence[str]) -> list[RowSet]:
        return [row_set for row_set in self.state.stored if row_set.source in sources]

    def set_roles(self, given: Mapping[str, str | None]) -> None:
        """Declares what some columns mean."""
        if declared := roles.checked(given):
            for name, role in declared.items():
                if role != objects.as_stored(role):
                    raise UsageError(
                        f"Only a build, an append and `write` convert boxes. Give {name!r} as x0, y0, x1, y1 in the "
                        f"stored image's pixels, with the role boxes and not {role}."
                    )
            roles.check_fit(declared, [row_set.columns for row_set in self.state.stored])
            self.recipe["roles"] = self.recipe.get("roles", {}) | declared

    def note_changed(self, row_set: RowSet, column: str, rows: np.ndarray) -> None:
        """What came from these values is stale."""
        if rows.any():
            by_column = self._changed.setdefault(row_set, {})
            by_column[column] = rows | by_column[column] if column in by_column else rows

    def changed_columns(self, row_set: RowSet) -> list[str]:
        return list(self._changed.get(row_set, ()))

    def changed_rows(self, row_set: RowSet, columns: Sequence[str]) -> np.ndarray:
        """The rows in which this change gave any of these columns another value."""
        rows = np.zeros(row_set.rows, bool)
        for column, changed in self._changed.get(row_set, {}).items():
            if column in columns:
                rows |= changed
        return rows

    def publish(self, entry: Mapping[str, Any], splits: dict[str, Split], *, keep_earlier: bool = True) -> Manifest:
        """Makes the next version, with `entry` in its history."""
        entry = {
            **entry,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "examples_before": {name: split.examples for name, split in self.before.splits.items()},
            "examples": {name: split.examples for name, split in splits.items()},
            "generation": self.commit.generation,
        }
        if self.state.packs:
            entry |= {"documents_before": _documents(self.before.splits), "documents": _documents(splits)}
        manifest = self.files.finish(
            entry,
            keep_earlier=keep_earlier,
            also_used=self.state.paths(),
            splits=splits,
            table=self.state.to_json(),
            classes=self.classes,
            recipe=self.recipe,
            attributes=self.attributes,
            artifacts=self.artifacts,
            provenance=self.provenance,
            warnings=self.stored_warnings,
            history=self.history,
        )
        return self.commit.publish(manifest)

    def _described(self) -> Any:
        return copy.deepcopy([self.state.to_json(), self.classes, self.recipe, self.attributes])


def _documents(splits: Mapping[str, Split]) -> dict[str, int]:
    return {name: split.packing["documents"]["stored"] for name, split in splits.items()}
