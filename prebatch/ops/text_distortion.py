"""seq_flow_lite's random misspellings.

The original carries one generator and one remembered character from text to text, so its output depends on
all that it saw before. Here a text's misspellings depend on its own seed alone, and follow the same odds.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebatch.format.order import draw
from prebatch.ops.text_tokens import places

_END = "\n"  # No token holds one.
_DELETE_BELOW, _MOVE_BELOW = 0.33, 0.66
_DRAWS_PER_TOKEN = 5


def uniform(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    return (draw(0, seeds + counters.astype(np.uint64)) >> 11) * 2.0**-53


def distort(tokens: pa.Array, counts: np.ndarray, probability: float, seeds: np.ndarray) -> pa.Array:
    """Deletes, moves or inserts one UTF-16 unit in each chosen token. Each text has a uint64 seed."""
    if not len(tokens):
        return tokens
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(tokens)], tokens), _END)[0].as_py() + _END
    units = np.frombuffer(joined.encode("utf-16-le"), "<u2")
    ends = np.flatnonzero(units == ord(_END))
    lengths = np.diff(ends, prepend=-1) - 1
    rows, place = places(counts)
    counters = 1 + _DRAWS_PER_TOKEN * place  # Draw 0 places the window.
    chosen = np.flatnonzero((uniform(seeds[rows], counters) < probability) & (lengths > 0))
    kind, where, whither, which = (uniform(seeds[rows[chosen]], counters[chosen] + n) for n in range(1, 5))
    length, row = lengths[chosen], rows[chosen]
    start = ends[chosen] - length
    at = start + (where * length).astype(np.int64)

    inserts = kind >= _MOVE_BELOW
    moves = ~inserts & (kind >= _DELETE_BELOW) & (length > 2)
    removes = moves | (kind < _DELETE_BELOW)

    # What goes in is the unit last taken out of this text or, before there is one, any of its units.
    letters = np.flatnonzero(units != ord(_END))
    sizes = np.bincount(rows, lengths, len(counts)).astype(np.int64)
    any_unit = letters[(np.cumsum(sizes) - sizes)[row] + (which * sizes[row]).astype(np.int64)]
    last = np.maximum.accumulate(np.where(removes, np.arange(len(chosen)), -1))
    remembered = units[np.where((last >= 0) & (row[last] == row), at[last], any_unit)]

    target = start + (whither * (length - 1)).astype(np.int64)
    target = np.where(moves, target + (target >= at), at)[moves | inserts]
    kept = np.ones(len(units), bool)
    kept[at[removes]] = False
    units = np.insert(units, target, remembered[moves | inserts])[np.insert(kept, target, True)]
    text = units[:-1].tobytes().decode("utf-16-le", "replace")  # An emoji may have been cut in two.
    return pc.split_pattern(pa.array([text]), _END).flatten()
