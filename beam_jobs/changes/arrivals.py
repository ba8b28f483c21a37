"""The rows that an append has built, on their way into the dataset."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from beam_jobs.changes import (
    built_in_columns,
    derivations,
    duplicates,
    migration,
    near_copies,
    opening,
    positions,
    sifting,
)
from beam_jobs.changes.sifting import Sifted
from beam_jobs.labels.deciding import has_class_numbers
from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.recipe import splits
from beam_jobs.recipe.keys import Recipe
from prebatch.errors import InputError
from prebatch.format.columns import STRING, Column, Spec
from prebatch.format.manifest import Manifest
from prebatch.format.roles import PICTURES
from prebatch.table import compact, dropped, fragments, identities, ingest, packs
from prebatch.table.commit import Change
from prebatch.table.compact import Chosen, Rewrite
from prebatch.table.files import HASHES
from prebatch.table.state import Purpose, RowSet, State
from prebatch.writer import groups
from prebatch.writer.accounts import PASSED_OVER


class Arrivals:
    def __init__(self, change: Change, built: Manifest) -> None:
        """`built` is the manifest of the new rows alone."""
        self._change = change
        new = State.from_json(built.table)
        self._passed_over = built.provenance.get(PASSED_OVER, 0)
        change.warnings += built.warnings
        has_pictures = any(column.role in PICTURES for name in built.splits for column in built.spec(name).values())
        stored_with = change.provenance.get("libraries")
        self._may_decode_otherwise = has_pictures and built.provenance["libraries"] != stored_with
        for source in sorted(built.provenance["read"].keys() - {row_set.source for row_set in new.stored}):
            if any(row_set.source == source for row_set in new.dropped):
                count = built.provenance["read"][source]
                change.warnings.append(
                    f"All {count:,} new record(s) of {source} were filtered out or cannot be decoded."
                )
        self._has_positions = any(row_set.is_positional for row_set in new.stored)
        self._plan_splits(new)
        # One for each purpose that the dataset's splits have for a source's rows. All have the same rows.
        self.row_sets: list[RowSet] = []
        for source in dict.fromkeys(one.source for one in new.stored):
            self.row_sets += self._for_purposes(new, source)
        shown = {source for plan in change.state.splits.values() for source in plan.sources}
        self._dropped = [row_set for row_set in new.dropped if row_set.source in shown]
        built_in_columns.apply_graph(change, self.row_sets)
        opening.index(change, [*self.row_sets, *self._dropped], label_rules.of(change))
        for row_set in (*self.row_sets, *self._dropped):
            row_set.is_positional = row_set.is_positional and identities.is_position(change.files.first_key(row_set))
        change.added = list(self.row_sets)

    def add(self, recipe: Recipe, skip_stored: bool) -> bool:
        """Adds what the dataset's rules let in, and lists the rest as dropped. Gives whether the dataset changes."""
        change = self._change
        for row_set in self.row_sets:
            packs.refuse_other_kind(change.state, row_set)
            self._match_columns(row_set)
        first_by_source = {row_set.source: row_set for row_set in reversed(self.row_sets)}
        firsts = list(first_by_source.values())
        sifted = self._sifted(firsts, skip_stored, bool(recipe.dedupe or recipe.near_dedupe))
        self._rename(sifted, firsts)
        has_copies = skip_stored and self._has_positions
        if has_copies:
            for row_set in firsts:
                sifted[row_set].is_stored |= duplicates.dropped_before(change, row_set)
        new = {row_set: sifted[row_set].is_new for row_set in firsts}
        copies = duplicates.among_new(change, recipe, new, has_copies=has_copies)
        copies = near_copies.among_new(change, recipe, new, copies)
        self._refuse_new_benchmarks(recipe, [row_set.source for row_set, rows in new.items() if rows.any()])
        rewrites: list[Rewrite] = []
        added: list[RowSet] = []
        has_kept = False
        for first in firsts:
            by_reason = {why: rows for why, rows in copies.get(first, {}).items() if rows.any()}
            is_kept = sifted[first].is_new & ~np.any(list(by_reason.values()), axis=0)
            has_kept |= bool(is_kept.any())
            if skip_stored:
                positions.refuse_doubtful(change, first, sifted[first].is_doubtful & is_kept)
            self._supersede(first, sifted[first].is_new)
            if by_reason:
                rewrites.append(dropped.rewrite_of(change, first, by_reason, is_for_training=False))
            if not is_kept.any():
                continue
            for row_set in self._of_source(first.source):
                if is_kept.all() and not sifted[first].is_renamed.any():
                    added.append(row_set)
                else:
                    kept = [Chosen(row_set, is_kept)]
                    rewrites.append(Rewrite(row_set.source, row_set.purpose, kept, self._stored_batch(row_set)))
        if skip_stored and migration.was_migrated(change) and not has_kept:
            return False  # Its filtered records have been read again, and must not be counted again.
        for row_set in self._dropped:
            is_listed = ~self._is_listed(row_set) if skip_stored else np.ones(row_set.rows, bool)
            self._supersede(row_set, is_listed)
            if is_listed.any():
                rewrites.append(
                    Rewrite(f"{row_set.source}.dropped", Purpose.DROPPED, [Chosen(row_set, is_listed)], None)
                )
        added += compact.rewrite(change, rewrites)
        change.added = [row_set for row_set in added if row_set.purpose != Purpose.DROPPED]
        change.state.row_sets += change.added
        for row_set in added:
            if row_set.purpose == Purpose.DROPPED:
                dropped.add(change, row_set)
        sources = {row_set.source for row_set in change.state.stored}
        change.state.splits = {
            name: plan for name, plan in change.state.splits.items() if sources.intersection(plan.sources)
        }
        return bool(added)

    def _of_source(self, source: str) -> list[RowSet]:
        return [row_set for row_set in self.row_sets if row_set.source == source]

    def _refuse_new_benchmarks(self, recipe: Recipe, sources: list[str]) -> None:
        recipe = recipe.model_copy(update={"decontaminate": self._change.recipe.get("decontaminate", [])})
        if named := splits.benchmark_sources(recipe).intersection(sources):
            raise InputError(
                f"`decontaminate` names the split {min(named)}, and the stored rows were not checked against its new "
                "texts, so nothing was added. Give them another split, or build the dataset again."
            )

    def _plan_splits(self, new: State) -> None:
        plans = self._change.state.splits
        known = {source for plan in plans.values() for source in plan.sources}
        for source in dict.fromkeys(row_set.source for row_set in new.stored if row_set.source not in known):
            if self._change.recipe.get("splits"):
                self._change.warnings.append(
                    f"The dataset was built without the split {source}, so its rows were left out."
                )
                continue
            plans[source] = dataclasses.replace(new.splits[source], filtered={}, quarantined=0)
            for name in (new.splits.keys() & plans.keys()) - {source}:
                if source in new.splits[name].sources:
                    plans[name].sources.append(source)

    def _for_purposes(self, new: State, source: str) -> Iterator[RowSet]:
        own = [row_set for row_set in new.stored if row_set.source == source and row_set.purpose != Purpose.COPY]
        for purpose in sorted({plan.purpose for plan in self._change.state.splits.values() if source in plan.sources}):
            yield next((row_set for row_set in own if row_set.purpose == purpose), own[0]).copy(purpose=purpose)

    def _stored_batch(self, row_set: RowSet) -> int:
        return next(plan.stored_batch for plan in self._change.state.splits.values() if plan.shows(row_set))

    def _sifted(self, firsts: list[RowSet], skip_stored: bool, dedupes: bool) -> dict[RowSet, Sifted]:
        change = self._change
        sifted = {
            row_set: sifting.by_key(change, row_set, skip_stored=skip_stored, dedupes=dedupes)
            for row_set in firsts
            if not row_set.is_positional
        }
        if elsewhere := sum(int(one.is_stored.sum()) for one in sifted.values()):
            change.warnings.append(
                f"{elsewhere:,} row(s) were passed over, since another split has them: the same keys and values."
            )
        unkeyed = [row_set for row_set in firsts if row_set.is_positional]
        records = [row_set for row_set in self._dropped if row_set.is_positional]
        if unkeyed or records:
            sifted |= positions.sift(change, unkeyed, records, skip_stored=skip_stored, dedupes=dedupes)
        if skip_stored and self._may_decode_otherwise:
            for row_set in unkeyed:
                positions.refuse_unmatched(change, row_set, sifted[row_set])
        removed = self._passed_over + sum(int(one.is_removed.sum()) for one in sifted.values())
        if removed and not skip_stored:
            change.warnings.append(
                f"{removed:,} row(s) of the input were left out, since they have been removed from the dataset."
            )
        return sifted

    def _rename(self, sifted: dict[RowSet, Sifted], firsts: list[RowSet]) -> None:
        """Lays new keys over the old. The rows are out of order until they are rewritten."""
        change = self._change
        for first, one in sifted.items():
            if not (one.is_renamed & one.is_new).any():
                continue
            keys = (pa.record_batch([some], ["key"]) for some in positions.keys_of(change, first, one.numbers))
            name = change.files.name("keys")
            group = groups.write_group(change.files, name, first.segment, {"key": Column(STRING)}, keys)
            alike = self._of_source(first.source) if first in firsts else [first]
            for row_set in alike:
                row_set.add_group(group)
                ingest.hash_keys(change, row_set)

    def _is_listed(self, records: RowSet) -> np.ndarray:
        """Which dropped records were read before, and are listed for the same reason or have been removed."""
        change = self._change
        is_listed = np.zeros(records.rows, bool)
        earlier = [row_set for row_set in change.state.dropped if row_set.source == records.source]
        pairs = sifting.same_keys(change, records, [one.arrays[HASHES] for one in earlier])
        for old, (theirs, ours) in zip(earlier, pairs, strict=True):
            if len(ours):
                has_same_reason = _reasons(change, old, theirs) == _reasons(change, records, ours)
                is_withdrawn = change.files.bits(old, old.hidden.get(dropped.SUPERSEDED))[theirs]
                is_removed = change.files.removed(old)[theirs]
                is_listed[ours[is_removed | (has_same_reason & ~is_withdrawn)]] = True
        if erased := change.state.erased.get(records.source):
            for theirs, ours in sifting.same_keys(change, records, [erased]):
                is_listed[ours[change.files.entries_at(erased, theirs)["content"] == 0]] = True
        return is_listed

    def _supersede(self, new: RowSet, rows: np.ndarray) -> None:
        """A record that was dropped before and has been read again counts once, as what it is now."""
        change = self._change
        earlier = [row_set for row_set in change.state.dropped if row_set.source == new.source]
        if not (earlier and rows.any()):
            return
        pairs = sifting.same_keys(change, new, [one.arrays[HASHES] for one in earlier])
        for old, (theirs, ours) in zip(earlier, pairs, strict=True):
            is_read_again = np.zeros(old.rows, bool)
            is_read_again[theirs[rows[ours]]] = True
            dropped.withdraw(change, old, is_read_again, dropped.SUPERSEDED)

    def _match_columns(self, row_set: RowSet) -> None:
        change = self._change
        plans = [plan for plan in change.state.splits.values() if plan.shows(row_set)]
        neighbours = [one for one in change.state.stored if any(plan.shows(one) for plan in plans)]
        if not neighbours:
            return
        old = max(neighbours, key=lambda one: one.source == row_set.source)
        ours, theirs = _input_columns(change, old), _input_columns(change, row_set)
        if has_class_numbers(ours) and has_class_numbers(theirs) and ours["label"] != theirs["label"]:
            _retype_label(change, row_set, ours["label"])
            theirs["label"] = ours["label"]
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                if name in theirs:
                    keys = [f"`{key}`" for key in (name, "columns") if key in change.recipe]
                    advice = f"Mend the input, or set {' or '.join(['`preprocess`', *keys])} for it"
                else:
                    advice = "Give the new rows their values with --table FILE"
                raise InputError(
                    f"Column {name!r} is {ours.get(name, 'absent')} in the dataset but {theirs.get(name, 'absent')} in "
                    f"the new rows of {row_set.source}, so nothing was added. {advice}."
                )


def _reasons(change: Change, records: RowSet, places: np.ndarray) -> np.ndarray:
    return change.files.reader(records.segment).take(places, ["reason"])["reason"]


def _input_columns(change: Change, row_set: RowSet) -> Spec:
    """Without those that rules and functions make."""
    attached = {name for group in row_set.segment.groups for name in group.columns}
    made = (set(row_set.baked) - attached - {"label"}) | fragments.CARRIED.keys()
    columns = {
        name: column
        for name, column in row_set.own_columns.items()
        if name not in made and not derivations.maker_of(change, name)
    }
    return columns | {"label": overlays.own_label(row_set)} if has_class_numbers(columns) else columns


def _retype_label(change: Change, row_set: RowSet, label: Column) -> None:
    """Sources make class numbers int32, where `prebatch.write` keeps the type that it is given."""

    def batches() -> Iterator[pa.RecordBatch]:
        for _, batch in change.files.reader(row_set.segment).scan_numpy(["key", "label"]):
            stored = batch["label"].astype(label.dtype)
            if (differs := stored != batch["label"]).any():
                raise InputError(
                    f"The label of {batch['key'][differs][0]!r} is {batch['label'][differs][0]}, which does not fit "
                    f"the dataset's type, {label.dtype}, so nothing was added."
                )
            yield pa.record_batch([stored], ["label"])

    row_set.add_group(
        groups.write_group(change.files, change.files.name("columns"), row_set.segment, {"label": label}, batches())
    )
