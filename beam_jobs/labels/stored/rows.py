"""What a row set keeps for the label rules: true labels, predictions, and two marks."""

from collections.abc import Iterator

import numpy as np

from beam_jobs.labels import deciding
from beam_jobs.labels.stored.rules import LabelRules
from prebatch.table.commit import Change
from prebatch.table.files import placed
from prebatch.table.state import Purpose, RowSet
from prebatch.writer import pointers
from prebatch.writer.pointers import NO_LABEL

TRUTH = "true labels"  # A side array.
UNLISTED = "unlisted"  # A mark: the `labelled` list leaves the row out.
CORRECTED = "corrected"  # A mark: `annotate` gave the row its label, which no prediction replaces.

TRUE_LABEL = np.dtype([("label", "<i8")])
_PREDICTIONS = "predictions of "


def predictions_name(teacher: str) -> str:
    """Of the side array."""
    return _PREDICTIONS + teacher


def teachers_of(row_set: RowSet) -> list[str]:
    """Those whose predictions it keeps."""
    return [name.removeprefix(_PREDICTIONS) for name in row_set.arrays if name.startswith(_PREDICTIONS)]


def training(change: Change) -> list[RowSet]:
    return [row_set for row_set in change.state.row_sets if row_set.purpose == Purpose.TRAINING]


def of(change: Change, row_set: RowSet, rules: LabelRules) -> Iterator[np.ndarray]:
    """Every stored row with its true label and its prediction, as `deciding` takes them."""
    files = change.files
    dtype = np.dtype([*pointers.HASHES, *TRUE_LABEL.descr, *deciding.fields(rules.pseudo), ("place", "<i8")])
    is_labelled = ~files.bits(row_set, row_set.marks.get(UNLISTED)) & (rules.has_twins or not rules.pseudo)
    if not rules.labelled:
        is_labelled |= files.bits(row_set, row_set.marks.get(CORRECTED))
    arrays = [row_set.arrays[name] for name in (TRUTH, predictions_name(rules.teacher)) if name in row_set.arrays]
    for (places, hashes), *others in zip(files.hashes(row_set), *map(files.chunks, arrays), strict=True):
        rows = pointers.narrowed(hashes, dtype)
        rows["label"] = NO_LABEL
        rows["prediction"] = NO_LABEL
        rows["confidence"] = np.nan
        for _, known in others:
            for name in known.dtype.names or ():
                rows[name] = known[name]
        rows["place"] = np.arange(places.start, places.stop)
        rows["is_labelled"] = is_labelled[places]
        yield rows


def read_truth(change: Change, row_set: RowSet) -> None:
    """Makes the side array from the label column. Where that has predictions, the true label is unknown."""
    names = ["label", "is_pseudo"] if "is_pseudo" in row_set.baked else ["label"]

    def chunks() -> Iterator[np.ndarray]:
        for _, batch in change.files.reader(row_set.segment).scan_numpy(names):
            labels = batch["label"].astype(np.int64)
            labels[batch.get("is_pseudo", np.zeros(len(labels), bool))] = NO_LABEL
            yield labels.view(TRUE_LABEL)

    row_set.arrays.pop(TRUTH, None)
    if deciding.has_class_numbers(row_set.own_columns):
        row_set.arrays[TRUTH] = change.files.write_array("labels", TRUE_LABEL, chunks())


def read_baked(change: Change, row_set: RowSet, rules: LabelRules) -> None:
    """Recovers the list's marks and the predictions from the columns that a build's rules gave."""
    files, pseudo = change.files, rules.pseudo
    if row_set.purpose != Purpose.TRAINING or TRUTH not in row_set.arrays:
        return
    if rules.labelled:  # So that a label which `annotate` supplies stays hidden.
        has_none = np.concatenate([chunk["label"] == NO_LABEL for _, chunk in files.chunks(row_set.arrays[TRUTH])])
        files.set_bits(row_set.marks, UNLISTED, has_none)
    if not pseudo:
        return
    dtype = np.dtype(deciding.predicted_fields(pseudo))

    def predictions() -> Iterator[np.ndarray]:
        for _, batch in files.reader(row_set.segment).scan_numpy(deciding.columns(pseudo)):
            entries = np.zeros(len(batch["label"]), dtype)
            for name, *_ in deciding.soft_fields(pseudo):
                entries[name] = batch[name]
            entries["prediction"] = np.where(batch["is_pseudo"], batch["label"], NO_LABEL)
            entries["confidence"] = np.where(batch["is_pseudo"], batch["confidence"], np.nan)
            yield entries

    chunks = (chunk for _, chunk in placed(predictions()))
    row_set.arrays[predictions_name(rules.teacher)] = files.write_array("predictions", dtype, chunks)


def lacks_truth(change: Change, row_set: RowSet) -> bool:
    """Whether a row that is not removed has no true label."""
    if TRUTH not in row_set.arrays:
        return True
    is_kept = ~change.files.removed(row_set)
    chunks = change.files.chunks(row_set.arrays[TRUTH])
    return any((chunk["label"][is_kept[places]] == NO_LABEL).any() for places, chunk in chunks)
