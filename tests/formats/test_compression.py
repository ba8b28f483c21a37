import bz2
import gzip
import lzma
import struct
import tracemalloc

import numpy as np
import pytest
import zstandard

from beam_jobs.formats import archives
from beam_jobs.formats.compression import open_stream
from prebatch.errors import InputError
from tests import photos


def zstd(data, level=3):
    return zstandard.ZstdCompressor(level, write_checksum=True).compress(data)


PACKERS = {
    "gz": lambda data, level=6: gzip.compress(data, level),
    "bz2": lambda data, level=9: bz2.compress(data, level),
    "xz": lambda data, level=0: lzma.compress(data, preset=level),
    "zst": zstd,
}
LEVELS = {"gz": (0, 1, 9), "bz2": range(1, 10), "xz": (0, 6), "zst": (-5, 1, 19, 22)}
TEXT = b"".join(b"line %d\n" % number for number in range(3000))


def read(path, size=-1):
    with open_stream(str(path)) as stream:
        return b"".join(iter(lambda: stream.read(size), b""))


@pytest.mark.parametrize(("suffix", "level"), [(suffix, level) for suffix in LEVELS for level in LEVELS[suffix]])
def test_every_level_is_told_from_its_bytes(tmp_path, suffix, level):
    (tmp_path / "data").write_bytes(PACKERS[suffix](TEXT, level))
    assert read(tmp_path / "data") == TEXT


@pytest.mark.parametrize("suffix", PACKERS)
def test_joined_streams_of_any_size(tmp_path, suffix):
    rng = np.random.default_rng(0)
    parts = [b"", rng.bytes(300_000), bytes(256 << 10), b"", TEXT, bytes(1_000_000), b"x"]
    (tmp_path / "data").write_bytes(b"".join(map(PACKERS[suffix], parts)) + bytes(8))
    for size in (-1, 999, 256 << 10):
        assert read(tmp_path / "data", size) == b"".join(parts)


@pytest.mark.parametrize("suffix", PACKERS)
def test_every_cut_and_a_damaged_second_stream_are_errors(tmp_path, suffix):
    path, first = tmp_path / f"data.{suffix}", PACKERS[suffix](b"one line\n" * 9)
    for length in set(range(2 * len(first))) - {len(first)}:
        path.write_bytes((first + first)[:length])
        with pytest.raises(InputError, match="cut short"):
            read(path)
    path.write_bytes(first + b"?" + first[1:])
    with pytest.raises(InputError, match="damaged"):
        read(path)


def test_zstd_with_a_leading_skippable_frame_and_a_long_window(tmp_path):
    settings = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    skippable = struct.pack("<III", 0x184D2A50, 4, 0)
    (tmp_path / "data").write_bytes(skippable + packer.compress(TEXT) + packer.flush())
    assert read(tmp_path / "data") == TEXT


def test_zstd_memory_does_not_follow_the_ratio(tmp_path):
    packer = zstandard.ZstdCompressor(1).compressobj()
    (tmp_path / "data").write_bytes(b"".join(packer.compress(bytes(1 << 20)) for _ in range(400)) + packer.flush())
    tracemalloc.start()
    with open_stream(str(tmp_path / "data")) as stream:
        total = sum(map(len, iter(lambda: stream.read(1 << 20), b"")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, peak < 150 << 20) == (400 << 20, True)


@pytest.mark.parametrize("suffix", PACKERS)
def test_tars(tmp_path, suffix):
    files = {"x^2.txt": TEXT, "b/c.txt": b"c"}
    for name, data in {f"a.tar.{suffix}": PACKERS[suffix](photos.tar(files), 1), "a.tar": photos.tar(files)}.items():
        (tmp_path / name).write_bytes(data)
        assert archives.is_tar(name)
        assert {name: content.read() for name, content in archives.entries(str(tmp_path / name))} == files
