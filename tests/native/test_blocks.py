"""The `blocks` codec: against its written specification, and the same bits in every way that it runs."""

import hashlib
import itertools

import numpy as np
import pytest
from PIL import Image

from prebatch.format import blocks


def shapes(count):
    sides = np.random.default_rng(0).integers(1, 80, (count, 2)).tolist()
    return [(1, 1, 3), (1, 1, 1), (8, 32, 3), *((*size, 1 if at % 4 == 0 else 3) for at, size in enumerate(sides))]


def picture(shape, kind):
    rng = np.random.default_rng(shape)
    noise = rng.integers(0, 256, shape, np.uint8)
    ramp = np.indices(shape).T @ rng.integers(-3, 4, 3)
    return [noise, noise // 128 * 255, (ramp.T + noise % 9).astype(np.uint8), noise % 3 + 252][kind % 4]


def as_specified(frame, height, width, channels):
    """docs/building/codecs.md, one pixel at a time and in real numbers."""
    rows, columns, data, planes = -(-height // 8) * 8, -(-width // 8) * 8, iter(frame), []
    for number in range(channels):
        plane = np.zeros((rows // 2, columns // 2) if number else (rows, columns), np.float32)
        for top, left in itertools.product(*(range(0, side, 4) for side in plane.shape)):
            low, high = (int.from_bytes([next(data)], signed=number > 0) for _ in range(2))
            levels = int.from_bytes(itertools.islice(data, 6), "little")
            for i in range(16):
                plane[top + i // 4, left + i % 4] = round(low + (high - low) * (levels >> 3 * i & 7) / 7)
        planes.append(np.asarray(Image.fromarray(plane).resize((columns, rows), Image.Resampling.BILINEAR)))
    assert next(data, None) is None
    if channels == 3:
        y, cb, cr = planes
        planes = [y + 1.402 * cr, y - 0.344 * cb - 0.714 * cr, y + 1.772 * cb]
    return np.stack(planes, -1).clip(0, 255)[:height, :width]


def test_any_bytes_decode_as_specified(each_way):
    for shape in shapes(8):
        frame = np.random.default_rng(shape).integers(0, 256, blocks.frame_bytes(shape), np.uint8)
        np.testing.assert_allclose(blocks.decode(frame, shape), as_specified(frame.tobytes(), *shape), atol=1.1)
        assert not blocks.decode(0 * frame, shape).any()


@pytest.mark.slow
def test_the_kernels_give_numpys_bits(kernels, monkeypatch):
    def results():
        for kind, shape in enumerate(shapes(120)):
            image = picture(shape, kind // 3)
            frames = np.random.default_rng(kind).integers(0, 256, (2, 2, blocks.frame_bytes(shape)), np.uint8)
            yield blocks.encode(image), blocks.encode(image[::-1, ::2]), blocks.decode(frames[:, ::-1], shape).tobytes()

    compiled = list(results())
    monkeypatch.setenv("PREBATCH_NATIVE", "0")
    assert compiled == list(results())


def test_a_large_photo_decodes_alike_at_any_address(kernels, monkeypatch):
    shape = (150, 160, 3)
    frame = np.random.default_rng(0).integers(0, 256, blocks.frame_bytes(shape), np.uint8)
    memory = np.empty(np.prod(shape) + 32, np.uint8)
    decoded = {blocks.decode(frame, shape, memory[at : at - 32].reshape(shape)).tobytes() for at in range(32)}
    monkeypatch.setenv("PREBATCH_NATIVE", "0")
    assert decoded == {blocks.decode(frame, shape).tobytes()}


def test_built_rows_are_the_same_on_every_machine(each_way):
    image = (np.arange(37 * 53 * 3) ** 2 // 97 % 256).astype(np.uint8).reshape(37, 53, 3)
    assert hashlib.sha256(blocks.encode(image)).hexdigest()[:16] == "8acee69614e8028a"


def test_flat_greys_are_exact_and_a_smooth_photo_is_close(each_way):
    greys = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(4, 0).repeat(4, 1).repeat(3, 2)
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    photo = np.asarray(coarse.resize((256, 256), Image.Resampling.BICUBIC))
    assert len(blocks.encode(photo)) == 48 << 10
    for image, most in ((greys, 0), (photo, 255**2 / 10**3.75)):
        decoded = blocks.decode(np.frombuffer(blocks.encode(image), np.uint8), image.shape)
        assert np.mean((decoded - image.astype(float)) ** 2) <= most


@pytest.mark.slow
def test_jit_gives_the_hosts_bits():
    import jax

    for shape in [(19, 42, 3), (5, 9, 1)]:
        frames = np.random.default_rng(0).integers(0, 256, (2, 3, blocks.frame_bytes(shape)), np.uint8)
        on_device = jax.jit(blocks.decode, static_argnums=1)(frames, shape)
        np.testing.assert_array_equal(on_device, blocks.decode(frames, shape), strict=True)


def test_the_kernels_refuse_sizes_that_do_not_agree(kernels):
    frame, image = bytearray(48), bytearray(8 * 8 * 3)
    kernels.decode_blocks(frame, image, 1, 8, 8, 3)
    wrong = [(2, 8, 8, 3), (-1, 8, 8, 3), (2**62, 8, 8, 3), (1, 9, 8, 3), (1, 7, 8, 3), (1, -8, -8, 3), (1, 8, 8, 1)]
    for sizes in [*wrong, (1, 8, 12, 2), (1, 0, 8, 3), (1, 2**31 - 1, 2**31 - 1, 3)]:
        with pytest.raises(ValueError, match="size"):
            kernels.decode_blocks(frame, image, *sizes)
        with pytest.raises(ValueError, match="size"):
            kernels.encode_blocks(image, frame, *sizes)
