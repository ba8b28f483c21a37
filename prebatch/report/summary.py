"""What `inspect` prints, and what a build prints when it ends."""

import statistics
from typing import Any

from prebatch import storage
from prebatch.format.manifest import Manifest
from prebatch.format.splits import Split
from prebatch.report import documents, thresholds

_COLUMNS_NAMED = 20


def as_json(manifest: Manifest) -> dict[str, Any]:
    """The manifest, with sizes in place of its long lists of files."""
    described = {key: value for key, value in manifest.to_json().items() if key not in ("files", "table")}
    for name, split in manifest.splits.items():
        described["splits"][name] |= {"shards": len(split.shards), "bytes": manifest.shard_bytes(split)}
        described["splits"][name]["segments"] = len(split.all_segments())
    return {**described, "bytes": manifest.total_bytes}


def as_text(root: str, manifest: Manifest, *, columns: bool) -> str:
    table = [["split", *documents.counts(next(iter(manifest.splits.values()))), "shards", "size"]]
    notes: list[str] = []
    for name, split in manifest.splits.items():
        counts = *documents.counts(split).values(), len(split.shards)
        table.append([name, *(f"{count:,}" for count in counts), size_text(manifest.shard_bytes(split))])
        notes += (f"{name}: {note}" for note in _notes(split, columns))
        if curve := thresholds.curve(split):
            notes += (f"  {line}" for line in _aligned(curve))
    if not columns:
        names = list(dict.fromkeys(column for split in manifest.splits.values() for column in split.columns))
        more = f" and {len(names) - _COLUMNS_NAMED:,} more" if len(names) > _COLUMNS_NAMED else ""
        notes.append(f"columns: {', '.join(names[:_COLUMNS_NAMED])}{more}")
    notes += documents.columns_note(manifest)
    for name, cut in manifest.provenance.get("texts_cut", {}).items():
        notes.append(
            f"{name}: the build read {cut:,} text(s) that are cut in the features, and whole in `text`. "
            "max_seq_len and gbst_max_token_len widen the window"
        )
    for name, counts_of in manifest.provenance.get("lists", {}).items():
        notes.append(f"{name} list: {counts_of['matched']:,} keys matched, {counts_of['unmatched']:,} unmatched")
    notes += (f"{name}: {storage.join(root, path)}" for name, path in manifest.artifacts.items())

    lines = _aligned(table)
    version = f"version {manifest.version}, " if manifest.version > 1 else ""
    classes = f", {len(manifest.classes):,} classes" if manifest.classes else ""
    return "\n".join(
        map(printable, [f"{root} ({version}fingerprint {manifest.fingerprint[:12]}{classes})", *lines, *notes])
    )


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:,.0f} B" if unit == "B" else f"{size:,.1f} {unit}"


def printable(text: str) -> str:
    """Names come from users' files, and must not send control codes to a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table]


def _notes(split: Split, columns: bool) -> list[str]:
    notes = []
    labels = split.labels
    if columns:
        notes.append("; ".join(f"{name} {column}" for name, column in split.columns.items()))
    if hidden := sum(segment.stored for segment in split.all_segments()) - split.examples:
        notes.append(f"{'superseded' if split.packing else 'hidden'} rows that are still stored: {hidden:,}")
    if split.filtered:
        notes.append("filtered " + ", ".join(f"{count:,} {reason}" for reason, count in split.filtered.items()))
    notes += documents.notes(split)
    if "pseudo" in labels:
        notes.append(
            f"kept {labels['pseudo']:,} model-labelled rows and {split.examples - labels['pseudo']:,} true labels"
        )
    if labels.get("scored"):
        accuracy = f"teacher's accuracy {labels['correct'] / labels['scored']:.1%} on {labels['scored']:,} known labels"
        if labels["kept_scored"] not in (0, labels["scored"]):
            accuracy += f", {labels['kept_correct'] / labels['kept_scored']:.1%} on the {labels['kept_scored']:,} kept"
        notes.append(accuracy)
    if dropped := labels.get("dropped"):
        shown = (f"{row['key'][:60]!r} ({row['confidence']:.2f})" for row in dropped[:3])
        notes.append(f"the most confident dropped rows are {', '.join(shown)}")
    if labels.get("unlabelled"):
        notes.append(f"{labels['unlabelled']:,} rows have no label (-1)")
    if (counts := labels.get("class_counts")) and (columns or split.training):
        notes.append(
            f"rows per class: least {min(counts):,}, median {statistics.median_low(counts):,}, most {max(counts):,}"
        )
    return notes
