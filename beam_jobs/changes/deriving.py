"""`prebatch derive`: a function of stored rows gives new columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.changes import derivations, finishing, opening, user_functions
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.changes.user_functions import DeriveKeys
from beam_jobs.labels.stored import overlays
from beam_jobs.labels.stored import rules as label_rules
from beam_jobs.launch.executors import RunOptions
from beam_jobs.recipe import settings, yaml_files
from beam_jobs.recipe.keys import validated
from beam_jobs.steps import lineage
from prebatch.errors import UsageError, unknown
from prebatch.table import derive as deriver
from prebatch.table import packs
from prebatch.table.commit import Change
from prebatch.table.derive import Feeding, Probed
from prebatch.table.state import Derivation, RowSet


def derive(
    dataset: Path,
    function: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    splits: Sequence[str] = (),
    force: bool = False,
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Stores what a function gives for each row as columns, as `prebatch derive` does.

    Args:
        dataset: The dataset's folder or URL.
        function: `file.py:name` or `module:name`. It returns a callable from a batch to a dict of arrays.
        overrides: What `--set` would give: `reads`, `online`, `batch_size`, `depends` and `roles`.
        splits: The splits that get the columns; by default, all.
        force: Whether to compute every row again, even if the function seems to be the same.
        runner_config: Where it runs: the name of a runner's settings, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        derive("built", "embed.py:load", {"reads": ["image"], "online": "resize(224)|0_to_1"})
    """
    overrides = yaml_files.plain(overrides or {})
    keys = _keys(overrides)
    if not isinstance(function, str) or not settings.is_function(function):
        raise UsageError(f"--function is file.py:name or module:name, not {function!r:.100}.")
    described = user_functions.described(settings.absolute_teacher(function), keys)
    with opening.changing(dataset, RunOptions(runner_config, beam_flags, show_progress)) as change:
        new = Derivation(described, list(keys.reads), [], change.sources_of(splits) if splits else None)
        call, probed = _first_look(change, new)
        new.reads = [name for name in probed.reads if name in call.offered and name != "key"]
        new.columns = list(probed.columns)
        derivations.refuse_absent(change, new, derivations.row_sets_of(change, new), "Choose the splits with --split.")
        stale = _take_over(change, new, call, force)
        derivations.note_reads(change, new, {*probed.reads, *deriver.run(change, call, probed, probed.columns, stale)})
        _place(change, new)
        change.set_roles(keys.roles)
        return finishing.finish(
            change, {"command": "derive", "function": function, "set": overrides, "columns": new.columns}
        )


def _keys(overrides: Mapping[str, Any]) -> DeriveKeys:
    given = yaml_files.overridden({}, overrides)
    for key in given:
        if key not in DeriveKeys.model_fields:
            raise unknown("key for `derive`", key, DeriveKeys.model_fields)
    return validated(DeriveKeys, given)


def _first_look(change: Change, new: Derivation) -> tuple[Feeding, Probed]:
    """Runs the function on a few rows, to learn what it reads and gives. It is never shown its own columns."""
    row_sets = derivations.row_sets_of(change, new)
    readable = derivations.readable(change, new)
    for name in new.reads:
        if name not in readable:
            raise unknown("column in reads", name, readable)
    derivations.refuse_absent(change, new, row_sets, "Choose the splits with --split.")
    own = derivations.made_by(change, new.function["location"])
    offered = new.reads or [name for name in readable if name not in own]
    call = user_functions.new_call(change, new.function, ["key", *offered], is_watched=not new.reads)
    for row_set in row_sets:
        if (candidates := deriver.computable(change, row_set, offered)).any():
            return call, deriver.probe(change, call, row_set, candidates, [])
    raise UsageError(
        "No row has a value in all the columns that the function is shown. Name those it needs in `reads`."
    )


def _take_over(change: Change, new: Derivation, call: Feeding, force: bool) -> dict[RowSet, np.ndarray]:
    """Takes the new columns from the derivations that have them. Gives the rows to compute."""
    _check_columns(change, new)
    for old in list(change.state.derivations):
        shared = [name for name in old.columns if name in new.columns]
        if not shared:
            continue
        is_same = not force and old.columns == new.columns and user_functions.is_same(old.function, new.function)
        if is_same and derivations.probe(change, old, call, {}).is_unchanged:
            if old.sources is None or new.sources is None:
                new.sources = None
            else:
                new.sources = list(dict.fromkeys([*old.sources, *new.sources]))
            new.reads, new.optional = sorted({*old.reads, *new.reads}), old.optional
            change.state.derivations[change.state.derivations.index(old)] = new
            return derivations.stale_rows(change, new)
        if left_out := [row_set.source for row_set in derivations.row_sets_of(change, old) if not new.covers(row_set)]:
            raise UsageError(
                f"In {left_out[0]}, the column {shared[0]!r} has the values of another model, and one column cannot "
                "hold two models' outputs. Derive it for those splits too, or give it another name."
            )
        _give_up(change, old, new)
    change.state.derivations.append(new)
    return {row_set: deriver.computable(change, row_set, new.reads) for row_set in derivations.row_sets_of(change, new)}


def _check_columns(change: Change, new: Derivation) -> None:
    is_labelled = bool(label_rules.of(change).pseudo)
    for name in new.columns:
        is_stored = any(name in row_set.columns for row_set in derivations.row_sets_of(change, new))
        is_taken = name in ("key", "label", *packs.fixed_columns(change.state))
        is_taken |= is_labelled and name in overlays.COLUMNS
        maker = derivations.maker_of(change, name)
        is_anothers = lineage.is_built_in(maker) if maker else is_stored
        if name.startswith("_") or is_taken or name in new.reads or is_anothers:
            raise UsageError(
                f"{new.function['location']} gives the column {name!r}, which would replace one that is not its own, "
                "so nothing was changed. Give it another name. For labels, use `prebatch label`."
            )


def _give_up(change: Change, old: Derivation, new: Derivation) -> None:
    """An edited function's columns go if it no longer gives them. Another function keeps its others."""
    rest = [name for name in old.columns if name not in new.columns]
    if rest and old.function["location"] != new.function["location"]:
        old.columns = rest
        return
    change.state.derivations.remove(old)
    if readers := derivations.downstream(change, rest):
        raise UsageError(
            f"{new.function['location']} no longer gives {rest[0]!r}, from which {readers[0].columns[0]!r} is made. "
            "Go on giving it."
        )
    for row_set in derivations.row_sets_of(change, old):
        row_set.retired += rest
        for name in rest:
            row_set.lacking.pop(name, None)
            change.note_changed(row_set, name, np.ones(row_set.rows, bool))


def _place(change: Change, new: Derivation) -> None:
    """Keeps each derivation after those whose columns it reads."""
    if not derivations.is_out_of_order(change):
        return
    others = [derivation for derivation in change.state.derivations if derivation is not new]
    change.state.derivations = others
    readers = derivations.downstream(change, new.columns)
    for reader in readers:
        if circle := set(reader.columns) & set(new.reads):
            raise UsageError(f"{new.columns[0]!r} cannot be made from {min(circle)!r}, which is made from it.")
    change.state.derivations = [*(one for one in others if one not in readers), new, *readers]
