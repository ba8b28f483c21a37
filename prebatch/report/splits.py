"""A split's section: examples, class balance, pseudo-label confidence and shuffle quality."""

import re

import numpy as np

from prebatch.format.manifest import Manifest
from prebatch.format.splits import Split
from prebatch.report import charts, documents, thresholds
from prebatch.report.cards import Cards, class_name
from prebatch.report.markup import Html, clipped, joined, table, tag
from prebatch.report.survey import ScannedRows, SplitSurvey

_NAMED_BARS = 30
_RANKED_BARS = 100
_CONFIDENCE_BINS = 20
_COLUMNS_LISTED = 200


def section(root: str, manifest: Manifest, name: str) -> Html:
    split = manifest.splits[name]
    listed = [(clipped(key), str(column)) for key, column in list(split.columns.items())[:_COLUMNS_LISTED]]
    columns = tag("details", tag("summary", f"{len(split.columns):,} columns"), table(["column", "type"], listed))
    if not split.examples:
        return joined([tag("p.note", "This split is empty."), columns])
    if split.packing:
        return joined([documents.section(root, manifest, name), columns])

    survey = SplitSurvey(root, manifest, name)
    cards = Cards(manifest, split)
    classes = manifest.classes or []
    examples = cards.grid(survey.rows(survey.spread(cards.count)))
    scan = survey.scan(_label_columns(split, classes))
    pseudo = _pseudo_labelled(scan)
    plots = _balance(split, classes, scan), _confidence(split, scan, pseudo), _shuffle(split, scan, survey.keys())
    parts = [examples, tag("div.panels", *plots)]
    if len(pseudo):
        least = pseudo[np.argsort(scan.columns["confidence"][pseudo], kind="stable")[: cards.count // 2]]
        parts += [
            tag("h3", "Least confident pseudo-labels ", tag("span.note", f"in {_coverage(split, scan)}")),
            cards.grid(survey.rows(scan.positions[least].tolist())),
        ]
    return joined([*parts, thresholds.section(root, manifest, split), columns])


def _label_columns(split: Split, classes: list[str]) -> list[str]:
    stored = {name: column for name, column in split.columns.items() if column.is_fixed_width}
    names = []
    if label := stored.get("label"):
        is_class = not label.shape and "int" in label.dtype
        names += ["label"] if is_class or label.shape == (len(classes),) else []
    if all(name in stored and not stored[name].shape for name in ("is_pseudo", "confidence")):
        names += ["is_pseudo", "confidence"]
    return names


def _pseudo_labelled(scan: ScannedRows) -> np.ndarray:
    return np.flatnonzero(scan.columns.get("is_pseudo", []))


def _coverage(split: Split, scan: ScannedRows) -> str:
    if len(scan.positions) == split.examples:
        return f"all {split.examples:,} rows"
    return f"a sample of {len(scan.positions):,} of the {split.examples:,} rows"


def _panel(title: str, *content: Html | None, notes: list[str]) -> Html:
    return tag("div.panel", tag("h3", title), *content, tag("p.note", " ".join(notes)))


def _balance(split: Split, classes: list[str], scan: ScannedRows) -> Html | None:
    labels = scan.columns.get("label")
    notes = [f"From {_coverage(split, scan)}."]
    unlabelled = 0
    if "class_counts" in split.labels:
        counts = dict(enumerate(split.labels["class_counts"]))
        unlabelled = split.labels.get("unlabelled", 0)
        notes = [f"From all {split.examples:,} rows."]
    elif labels is None:
        return None
    elif labels.ndim == 2:
        counts = dict(enumerate((labels >= 0.5).sum(axis=0).tolist()))
        notes.append("A row counts for each class in which it scores 0.5 or more.")
    else:
        values, occurrences = np.unique(labels, return_counts=True)
        counts = dict.fromkeys(range(len(classes)), 0) | dict(zip(values.tolist(), occurrences.tolist(), strict=True))
        unlabelled = counts.pop(-1, 0)
    if unlabelled:
        notes.append(f"{unlabelled:,} have no label.")
    ranked = sorted(counts.items(), key=lambda item: -item[1])
    if empty := sum(not count for _, count in ranked):
        notes.append(f"Classes with no row: {empty:,} of {len(ranked):,}.")

    curve, named = None, ranked
    if len(ranked) > _NAMED_BARS:
        picked = np.linspace(0, len(ranked) - 1, min(len(ranked), _RANKED_BARS)).round().astype(int)
        curve = charts.columns([ranked[at][1] for at in picked], ["1", f"{len(ranked):,}"], "classes by size", "rows")
        named = ranked[:3] + ranked[-3:]
        notes.insert(0, "The three largest and the three smallest classes are named.")
    bars = [(class_name(classes, label), count) for label, count in named]
    return _panel("Class balance", curve, charts.named_bars(bars, max(counts.values(), default=0)), notes=notes)


def _confidence(split: Split, scan: ScannedRows, pseudo: np.ndarray) -> Html | None:
    figures = split.labels
    notes = []
    plot = None
    if len(pseudo):
        confidence = scan.columns["confidence"][pseudo]
        counts, _ = np.histogram(confidence, np.linspace(0, 1, _CONFIDENCE_BINS + 1).astype(np.float32))
        plot = charts.columns(counts.tolist(), ["0", "0.25", "0.5", "0.75", "1"], "confidence", "rows")
        median = np.median(confidence)
        notes.append(f"{len(pseudo):,} model-labelled in {_coverage(split, scan)}; median confidence {median:.2f}.")
    if scored := figures.get("scored"):
        notes.append(f"The teacher is right on {figures['correct'] / scored:.1%} of {scored:,} known labels.")
        if (kept := figures["kept_scored"]) not in (0, scored):
            notes.append(f"On the {kept:,} kept: {figures['kept_correct'] / kept:.1%}.")
    return _panel("Pseudo-label confidence", plot, notes=notes) if notes else None


def _shuffle(split: Split, scan: ScannedRows, keys: dict[int, str]) -> Html | None:
    """Sources hold their records in about the order of their keys, so that order is the one to be rid of."""
    if len(keys) < 3:
        return None
    positions = np.fromiter(keys, np.int64)
    in_key_order = sorted(range(len(keys)), key=[_natural(key) for key in keys.values()].__getitem__)
    ranks = np.argsort(in_key_order)
    plot = charts.scatter(
        positions / (split.examples - 1),
        ranks / (len(keys) - 1),
        ["0", f"{split.examples - 1:,}"],
        ["first", "last"],
        "stored position",
        "key, sorted",
    )
    notes = [
        f"{len(keys):,} keys: an even cloud is shuffled, and lines are not.",
        f"Correlation {np.corrcoef(positions, ranks)[0, 1]:+.2f}, "
        f"where chance gives up to ±{min(3 / (len(keys) - 1) ** 0.5, 1):.2f}.",
    ]
    labels = scan.columns.get("label")
    beside = np.diff(scan.positions) == 1
    if labels is not None and labels.ndim == 1 and beside.any():
        counts = np.unique(labels, return_counts=True)[1]
        chance = (counts * (counts - 1)).sum() / (len(labels) * (len(labels) - 1))
        same = (labels[1:] == labels[:-1])[beside].mean()
        notes.append(f"{same:.1%} of neighbours share a label; a perfect shuffle averages {chance:.1%}.")
    return _panel("Shuffle quality", plot, notes=notes)


def _natural(key: str) -> str:
    """Sorts 9 before 10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), key)
