"""Builds an append's input by the dataset's recipe, into files that no version lists yet."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from beam_jobs import pipeline
from beam_jobs.changes import append_recipe, sifting
from beam_jobs.labels.stored import rows as stored_rows
from beam_jobs.launch import fingerprints, planning
from beam_jobs.launch.executors import RunOptions
from beam_jobs.launch.planning import Planned
from beam_jobs.recipe.keys import Recipe
from beam_jobs.sources import registry
from beam_jobs.sources.coco import appending as coco
from beam_jobs.steps.job import Addition, Job
from beam_jobs.steps.signals import Channel
from beam_jobs.steps.structure import CODE
from prebatch import storage
from prebatch.errors import InputError, PrebatchError, UsageError
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest
from prebatch.table import packs
from prebatch.table.commit import Change
from prebatch.writer import folder


class Input(NamedTuple):
    """An append's input, planned."""

    planned: Planned
    files: Mapping[str, list[str]]  # What workers must reach, by the flag or key that names it.

    @property
    def recipe(self) -> Recipe:
        return self.planned.job.recipe


def plan(change: Change, inputs: list[str], keys: dict[str, Any], skip_stored: bool) -> Input:
    keys = keys | {"unlabelled": _unlabelled(change, inputs, keys)}
    labelled = [url for url in inputs if url != keys["unlabelled"]]
    planned = planning.plan(*registry.resolve(keys), labelled, change.root)
    units = [unit for share in planned.shares for unit in share.units if not share.is_unlabelled]
    if settled := append_recipe.settled(change, keys, units):
        keys = keys | settled
        planned = planning.plan(*registry.resolve(keys), labelled, change.root)
    job = planned.job
    _refuse_other_code(change, job.code)
    _take_classes(change, job.classes)
    if change.state.packs or job.packer:
        _refuse_other_tokens(change, job)
    for key, value in job.attributes.items():
        if key == coco.CATEGORY_IDS and key in change.attributes:
            change.attributes[key] = coco.joined_ids(change.classes or [], change.attributes[key], value)
        elif key == coco.KEYPOINT_NAMES:
            change.attributes[key] = coco.joined_keypoints(change.attributes.get(key, {}), value)
        elif key != "documents" and change.attributes.get(key, value) != value:
            raise InputError(f"The input describes its rows otherwise than the dataset does (`{key}`).")
    addition = Addition([], [], skip_stored) if job.has_positional_keys else sifting.known_keys(change, skip_stored)
    known = [[(one.source, one.checksum) for one in some] for some in (addition.stored, addition.removed)]
    job = dataclasses.replace(
        job,
        keys=job.keys | {"unlabelled": None},  # Its photos are planned. As a label rule, it is left for later.
        addition=addition,
        rows_fingerprint=fingerprints.of(job.rows_fingerprint, known, addition.keeps_copies),
        generation=change.commit.generation,
        channel=Channel(change.staging.folder),
    )
    return Input(planned._replace(job=job), {"--input": inputs, **registry.files_of(*registry.resolve(keys))})


def run(change: Change, new: Input, options: RunOptions) -> Manifest:
    """The manifest of the new rows alone. Their files are listed in the change."""
    job = new.planned.job
    tasks = planning.write_plan(new.planned)
    executor = options.executor(change.root, job.input_bytes)
    executor.needs(new.files)
    built = manifests.from_bytes("The new rows' manifest", executor.run(pipeline.steps(job, tasks), tasks).encode())
    change.files.files |= built.files
    return built


@contextlib.contextmanager
def unless_refused(change: Change, new: Input) -> Iterator[None]:
    """Decoded rows outlast a kill or a failure. A refusal deletes them, since it says that nothing has changed."""
    try:
        yield
    except (InputError, UsageError):
        with storage.patient(0), contextlib.suppress(OSError, PrebatchError):
            folder.clear_staging(change.root, new.planned.job.rows_fingerprint)
        raise


def _unlabelled(change: Change, inputs: list[str], keys: Mapping[str, Any]) -> str | None:
    """The folder of photos with no label: one that was set, or the dataset's own where the input holds it."""
    if keys.get("unlabelled"):
        return storage.absolute(keys["unlabelled"])
    own = change.recipe.get("unlabelled") or ""
    is_in_input = own and any(f"{own}/".startswith(f"{url}/") for url in inputs)
    return own if is_in_input and "unlabelled" not in keys and storage.stat(own) else None


def _refuse_other_code(change: Change, code: Mapping[str, str]) -> None:
    for name, checksum in change.state.notes.get(CODE, {}).items():
        if code.get(name, checksum) != checksum:
            raise UsageError(
                f"{name} has changed since it made the stored rows, so the new ones would be made in another way, and "
                "nothing was added. Restore it, or run `prebatch build --overwrite` with all the input."
            )


def _refuse_other_tokens(change: Change, job: Job) -> None:
    """The tokenizer may have moved. Of the files beside it, only conversations depend on more than their tokens."""
    if not (change.state.packs and job.packer):
        raise UsageError("Packed documents and other rows cannot share a dataset, so nothing was added.")
    old, new = change.attributes["documents"], job.attributes["documents"]
    is_same = {
        "tokenizer.json": job.packer.files["tokenizer.json"] == change.files.read(change.artifacts["tokenizer"]),
        "bos_token": old["bos_id"] == new["bos_id"],
        "eos_token": old["eos_id"] == new["eos_id"],
    }
    if "loss_mask" in packs.row_columns(change.state):
        is_same["configuration or chat template"] = old["tokenizer_checksum"] == new["tokenizer_checksum"]
    if differing := [what for what in is_same if not is_same[what]]:
        raise InputError(
            f"The new documents would be tokenised with another {differing[0]} than the stored ones, so nothing was "
            f"added. Give the files that {old['tokenizer']} had at the build, with --set tokenizer=PATH."
        )


def _take_classes(change: Change, new: list[str] | None) -> None:
    """Classes may be added at the end, so that no number moves."""
    old = change.classes or []
    for place, (ours, theirs) in enumerate(zip(old, new or (), strict=False)):
        if ours != theirs:
            raise InputError(f"Class {place} is {ours!r} in the dataset, but {theirs!r} in the new input.")
    if new and not old and _has_labels(change):
        raise InputError(
            f"The input has classes, such as {new[0]!r}, but the dataset's labels are numbers with no names."
        )
    labels = [row_set.own_columns.get("label") for row_set in change.state.stored]
    if len(new or ()) > len(old) and any(label and label.shape == (len(old),) for label in labels):
        raise InputError(
            f"The dataset's label is a vector with a value for each of its {len(old):,} classes, so it can get no "
            "more, and nothing was added. Run `prebatch build --overwrite` with all the input and all the classes."
        )
    change.classes = max(old, new or [], key=len) or None


def _has_labels(change: Change) -> bool:
    arrays = [
        row_set.arrays[stored_rows.TRUTH] for row_set in change.state.stored if stored_rows.TRUTH in row_set.arrays
    ]
    return any((chunk["label"] >= 0).any() for array in arrays for _, chunk in change.files.chunks(array))
