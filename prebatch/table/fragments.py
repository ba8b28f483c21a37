"""A fragment is a document, or the part of one that a packed row holds. Rows are taken apart into these.

A batch of fragments has `key`, `OFFSET`, `TOKENS` and, for conversations, `LOSS_MASK`. The last two hold bytes, since
Arrow copies those in one go, and a list item by item.
"""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.format.columns import Spec, edges_of
from prebatch.table import contents

OFFSET = "_offset"  # The token of its document at which a fragment starts.
TOKENS, LOSS_MASK = "_tokens", "_loss_mask"
CARRIED = {TOKENS: "tokens", LOSS_MASK: "loss_mask"}  # Each with the column of a packed row that it goes into.
LENGTH, CHECKSUM = "document_length", "document_checksum"  # Stored for each document, in place of those.

DOCUMENT_KEYS, DOCUMENT_OFFSETS, SEGMENT_IDS = "document_keys", "document_offsets", "segment_ids"
ROW_COLUMNS = "key", DOCUMENT_KEYS, DOCUMENT_OFFSETS, SEGMENT_IDS, *CARRIED.values()


def columns_to_read(row_columns: Spec) -> list[str]:
    """Those that `of_rows` needs."""
    return [name for name in ROW_COLUMNS if name in row_columns and name != "key"]


def of_rows(rows: Mapping[str, np.ndarray]) -> tuple[pa.RecordBatch, np.ndarray]:
    """The fragments of a batch of packed rows, in order, and how many each row has."""
    keys, counts = keys_in(rows[DOCUMENT_KEYS])
    ids = rows[SEGMENT_IDS].reshape(-1)
    width = rows[SEGMENT_IDS].shape[1]
    is_start = np.empty(len(ids), bool)
    np.not_equal(ids[1:], ids[:-1], out=is_start[1:])
    is_start[::width] = True
    starts = np.flatnonzero(is_start)
    sizes = np.diff(starts, append=len(ids))
    not_padding = np.flatnonzero(ids[starts])
    columns = {"key": keys, OFFSET: pa.array(np.concatenate(list(rows[DOCUMENT_OFFSETS])))}
    for name, row_column in CARRIED.items():
        if row_column in rows:
            columns[name] = as_bytes(rows[row_column].reshape(-1), sizes).take(not_padding)
    return pa.record_batch(columns), counts


def keys_in(document_keys: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The keys in some rows' `document_keys`, end to end, and how many each row has."""
    texts = pa.array(document_keys, pa.string())
    if pc.match_substring(texts, "\\").true_count:
        lists = pa.array(map(json.loads, document_keys), pa.list_(pa.string()), size=len(texts))
    else:
        lists = pc.split_pattern(pc.binary_slice(texts.cast(pa.binary()), 2, -2), '","')
    return lists.flatten().cast(pa.string()), lists.value_lengths().to_numpy()


def as_document_keys(keys: pa.Array, counts: np.ndarray) -> pa.Array:
    """The inverse of `keys_in`."""
    if pc.match_substring_regex(keys, r'["\\\x00-\x1f]').true_count:
        keys = pa.array([json.dumps(key, ensure_ascii=False)[1:-1] for key in keys.to_pylist()], pa.string())
    return pc.binary_join_element_wise('["', pc.binary_join(as_lists(keys, counts), '","'), '"]', "")


def rejoined(fragments: pa.RecordBatch, dtype: np.dtype, *, across_gaps: bool) -> pa.RecordBatch:
    """Makes one of a document's fragments that follow one another. Documents keep the order in which they appear."""
    owners = fragments["key"].dictionary_encode().indices.to_numpy()
    offsets = fragments[OFFSET].to_numpy()
    order = np.lexsort((offsets, owners))
    fragments = fragments.take(order)
    owners = owners[order]
    offsets = offsets[order]
    sizes = lengths(fragments, dtype)
    goes_on = owners[1:] == owners[:-1]
    if not across_gaps:
        goes_on &= offsets[1:] == (offsets + sizes)[:-1]
    firsts = np.flatnonzero(np.append(True, ~goes_on))
    columns = {name: fragments[name].take(firsts) for name in ("key", OFFSET)}
    for name, kind in carried_types(fragments, dtype).items():
        columns[name] = as_bytes(from_bytes(fragments[name], kind), np.add.reduceat(sizes, firsts))
    return pa.record_batch(columns)


def described(carried: Mapping[str, pa.Array], dtype: np.dtype) -> dict[str, pa.Array]:
    """`LENGTH` and `CHECKSUM`, from the columns that carry whole documents."""
    documents = pa.record_batch(dict(carried))
    return {LENGTH: pa.array(lengths(documents, dtype), pa.int32()), CHECKSUM: pa.array(contents.of_rows(documents))}


def lengths(fragments: pa.RecordBatch, dtype: np.dtype) -> np.ndarray:
    """In tokens of the type `dtype`."""
    return pc.binary_length(fragments[TOKENS]).to_numpy().astype(np.int64) // dtype.itemsize


def loss_tokens(fragments: pa.RecordBatch) -> int:
    has_mask = LOSS_MASK in fragments.schema.names
    return int(np.count_nonzero(from_bytes(fragments[LOSS_MASK], np.dtype(bool)))) if has_mask else 0


def carried_types(fragments: pa.RecordBatch, dtype: np.dtype) -> dict[str, np.dtype]:
    types = {TOKENS: dtype, LOSS_MASK: np.dtype(bool)}
    return {name: kind for name, kind in types.items() if name in fragments.schema.names}


def as_bytes(values: np.ndarray, counts: np.ndarray) -> pa.Array:
    offsets = pa.array(edges_of(counts) * values.itemsize, pa.int32())
    return pa.Array.from_buffers(pa.binary(), len(counts), [None, offsets.buffers()[1], pa.py_buffer(values)])


def from_bytes(values: pa.Array, dtype: np.dtype) -> np.ndarray:
    _, offsets, data = values.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[values.offset, values.offset + len(values)]]
    return np.frombuffer(data[start:stop], dtype)


def as_lists(values: pa.Array | np.ndarray, counts: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(edges_of(counts), pa.int32()), values)
