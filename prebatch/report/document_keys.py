"""`prebatch show --key` for packed documents: each one whole, with its columns, whichever rows hold it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.errors import UsageError
from prebatch.reader.dataset import Dataset
from prebatch.reader.splits import SplitReader
from prebatch.table import fragments, unpacking
from prebatch.table.files import HASH_PAIR, HASHES, Files
from prebatch.table.state import State
from prebatch.writer import pointers


class Document(NamedTuple):
    columns: dict[str, Any]  # With `key`, and as `_index` the rows that hold it, from its start to its end.
    tokens: dict[str, np.ndarray]  # `tokens` and, of a conversation, `loss_mask`.


class _StoredDocuments(NamedTuple):
    columns: dict[str, Any]
    hidden_as: str | None


def find(dataset: Dataset, keys: Sequence[str]) -> list[Document] | None:
    """None where no key is a document's, so that they may be those of rows."""
    reader = SplitReader(dataset.root, dataset.manifest, dataset.split)
    wanted = pa.array(keys, pa.string())
    stored = dict(_stored(dataset, keys))
    rows: dict[str, list[int]] = {}
    for listed in unpacking.keys_of(reader):
        places = np.flatnonzero(pc.is_in(listed.keys, wanted).to_numpy(zero_copy_only=False))
        for key, row in zip(listed.keys.take(places).to_pylist(), listed.rows[places].tolist(), strict=True):
            rows.setdefault(key, []).append(row)
    if not (rows or stored):
        return None
    for key in keys:
        if key not in rows:
            why = f"is not shown: it counts as {stored[key].hidden_as}" if key in stored else "is not in it"
            raise UsageError(
                f"The document {key!r:.200} of the split {dataset.split!r} {why}. `prebatch dropped` lists those that "
                "were left out."
            )
    return [_document(reader, key, rows[key], stored[key].columns if key in stored else {}) for key in keys]


def _stored(dataset: Dataset, keys: Sequence[str]) -> Iterator[tuple[str, _StoredDocuments]]:
    """A dataset of an earlier release has no such list."""
    state = State.from_json(dataset.manifest.table)
    files = Files(dataset.root, dataset.manifest, "")
    if not state.packs:
        return
    wanted = pointers.hashed(keys, dataset.manifest.recipe.get("seed", 0), HASH_PAIR)
    for row_set in filter(state.splits[dataset.split].shows, state.stored):
        for rows, hashes in files.chunks(row_set.arrays[HASHES]):
            for place in (pointers.find(hashes, wanted)[0] + rows.start).tolist():
                has_value = (
                    name for name in row_set.columns if not files.bits(row_set, row_set.lacking.get(name))[place]
                )
                batch = files.reader(row_set.segment).take([place], has_value)
                reasons = (reason for reason, bits in files.by_reason(row_set).items() if bits[place])
                columns = {name: values[0] for name, values in batch.items() if name != fragments.CHECKSUM}
                yield columns["key"], _StoredDocuments(columns, next(reasons, None))


def _document(reader: SplitReader, key: str, rows: list[int], columns: dict[str, Any]) -> Document:
    own, places = [], []
    for some, batch, counts in unpacking.fragments_at(reader, np.unique(rows)):
        is_own = pc.equal(batch["key"], key).to_numpy(zero_copy_only=False)
        own.append(batch.filter(is_own))
        places.append(np.repeat(some, counts)[is_own])
    parts = pa.concat_batches(own)
    dtype = np.dtype(reader.spec["tokens"].dtype)
    in_order = np.concatenate(places)[np.argsort(parts[fragments.OFFSET].to_numpy())]
    whole = fragments.rejoined(parts, dtype, across_gaps=True)
    tokens = {
        fragments.CARRIED[name]: fragments.from_bytes(whole[name], kind)
        for name, kind in fragments.carried_types(whole, dtype).items()
    }
    length = np.int64(len(tokens["tokens"]))
    return Document({"key": key, "_index": in_order, fragments.LENGTH: length} | columns, tokens)
