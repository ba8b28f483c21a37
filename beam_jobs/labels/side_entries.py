"""What is known about rows from elsewhere, such as predictions, as entries that are sorted by the hash of a key."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from beam_jobs.labels.joining import LISTED
from prebatch.writer import pieces, pointers
from prebatch.writer.census import Staged
from prebatch.writer.runs import Stream
from prebatch.writer.staging import Staging


def listed(keys: Sequence[str], seed: int) -> Iterator[np.ndarray]:
    for start in range(0, len(keys), pieces.PIECE_ENTRIES):
        entries = pointers.hashed(keys[start : start + pieces.PIECE_ENTRIES], seed, LISTED)
        entries["line"] = start + np.arange(len(entries))
        yield entries


def stage_entries(staging: Staging, stream: Stream, arrays: Iterable[np.ndarray]) -> Staged:
    def written() -> Iterator[Staged]:
        remaining = iter(arrays)
        for first in remaining:
            with pieces.PieceWriter(staging) as writer:
                for entries in itertools.chain([first], remaining):
                    writer.add_entries(stream, entries)
                    if writer.is_full:
                        break
                yield writer.finish()

    return Staged().plus(written())
