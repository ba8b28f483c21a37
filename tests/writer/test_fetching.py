import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from prebatch.writer import fetching, joins, pieces, pointers, rows, runs
from prebatch.writer.accounts import Staged
from prebatch.writer.runs import ROWS, Run, Section, Stream
from prebatch.writer.staging import Staging


@pytest.mark.parametrize("one_in", [1, 20, 300])
def test_memory_stays_near_a_window_however_few_rows_of_a_block_are_wanted(tmp_path, monkeypatch, one_in):
    monkeypatch.setattr(fetching, "LOCAL_WINDOW_BYTES", 1 << 20)
    keys = [f"row-{n}" for n in range(20_000)]
    batch = rows.from_table(pa.table({"key": keys, "text": [key.ljust(1000) for key in keys]}))
    staging = Staging(str(tmp_path))
    (staged,) = pieces.staged(staging, [("train", batch)], 0)
    (run,) = staged.runs[Stream(ROWS, "train")]
    wanted = runs.read(staging, Section.of(run, 0, run.entries))[::one_in]
    tracemalloc.start()
    got = fetching.keys_of(staging, wanted, batch.schema)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(pointers.hashed(got, 0, pointers.POINTER)["hash"], wanted["hash"])
    assert peak < 6 << 20  # The blocks take 20 MB.


def test_one_long_section_is_cut_into_groups():
    sections = [Section(1, 0, 100, pointers.POINTER, 3, 28), Section(2, 0, 100, pointers.POINTER, 0, 7)]
    groups = [[(one.file, one.start, one.stop) for one in group] for group in runs.in_groups(sections, 10)]
    assert groups == [[(1, 3, 13)], [(1, 13, 23)], [(1, 23, 28), (2, 0, 5)], [(2, 5, 7)]]


def test_wide_entries_make_more_buckets():
    def count(width):
        run = Run(1, 0, joins.BUCKET_ENTRIES, np.dtype([("all", "u1", (width,))]), np.zeros(1, np.uint64), 0)
        return joins.bucket_count(Staged({Stream(ROWS): [run]}), [Stream(ROWS)])

    assert [count(16), count(64), count(176)] == [1, 1, 8]
