"""Keys for records that have no name of their own."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def numbered_keys(prefix: str, first: int, count: int) -> pa.Array:
    """`prefix:first`, `prefix:first+1` and so on."""
    numbers = pa.array(np.arange(first, first + count)).cast(pa.string())
    return pc.binary_replace_slice(numbers, 0, 0, f"{prefix}:")
