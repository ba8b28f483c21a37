"""The entries by which near rows are found, and the rule for which of two gives way.

A *candidate* is a row with its key and signature. A *match* says that a candidate is near to its *keeper*, a row that
may take its place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebatch.writer import fetching, pieces, pointers
from prebatch.writer.pointers import HASHES, POINTER
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging
from transforms.signatures import SIGNATURE_BYTES

# Both are by row.
CANDIDATES = Stream("candidates")
MATCHES = Stream("matches")

ROW = np.dtype(HASHES)  # Names a row, in all splits at once.
# It points at its key. `hash` and `check` say where it is sent: to its own row, or to one of its bands.
CANDIDATE = np.dtype(
    [
        *POINTER.descr,
        *[(name, "<u8") for name in ("row_hash", "row_check", "split", "label_digest")],
        ("tokens", "<u4"),
        ("is_training", "?"),
        ("is_new", "?"),  # Otherwise it is stored, and has the empty key.
        ("signature", "u1", (SIGNATURE_BYTES,)),
    ]
)
# It points at the keeper's key. `hash` and `check` name one of the two rows, and the `other` fields the other.
MATCH = np.dtype(
    [
        *POINTER.descr,
        *[(name, "<u8") for name in ("other_hash", "other_check", "keeper_split", "keeper_label_digest")],
        ("difference", "<u2"),
        ("is_leak", "?"),  # Whether the keeper is an evaluation row, and the candidate a training row.
    ]
)

_KEY_OFFSET_BYTES = 4


class Keyed(NamedTuple):
    """Candidates with their keys."""

    entries: np.ndarray
    keys: pa.Array

    @classmethod
    def fetched(cls, staging: Staging, entries: np.ndarray) -> "Keyed":
        batches = fetching.rows_of(staging, entries, pieces.KEYS)
        return cls(entries, pa.concat_arrays([pa.array([], pa.string()), *(batch["key"] for batch, _ in batches)]))

    def take(self, places: np.ndarray) -> "Keyed":
        return Keyed(self.entries.take(places), self.keys.take(places))

    def plus(self, other: "Keyed") -> "Keyed":
        return Keyed(pointers.joined([self.entries, other.entries]), pa.concat_arrays([self.keys, other.keys]))

    def ranking(self, leading: Sequence[str]) -> np.ndarray:
        """The places by those fields, and then with each row ahead of those that give way to it."""
        columns = {name: self.entries[name] for name in (*leading, "is_new")}
        columns |= {"key": self.keys, "row_hash": self.entries["row_hash"], "row_check": self.entries["row_check"]}
        return pc.sort_indices(pa.table(columns), [(name, "ascending") for name in columns]).to_numpy().astype(np.intp)

    def write(self, writer: pieces.PieceWriter, stream: Stream) -> None:
        self.entries["size"] = pc.binary_length(self.keys).to_numpy() + _KEY_OFFSET_BYTES
        writer.add_rows(stream, pa.record_batch([self.keys], pieces.KEYS), self.entries)


def code_of(split: str) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(split.encode()))


def rows_of_keys(hashes: np.ndarray, split: str) -> np.ndarray:
    """Rows' names from their keys' hashes, or the other way round. Two splits may have the same key."""
    rows = np.zeros(len(hashes), ROW)
    rows["hash"] = hashes["hash"]
    rows["check"] = hashes["check"] ^ code_of(split)
    return rows


def rows_of(candidates: np.ndarray) -> np.ndarray:
    rows = np.zeros(len(candidates), ROW)
    rows["hash"] = candidates["row_hash"]
    rows["check"] = candidates["row_check"]
    return rows


def candidates_of(rows: np.ndarray, signatures: np.ndarray, split: str, is_training: bool) -> np.ndarray:
    """For new rows of one split, given their names."""
    made = pointers.narrowed(rows, CANDIDATE)
    made["row_hash"] = rows["hash"]
    made["row_check"] = rows["check"]
    made["signature"] = signatures
    made["split"] = code_of(split)
    made["is_training"] = is_training
    made["is_new"] = True
    return made


def gives_way(ours: np.ndarray, theirs: np.ndarray, are_behind: np.ndarray | bool = True) -> np.ndarray:
    """Whether each candidate of `ours` would give way to that of `theirs`, if they were near.

    Within a split, a new row gives way to those that it is ranked behind. A training row gives way to any evaluation
    row, unless both were compared when they were stored.
    """
    is_copy = (ours["split"] == theirs["split"]) & ours["is_new"] & are_behind
    return is_copy | (ours["is_training"] & ~theirs["is_training"] & (ours["is_new"] | theirs["is_new"]))


def matches_of(candidates: np.ndarray, keepers: np.ndarray, differences: np.ndarray | int) -> np.ndarray:
    """Sent to the candidates' rows."""
    made = np.zeros(len(candidates), MATCH)
    for name in ("file", "offset", "length", "row"):
        made[name] = keepers[name]
    made["hash"] = candidates["row_hash"]
    made["check"] = candidates["row_check"]
    made["other_hash"] = keepers["row_hash"]
    made["other_check"] = keepers["row_check"]
    made["keeper_split"] = keepers["split"]
    made["keeper_label_digest"] = keepers["label_digest"]
    made["difference"] = differences
    made["is_leak"] = candidates["split"] != keepers["split"]
    return made


def turned(matches: np.ndarray) -> np.ndarray:
    """Sent to the other of the two rows."""
    made = matches.copy()
    for name in ("hash", "check"):
        made[name], made[f"other_{name}"] = matches[f"other_{name}"], matches[name]
    return made


def is_among(entries: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which `entries` have the `hash` and `check` of one of `others`."""
    others = pointers.in_order(pointers.narrowed(others, ROW))
    is_known = np.zeros(len(entries), bool)
    is_known[pointers.find(others[~pointers.repeats(others)], entries)[1]] = True
    return is_known
