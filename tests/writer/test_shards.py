"""A shard is what Arrow's own file writer makes, and its index says where Arrow's own reader finds the values."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pyarrow as pa

from prebatch import Ragged
from prebatch.format.columns import spec_of
from prebatch.writer import rows, shards


@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 3), st.sampled_from([1, 200_000]))
def test_bytes_and_places(tmp_path_factory, counts, length, width):
    def example(n):
        lists = {"list": Ragged(np.arange(n * length)), "none": np.zeros(0, np.int8), "wide": np.full(width, n, "i2")}
        return {"key": str(n), "flag": n % 2 == 0, "text": "é" * n * length, **lists}

    batches = [rows.from_examples([example(n) for n in range(count)], {}) for count in counts]
    path, spec, sink = tmp_path_factory.mktemp("shard") / "one", spec_of(batches[0].schema), pa.BufferOutputStream()
    file, entries = shards.write_shard(str(path), spec, batches)
    with pa.ipc.new_file(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    whole = sink.getvalue()
    assert (path.read_bytes(), file.size) == (whole.to_pybytes(), whole.size)
    for number, entry in enumerate(entries):
        batch, places = pa.ipc.open_file(whole).get_batch(number), []
        for name, column in spec.items():
            own = batch[name].buffers()
            places += [own[-1]] if column.is_fixed_width else [own[1], own[-1]]
        start = whole.address + int(entry["offset"])
        assert entry["buffers"].tolist() == [one.address - start if one and one.size else 0 for one in places]
