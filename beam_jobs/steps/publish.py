"""Publish: writes the indexes and the quarantine list and then, last, the manifest."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from beam_jobs.labels.rules import NO_LABEL
from beam_jobs.recipe import splits
from beam_jobs.steps import checks, ledgers, output, predict
from beam_jobs.steps.job import Job
from beam_jobs.steps.prepare import Steps
from beam_jobs.steps.rank import Layout
from beam_jobs.steps.scatter import LISTS
from beam_jobs.steps.signals import Heartbeat
from beam_jobs.steps.stage import Piece
from beam_jobs.steps.write import Receipt
from prebatch import storage
from prebatch.errors import PrebatchError
from prebatch.format.manifest import Manifest, Split, StoredFile

if TYPE_CHECKING:
    from beam_jobs.steps.analysis.results import Analysed


def publish(
    layout: Layout, job: Job, receipts: Iterable[Receipt], pieces: Iterable[Piece], analysed: "Analysed | None"
) -> Iterator[str]:
    Heartbeat(job, "publish", "manifest", 1)  # Stops here if the launcher has given up.
    by_shard = {(receipt.part, receipt.number): receipt for receipt in receipts}
    files = {receipt.path: receipt.file for _, receipt in sorted(by_shard.items(), key=lambda item: item[0])}
    described = {}
    for name, parts in layout.splits.items():
        cuts = {part.name: layout.cuts[part.name] for part in parts if part.name in layout.cuts}
        written = [by_shard[part, number] for part, cut in cuts.items() for number in range(cut.shards)]
        described[name], index = _describe(job, layout, name, written)
        storage.write(storage.join(job.output, described[name].index), index, durable=True)
        files[described[name].index] = StoredFile.of(index)

    artifacts: dict[str, str] = {}
    attributes = job.attributes
    if analysed:
        files |= analysed.files
        artifacts |= analysed.artifacts
        attributes = attributes | analysed.attributes
    if layout.census.quarantined.total():
        artifacts["quarantine"] = path = job.data_path("quarantine.jsonl")
        files[path] = _write_quarantine(job, path, pieces)

    read = {split: layout.census.read(split) for split in layout.census.splits}
    lists = {name: {what: layout.tally.counts[name, what] for what in ("matched", "unmatched")} for name in LISTS}
    provenance = {
        **job.provenance,
        "read": read,
        "first_quarantined": layout.census.first_bad,
        "quarantined": layout.census.quarantined.total(),
        "lists": {name: counts for name, counts in lists.items() if getattr(job.recipe, name)},
        "list_warnings": layout.warnings,
    }
    if "teacher" in provenance:
        provenance["teacher"] = provenance["teacher"] | predict.description(job)
        artifacts["predictions"] = provenance["teacher"]["predictions"]
    manifest = Manifest(job.fingerprint, job.keys, described, files, job.classes, attributes, artifacts, provenance)
    output.publish(job, checks.reviewed(job, manifest))
    yield job.fingerprint


def _describe(job: Job, layout: Layout, name: str, written: list[Receipt]) -> tuple[Split, bytes]:
    parts = layout.splits[name]
    entries = np.concatenate([receipt.entries for receipt in written])
    entries["shard"] = np.repeat(np.arange(len(written)), [len(receipt.entries) for receipt in written])
    examples, filtered, quarantined = int(entries["rows"].sum()), layout.filtered(name), layout.quarantined(name)
    read = examples if parts[0].labelled_only else sum(layout.census.read(part.source) for part in parts)
    if examples != layout.tally.sum(parts, "rows") or read != examples + sum(filtered.values()) + quarantined:
        raise PrebatchError(f"The runner lost or repeated rows of {name}, so nothing was published. Run it again.")
    steps = Steps(job.recipe)
    split = Split(
        read=read,
        examples=examples,
        filtered=filtered,
        quarantined=quarantined,
        columns=written[0].spec,
        stored_batch=layout.cuts[written[0].part].stored_batch,
        shards=[receipt.path for receipt in written],
        index=job.data_path(f"{name}.index"),
        training=parts[0].relabelled or splits.is_training(job.recipe, name),
        whole_image=all(steps.preprocess(part.source).keeps_whole_image for part in parts),
        labels=_label_figures(job, layout, name),
    )
    return split, entries.tobytes()


def _label_figures(job: Job, layout: Layout, name: str) -> dict[str, Any]:
    parts, tally = layout.splits[name], layout.tally
    figures: dict[str, Any] = {}
    if any(counts := [tally.sum(parts, "class", label) for label in range(len(job.classes or ()))]):
        figures |= {"class_counts": counts, "unlabelled": tally.sum(parts, "class", NO_LABEL)}
    if job.recipe.pseudo_labels and parts[0].relabelled and not parts[0].labelled_only:
        figures |= {
            what: tally.sum(parts, what) for what in ("pseudo", "scored", "correct", "kept_scored", "kept_correct")
        }
    return figures


def _write_quarantine(job: Job, path: str, pieces: Iterable[Piece]) -> StoredFile:
    digest, size = xxhash.xxh3_64(), 0
    with storage.writing(storage.join(job.output, path), durable=True) as file:
        for unit, number in sorted((piece.unit, piece.number) for piece in pieces if piece.census.quarantined):
            for record in ledgers.require(job, unit, number).bad:
                fields = {"split": record.split, "file": record.file, "key": record.key, "reason": record.reason}
                line = json.dumps(fields).encode() + b"\n"
                file.write(line)
                digest.update(line)
                size += len(line)
    return StoredFile(size, digest.hexdigest())
