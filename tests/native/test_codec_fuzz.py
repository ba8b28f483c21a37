"""Damaged frames of every codec either decode to their column's shape or raise ValueError, and write nowhere else."""

import contextlib
import random

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from prebatch.format import codecs
from prebatch.format.columns import Column
from prebatch.writer.encoders import encoder

ROUNDS = 600
PHOTO = np.array(Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8)).resize((21, 18)))


def damaged(frame):
    rng = random.Random(len(frame))
    for _ in range(ROUNDS):
        data = bytearray(frame)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(min(len(data), rng.choice([16, 200, len(data)])) + 1)  # Headers come first.
            new = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\0" * 4, b"\xff" * 4, b""])
            data[at : at + rng.choice([len(new), len(new), len(new), 1, len(data)])] = new
        yield memoryview(bytes(data))


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(codecs, "MAX_ROW_BYTES", 1 << 20)  # A frame may claim anything up to it, which takes time.


@pytest.mark.parametrize("codec", ["blocks", "jpeg", "zstd", "lz4"])
def test_rows_of_one_shape(codec):
    decode = codecs.row_decoder(encoder(codec).column(Column("uint8", PHOTO.shape)))
    rows, refused = np.full((3, *PHOTO.shape), 7, np.uint8), 0
    for frame in damaged(encoder(codec).encode(PHOTO)):
        try:
            decode(frame, rows[1])
        except ValueError:
            refused += 1
    assert (rows[::2] == 7).all() and ROUNDS / 10 < refused < ROUNDS


@pytest.mark.parametrize(
    "frame", [encoder("original").encode(PHOTO), simplejpeg.encode_jpeg(PHOTO)], ids=["raw", "jpeg"]
)
def test_photos_at_their_own_size(frame):
    photos = []
    for one in damaged(frame):
        with contextlib.suppress(ValueError):
            photos.append(codecs.decode_original(one))
    assert photos and all(photo.dtype == np.uint8 and photo.size and photo.shape[2:] == (3,) for photo in photos)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_a_frame_that_holds_less_than_it_claims_is_refused(codec):
    decode = codecs.value_decoder(Column("bytes", (), codec))
    frame = encoder(codec).encode(b"abc" * 50)
    with pytest.raises(ValueError):
        decode(codecs.LENGTH.pack(4000) + frame[codecs.LENGTH.size :])
    for one in damaged(frame):
        with contextlib.suppress(ValueError):
            assert len(decode(one)) == codecs.LENGTH.unpack_from(one)[0]
