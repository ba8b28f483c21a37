"""A dataset whose photos are stored as `blocks`. tests/native has the codec's own tests."""

import numpy as np
import pyarrow as pa
import pytest

import prebatch
from prebatch import Column
from prebatch.format import index
from prebatch.writer.encoders import encoder
from tests.coded import write_coded
from tests.format.test_codecs import photo
from tests.native.ways import each_way  # noqa: F401


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize(("shape", "frame_bytes"), [((80, 96, 3), 5760), ((77, 91, 3), 5760), ((77, 91, 1), 3840)])
def test_batches_hold_each_rows_own_pixels(tmp_path, shape, frame_bytes):
    photos = np.stack([photo(seed, *shape[:2])[..., : shape[2]] for seed in range(11)])
    root = write_coded(tmp_path, [{"image": one, "label": at} for at, one in enumerate(photos)], {"image": "blocks"})
    ds = prebatch.open(root)
    assert ds.spec["image"] == Column("uint8", shape, "blocks")
    assert pa.ipc.open_file(next(tmp_path.rglob("*.arrow"))).schema.field("image").type == pa.binary(frame_bytes)
    batch = next(ds.train(8))
    assert batch["image"].dtype == np.uint8
    assert np.mean((batch["image"] - photos[batch["label"]].astype(float)) ** 2) < 3
    *_, last = ds.eval(8)
    assert last["image"].any(axis=(1, 2, 3)).tolist() == last["_mask"].tolist()


def test_the_index_is_laid_out_as_older_readers_expect_of_an_unknown_codec():
    """Otherwise they would call the dataset damaged before they came to name the codec."""
    known, unknown = ({"image": Column("uint8", (8, 8, 3), codec)} for codec in ("blocks", "later"))
    assert index.entry_type(known) == index.entry_type(unknown)


@pytest.mark.parametrize(
    "column",
    [Column("uint8", (8, 8)), Column("uint8", (8, 8, 4)), Column("float32", (8, 8, 3)), Column("uint8", (0, 8, 3))],
    ids=str,
)
def test_what_is_not_a_photo_is_refused(column):
    with pytest.raises(prebatch.UsageError, match="blocks codec is lossy and takes uint8"):
        encoder("blocks").column(column)
    with pytest.raises(ValueError, match="not possible"):  # As when a manifest claims it.
        Column(column.dtype, column.shape, "blocks")
