import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import prebatch
from beam_jobs.formats import writers
from beam_jobs.sources.images.image_folder import ImageFolder, UnlabelledImages
from beam_jobs.sources.images.imagenet.imagenet import ImageNet
from beam_jobs.sources.records.tfrecord import TFRecord
from prebatch.errors import BadRecordError
from tests.builds import build
from tests.photos import encode, picture, write
from transforms.images import decode_rgb, decode_stored, is_as_decoded

PICTURE = picture(0, 40, 20)
RAMP = np.linspace(0, 1, 256).reshape(4, 64)


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def as_pillow_shows(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(format, orientation):
    data = encode(PICTURE, format, exif=tagged(orientation))
    upright = decode_rgb(data, upright=True)
    assert upright.shape == ((40, 20, 3) if orientation > 4 else (20, 40, 3))
    assert np.array_equal(upright, as_pillow_shows(data))
    assert np.array_equal(decode_rgb(data), as_pillow_shows(encode(PICTURE, format)))
    assert is_as_decoded(upright)
    assert not is_as_decoded(upright[::-1])


def test_orientation_of_masks_cmyk_and_xmp():
    ids = np.arange(6, dtype=np.uint16).reshape(2, 3) * 300
    data = encode(Image.fromarray(ids), "PNG", exif=tagged(6))
    assert np.array_equal(decode_stored(data, upright=True), np.rot90(ids, -1))
    for data in (encode(PICTURE.convert("CMYK"), exif=tagged(8)), encode(PICTURE, xmp=b'<x tiff:Orientation="6"/>')):
        assert np.array_equal(decode_rgb(data, upright=True), as_pillow_shows(data))


@pytest.mark.parametrize(
    ("source", "height"),
    [
        (ImageFolder(), 40),
        (ImageFolder(exif="ignore"), 20),
        (UnlabelledImages(split="train"), 40),
        (ImageNet(), 20),
        (ImageNet(exif="apply"), 40),
        (TFRecord(), 20),
        (TFRecord(exif="apply"), 40),
    ],
)
def test_each_source_has_its_default(tmp_path, source, height):
    data = encode(PICTURE, exif=tagged(6))
    if isinstance(source, TFRecord):
        writers.write_tfrecord(str(tmp_path / "a"), [writers.encode_example({"image": data})], "none")
    else:
        write(tmp_path, {"n01440764/1.jpg": data})
    (record,) = source.read(source.plan(str(tmp_path)).units[0])
    assert len(source.decode(record)["image"]) == height


@pytest.mark.slow
def test_the_original_codec_gives_turned_photos_back_upright(tmp_path):
    files = {f"a/{number}.jpg": encode(PICTURE, exif=tagged(number)) for number in (1, 3, 6)}
    build("image_folder", write(tmp_path / "in", files), tmp_path / "out", preprocess="", codecs={"image": "original"})
    batch = next(iter(prebatch.open(tmp_path / "out", "train").eval(3, columns=["key", "image"])))
    assert sorted(batch["key"]) == list(files)
    for key, image in zip(batch["key"], batch["image"], strict=True):
        assert np.array_equal(image, as_pillow_shows(files[key]))


def with_chunk(png, kind, data, checksum=None):
    chunk = struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum or zlib.crc32(kind + data))
    return png[:33] + chunk + png[33:]


def test_no_metadata_spoils_a_picture():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("workflow", "x" * 3_000_000, zip=True)
    png = encode(PICTURE, "PNG", exif=tagged(3))
    for data in (
        encode(PICTURE, "PNG", exif=tagged(3), pnginfo=notes),
        encode(PICTURE, "PNG", exif=tagged(3), icc_profile=bytes(2_000_000)),
        with_chunk(png, b"tEXt", b"a\0b", checksum=1),
        with_chunk(png, b"pHYs", b"1"),
    ):
        assert np.array_equal(decode_rgb(data, upright=True), as_pillow_shows(png))
    for format in ("JPEG", "PNG", "WEBP"):
        data = encode(PICTURE, format, exif=b"Exif\0\0rubbish", icc_profile=b"rubbish")
        assert np.array_equal(decode_rgb(data, upright=True), as_pillow_shows(encode(PICTURE, format)))
    for mode in ("RGB", "CMYK"):
        plain = encode(PICTURE.convert(mode))
        for marker, note in ((b"\xe2", b"ICC_PROFILE\0"), (b"\xe2", b"ICC_PROFILE\0\5\1x"), (b"\xe2", b"MPF\0x")):
            data = plain[:2] + b"\xff" + marker + struct.pack(">H", len(note) + 2) + note + plain[2:]
            assert np.array_equal(decode_rgb(data, upright=True), as_pillow_shows(plain))


def tiff(values):
    return cv2.imencode(".tiff", values, [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1].tobytes()


@pytest.mark.parametrize(
    "data",
    [
        tiff(RAMP.astype(np.float32)),
        tiff((RAMP * 255).astype(np.float32)),
        tiff((RAMP * 65535).astype(np.uint16)),
        tiff((RAMP * 65535).astype(np.int32)),
        tiff((np.dstack([RAMP] * 3) * 65535).astype(np.uint16)),
        tiff(((1 - RAMP) * 65535).astype(np.uint16)).replace(b"\6\1\3\0\1\0\0\0\1", b"\6\1\3\0\1\0\0\0\0"),
        b"P5 64 4 1023 " + (RAMP * 1023).astype(">u2").tobytes(),
        encode(Image.fromarray((RAMP * 65535).astype(np.uint16)), "PNG"),
        encode(Image.fromarray((RAMP * 65535).astype(np.uint16)), "JPEG2000"),
    ],
    ids=range(9),
)
def test_every_depth_keeps_its_picture(data):
    assert np.abs(decode_rgb(data) - RAMP[..., None] * 255).max() <= 1.01


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff((RAMP * 5000).astype(np.float32)), "floating-point samples from 0 to 5000"),
        (tiff(np.full((2, 2), np.nan, np.float32)), "floating-point samples from nan"),
        (tiff(RAMP), "64-bit floating-point"),
        (tiff(np.dstack([RAMP] * 3).astype(np.float32)), r"3 channel\(s\) of 32-bit floating-point"),
        (tiff((RAMP * 200 - 100).astype(np.int8)), "8-bit signed"),
        (tiff((RAMP * 2000 - 1000).astype(np.int16)), "16-bit signed"),
        (tiff((RAMP * 2**30).astype(np.int32)), "32-bit integer"),
        (tiff((RAMP * 200).astype(np.uint16)), "would be black"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC images are not read"),
        (encode(PICTURE, "AVIF")[:-30], "damaged image"),
    ],
    ids=range(10),
)
def test_the_rest_is_refused_by_name(data, message):
    with pytest.raises(BadRecordError, match=message):
        decode_rgb(data)


def tiff_of(values, *, order="<", deflate=False, planes=False):
    """Written from the specification, since Pillow writes none of these layouts."""
    height, width, channels = np.atleast_3d(values).shape
    strips = [
        one.astype(values.dtype.newbyteorder(order)).tobytes()
        for one in (np.moveaxis(values, 2, 0) if planes else [values])
    ]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels == 3 else 1],
        273: np.cumsum([8, *sizes[:-1]]).tolist(),
        277: [channels],
        278: [height],
        279: sizes,
        284: [1 + planes],
        339: [" uif".index(values.dtype.kind)] * channels,
    }
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        inline = packed.ljust(4, b"\0") if len(packed) <= 4 else struct.pack(f"{order}I", 8 + len(body))
        body, entries = body + packed, entries + struct.pack(f"{order}HHI", tag, 3, len(numbers)) + inline
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("dtype", [">i1", ">u2", ">i2", ">i4", ">f4", "<u4", "<f4"])
def test_a_tiff_of_depths_keeps_its_values(dtype, deflate):
    values = np.array([[-3, 0, 1], [2, 100, 7]]).astype(dtype[1:])
    stored = decode_stored(tiff_of(values, order=dtype[0], deflate=deflate))
    assert stored.tolist() == values.tolist()
    assert stored.dtype.isnative


def test_deep_colour_is_never_noise_or_black():
    levels = np.asarray(PICTURE).astype(np.uint16)
    assert np.array_equal(decode_rgb(tiff_of(levels * 257, deflate=True, planes=True)), levels)
    with pytest.raises(BadRecordError, match="separate planes"):
        decode_rgb(tiff_of(levels * 257, planes=True))
    with pytest.raises(BadRecordError, match="cannot keep its values"):
        decode_stored(tiff_of(levels * 257))
    for data in (tiff_of(levels), cv2.imencode(".png", levels)[1].tobytes()):
        with pytest.raises(BadRecordError, match="would be black"):
            decode_rgb(data)
    assert not decode_rgb(tiff_of(levels * 0)).any()


def test_an_avif_with_damaged_exif_is_read_upright():
    exif = tagged(6)
    exif[0x010F] = "Maker"
    data = encode(PICTURE, "AVIF", exif=exif)
    assert data.count(b"MM\0*") == 1
    assert np.array_equal(decode_rgb(data.replace(b"MM\0*", b"junk"), upright=True), as_pillow_shows(data))
