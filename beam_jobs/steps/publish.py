"""Publish: writes the indexes and the quarantine list and then, last, the manifest."""

import dataclasses
import json
from typing import Any

from beam_jobs.copies import benchmarks
from beam_jobs.labels import deciding
from beam_jobs.labels.joining import LISTS
from beam_jobs.recipe import splits
from beam_jobs.recipe.splits import ShardSet
from beam_jobs.steps import checks, cut_texts, decontaminate, dedupe, layout, pack, pairs, predict, structure
from beam_jobs.steps.job import Job
from beam_jobs.steps.prepare import Steps
from prebatch import storage
from prebatch.format import manifest as manifests
from prebatch.format.fingerprints import fingerprint_of
from prebatch.format.manifest import Manifest, StoredFile
from prebatch.format.splits import Split
from prebatch.reader.splits import SplitReader
from prebatch.report import pairs as pair_report
from prebatch.table import dropped
from prebatch.table.files import Files
from prebatch.table.state import State
from prebatch.writer import commits
from prebatch.writer.accounts import PASSED_OVER, Dropped
from prebatch.writer.write_phase import Written, lost_rows


def publish(job: Job, written: Written) -> Any:
    """Gives the dataset's fingerprint or, for an append, which publishes by itself, the manifest."""
    if not job.addition:
        job.channel.check()  # Stops here if the launcher has given up.
    staged = written.layout.staged
    notes = written.layout.notes
    files = written.files
    described = {}
    for name, parts in notes.splits.items():
        described[name], index = _describe(job, written, name, parts)
        files[described[name].index] = index

    state, indexes = structure.recorded(job, written, described)
    files |= indexes
    artifacts: dict[str, str] = {}
    attributes = job.attributes
    if analysed := notes.analysed:
        files |= analysed.files
        artifacts |= analysed.artifacts
        attributes = attributes | analysed.attributes
    if job.packer:
        for name, data in job.packer.files.items():
            path = job.write.path(name)
            artifacts[name.partition(".")[0]] = path
            files[path] = StoredFile.written(storage.join(job.output, path), [data])

    lists = {name: {what: staged.tally.counts[name, what] for what in ("matched", "unmatched")} for name in LISTS}
    provenance = {
        **job.provenance,
        "generation": job.generation,
        "read": {split: staged.records.read(split) for split in staged.records.splits},
        "first_quarantined": staged.records.first_bad,
        "quarantined": staged.records.quarantined.total(),
        "lists": {name: counts for name, counts in lists.items() if getattr(job.recipe, name)},
        "list_warnings": notes.warnings,
    }
    if cut := cut_texts.by_split(staged.tally):
        provenance["texts_cut"] = cut
    if job.addition:
        provenance[PASSED_OVER] = sum(reasons[PASSED_OVER] for reasons in staged.records.filtered.values())
    if job.recipe.dedupe or job.recipe.near_dedupe:
        provenance["evaluation_overlap"] = dedupe.overlaps(staged.tally)
        provenance["label_conflicts"] = dedupe.label_conflicts(staged.tally)
    if "teacher" in provenance:
        provenance["teacher"] = provenance["teacher"] | predict.description(job)
        artifacts["predictions"] = provenance["teacher"]["predictions"]
    manifest = Manifest("", job.keys, described, files, job.classes, attributes, artifacts, provenance)
    manifest = dataclasses.replace(manifest, fingerprint=fingerprint_of(manifest), table=state.to_json())
    if job.addition:
        return manifests.to_bytes(checks.reviewed(job, manifest)).decode()
    if staged.records.quarantined.total():
        manifest = _with_quarantine_list(job, manifest, state)
    if job.recipe.decontaminate:
        manifest = _with_artifact(job, manifest, benchmarks.ARTIFACT, benchmarks.FILE_NAME, decontaminate.as_file(job))
    if shown := pairs.listed(staged.tally, Files(job.output, manifest, ""), state):
        manifest = _with_artifact(
            job, manifest, pair_report.ARTIFACT, pair_report.FILE_NAME, json.dumps(shown).encode()
        )
    return commits.publish_from_worker(job.output, checks.reviewed(job, manifest), job.replaces).fingerprint


def _describe(job: Job, written: Written, name: str, parts: list[ShardSet]) -> tuple[Split, StoredFile]:
    staged = written.layout.staged
    names = [part.name for part in parts]
    split, index = job.write.split(written, name, [part for part in names if part in written.receipts])
    filtered = layout.filtered(staged, parts)
    quarantined = layout.quarantined(staged, parts)
    read = split.examples + sum(filtered.values()) + quarantined
    split = dataclasses.replace(split, read=read, filtered=filtered, quarantined=quarantined)
    if job.packs:
        split = dataclasses.replace(split, packing=pack.accounts(name, split, names, staged))
    elif not parts[0].labelled_only and read != sum(staged.records.read(part.source) for part in parts):
        raise lost_rows(name)
    labels = dict(split.labels)
    steps = Steps(job.recipe)
    if job.recipe.pseudo_labels and parts[0].relabelled and not parts[0].labelled_only:
        labels |= deciding.figures(staged.tally, names)
    described = dataclasses.replace(
        split,
        training=parts[0].relabelled or splits.is_training(job.recipe, name),
        whole_image=all(steps.preprocess(part.source).keeps_whole_image for part in parts),
        labels=labels,
    )
    return described, index


def _with_quarantine_list(job: Job, manifest: Manifest, state: State) -> Manifest:
    records: list[Dropped] = []
    for row_set in state.dropped:
        records += dropped.damaged(row_set.source, SplitReader(job.output, manifest, row_set.segment))
    return _with_artifact(job, manifest, dropped.QUARANTINE, dropped.QUARANTINE_FILE, dropped.quarantine_list(records))


def _with_artifact(job: Job, manifest: Manifest, name: str, file_name: str, data: bytes) -> Manifest:
    path = job.write.path(file_name)
    files = manifest.files | {path: StoredFile.written(storage.join(job.output, path), [data])}
    return dataclasses.replace(manifest, files=files, artifacts=manifest.artifacts | {name: path})
