"""Blanks the words of `analysis` that only removed rows and overwritten texts had. No other word's id moves."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from beam_jobs.changes import built_in_columns
from beam_jobs.changes.built_in_columns import TRANSFORM, GraphFolder
from beam_jobs.steps.lineage import ANALYSIS
from prebatch.format.columns import BYTES, STRING, Column
from prebatch.format.splits import Segment
from prebatch.table.commit import Change
from prebatch.table.state import Derivation

_ASSETS = "transform_fn/assets/"
_ASSET_MAP = "transformed_metadata/asset_map"  # Names the files that analysers wrote. Other assets are the user's.
_RECORDS = ".tfrecord.gz"
_FIRST_ID = 2
_LEAST_INTEGER = 1 - 2**63

_BLANK = re.compile(rb"<removed \d+>|-92233720\d{11}")
_INTEGER = re.compile(rb"-?\d+")
_FIGURES = re.compile(rb"-?\d[\d.,e+-]* ")  # Before each word, where an analyser stored counts too.
_PIECE = re.compile(r"\w+")
_SHORT_PIECE = 4  # Characters. Such a piece may be an n-gram, so any word that contains it keeps it.


def blank_unused(change: Change) -> None:
    """Writes the graph's folder anew, if a vocabulary has words that no remaining row has."""
    if TRANSFORM not in change.artifacts:
        return
    folder = GraphFolder.of(change)
    if _ASSET_MAP not in folder.files:
        return
    names = [_ASSETS + name for name in json.loads(folder.read(_ASSET_MAP)).values()]
    words = {name: _VocabularyFile(name, folder.read(name)) for name in names if name in folder.files}
    unused: dict[str, list[int]] = {}
    for text, described in change.attributes.get("vocabularies", {}).items():
        name = described["file"].removeprefix(f"{folder.path}/")
        unused[name] = _unused_in_text(change, text, described["column"], words[name])
    unused |= _unused_by_ids(change, folder, {name: words[name] for name in words if name not in unused})
    unused |= _unused_by_pieces(change, {name: words[name] for name in words if name not in unused})
    rewritten = {name: words[name].blanked(places) for name, places in unused.items() if places}
    if rewritten:
        _replace_folder(change, folder, rewritten)


class _VocabularyFile:
    """One of tf.Transform's files. A word's place in it decides its id."""

    def __init__(self, name: str, data: bytes) -> None:
        self._is_records = name.endswith(_RECORDS)
        lines = built_in_columns.saved_graphs().records_of(data) if self._is_records else data.split(b"\n")[:-1]
        self._figures = [b""] * len(lines)
        self._words = lines
        if all(map(_FIGURES.match, lines)):
            self._words = [line.partition(b" ")[2] for line in lines]
            self._figures = [line.partition(b" ")[0] + b" " for line in lines]
        self.has_integers = all(map(_INTEGER.fullmatch, self._words))
        self.words = {place: word for place, word in enumerate(self._words) if not _BLANK.fullmatch(word)}

    def blanked(self, places: Sequence[int]) -> bytes:
        """TensorFlow refuses an empty or repeated word, and in a table of integers any text."""
        words = list(self._words)
        for place in places:
            words[place] = b"%d" % (_LEAST_INTEGER + place) if self.has_integers else b"<removed %d>" % place
        lines = [figures + word for figures, word in zip(self._figures, words, strict=True)]
        if self._is_records:
            return built_in_columns.saved_graphs().as_records(lines)
        return b"".join(line + b"\n" for line in lines)


def _unused_in_text(change: Change, text: str, ids: str, vocabulary: _VocabularyFile) -> list[int]:
    """For one of `analysis.vocabularies`. The texts are read too, since ids may stop before a text does."""
    missing = {word: place for place, word in _without_ids(change, ids, vocabulary, _FIRST_ID).items()}
    is_lowercase = change.recipe["analysis"]["vocabularies"][text].get("lowercase")
    for texts in _values(change, _remaining(change), text):
        if not missing:
            break
        for value in texts.tolist():
            if not isinstance(value, str):
                continue
            words = (value.lower() if is_lowercase else value).encode().split()
            for word in missing.keys() & words:
                del missing[word]
    return list(missing.values())


def _without_ids(change: Change, column: str, vocabulary: _VocabularyFile, first_id: int) -> dict[int, bytes]:
    """The words whose ids no remaining row has."""
    missing = dict(vocabulary.words)
    for ids in _values(change, _remaining(change), column):
        for place in (np.unique(_flat(ids)).astype(np.int64) - first_id).tolist():
            missing.pop(place, None)
    return missing


def _unused_by_ids(change: Change, folder: GraphFolder, others: Mapping[str, _VocabularyFile]) -> dict[str, list[int]]:
    """For a function's vocabularies whose ids replaced their input: fed its words, the graph counts through them."""
    numbered = []  # Each replaced input, with an output of whole numbers that is made from it alone.
    for derivation in _of_graph(change):
        if len(derivation.lost) == 1 and not derivation.reads:
            for column in derivation.function["gives"]:
                if "int" in column["dtype"]:
                    numbered.append((derivation.lost[0], column["name"]))
    if not (numbered and others):
        return {}
    graph = folder.load()
    unused: dict[str, list[int]] = {}
    for name, vocabulary in others.items():
        places = np.array(list(vocabulary.words))
        words = np.array(list(vocabulary.words.values()), object)
        if len(places) > 1:
            for fed, output in numbered:
                if not (graph.takes_text(fed) or vocabulary.has_integers):
                    continue
                ids = graph.first_numbers(fed, words if graph.takes_text(fed) else words.astype(np.int64), output)
                if ids is not None and len(first_ids := np.unique(ids - places)) == 1:
                    missing = _without_ids(change, output, vocabulary, int(first_ids[0]))
                    unused[name] = [place for place in unused.get(name, missing) if place in missing]
    return unused


def _unused_by_pieces(change: Change, others: Mapping[str, _VocabularyFile]) -> dict[str, list[int]]:
    """A function may cut words in any way. So a word goes if it has a run of letters that only deleted values had."""
    pieces = {
        name: {place: _pieces_of(_as_text(word)) for place, word in vocabulary.words.items()}
        for name, vocabulary in others.items()
    }
    missing: set[str] = set()
    for by_place in pieces.values():
        missing.update(*by_place.values())
    if missing:
        for present in _pieces_in(change, _remaining(change)):
            joined = " ".join(present)
            missing = {piece for piece in missing - present if len(piece) > _SHORT_PIECE or piece not in joined}
            if not missing:
                break
    as_written = [dataclasses.replace(row_set.segment, groups=[]) for row_set in change.state.primary]
    deleted = set()
    if missing:
        deleted = {piece for present in _pieces_in(change, as_written) for piece in missing & present}
    lost = [name for derivation in _of_graph(change) for name in derivation.lost]
    if lost and missing - deleted:
        change.warnings.append(
            f"The preprocessing_fn replaced its input {lost[0]!r}, so it is not known which rows had some words of "
            f"its vocabularies in {change.artifacts[TRANSFORM]}. To be sure that a removed row's are gone, build the "
            "dataset again without that row."
        )
    return {name: [place for place, some in by_place.items() if some & deleted] for name, by_place in pieces.items()}


def _as_text(value: str | bytes | int) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _pieces_of(text: str) -> set[str]:
    return set(_PIECE.findall(text.casefold()))


def _pieces_in(change: Change, segments: Sequence[Segment]) -> Iterator[set[str]]:
    """Of each column of text, and of the graph's other inputs that a vocabulary can be made from."""
    read = {name for derivation in _of_graph(change) for name in derivation.reads}

    def has_words(name: str, column: Column) -> bool:
        is_countable = column.dtype == BYTES or ("int" in column.dtype and len(column.shape) < 2)
        return column.dtype == STRING or (name in read and is_countable)

    names = {name for segment in segments for name, column in segment.all_columns.items() if has_words(name, column)}
    for name in sorted(names):
        for values in _values(change, segments, name):
            yield _pieces_of(" ".join(map(_as_text, set(_flat(values).tolist()))))


def _of_graph(change: Change) -> list[Derivation]:
    return [one for one in change.state.derivations if one.function["location"] == ANALYSIS]


def _remaining(change: Change) -> list[Segment]:
    """Hidden rows are among them."""
    files = change.files
    kept = [(row_set, ~files.removed(row_set)) for row_set in change.state.stored]
    return [files.showing(row_set.segment, rows) for row_set, rows in kept if rows.any()]


def _values(change: Change, segments: Sequence[Segment], column: str) -> Iterator[np.ndarray]:
    for segment in segments:
        if column in segment.all_columns:
            for _, chunk in change.files.reader(segment).scan_numpy([column], joined=True):
                yield chunk[column]


def _flat(rows: np.ndarray) -> np.ndarray:
    are_lists = rows.dtype == object and isinstance(rows[0], np.ndarray)
    return (np.concatenate(rows) if are_lists else rows).ravel()


def _replace_folder(change: Change, folder: GraphFolder, rewritten: Mapping[str, bytes]) -> None:
    """No listed file may change, so the whole folder moves."""
    for name in folder.files:
        change.files.write(f"{TRANSFORM}/{name}", rewritten[name] if name in rewritten else folder.read(name))
    path = f"{change.files.folder}/{TRANSFORM}"
    change.artifacts[TRANSFORM] = path
    for described in change.attributes.get("vocabularies", {}).values():
        name = described["file"].removeprefix(f"{folder.path}/")
        described.setdefault("built_checksum", folder.files[name].checksum)
        described["file"] = f"{path}/{name}"
