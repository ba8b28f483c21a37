import functools
import shutil
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, text_format

import prebatch
from beam_jobs.formats.writers import field
from beam_jobs.sources.scenes.waymo.waymo_open import WaymoOpen
from prebatch.errors import InputError
from tests import records
from tests.builds import build, read_rows

pytestmark = pytest.mark.slow

SIZE = (128, 192)
SHARD = "waymo_open_128x192.tfrecords-zlib-00000-of-00001"
SEGMENTATION = "[CameraSegmentationLabelComponent]."


def converted(seed, mask=None, **extra):
    mask = np.zeros(SIZE, np.uint8) if mask is None else mask
    image = records.photo(seed, *SIZE)
    counts = {"num_objects": len(np.unique(mask)), "has_mask": int(mask.any()), "camera": 1}
    return {"image": image, "segmentations": mask, **counts, **extra}


def mask_of(*areas):
    """From (id, pixels) pairs."""
    ids = np.concatenate([np.full(count, id, np.uint8) for id, count in areas])
    return np.pad(ids, (0, SIZE[0] * SIZE[1] - len(ids))).reshape(SIZE)


def test_isa_records_end_to_end(tmp_path):
    depth = np.random.default_rng(0).random(SIZE, np.float32)
    training = [converted(0, depth=depth), converted(1, mask_of((9, 5)), depth=depth * 2)]
    validation = [
        converted(2, mask_of((7, 300), (20, 900), (3, 244), (4, 245)), depth=depth),
        converted(3, mask_of((5, 10)), depth=depth),  # Its only object is deleted after the filter has kept it.
        converted(4, np.full(SIZE, 6, np.uint8), depth=depth),
        converted(5, depth=depth, has_mask=1),
        converted(6, depth=depth),
    ]
    records.write(tmp_path / "in/training/camera_1" / SHARD, training, "ZLIB")
    records.write(tmp_path / "in/training/camera_2" / SHARD, training, "ZLIB")
    records.write(tmp_path / "in/validation/camera_1" / SHARD, validation, "ZLIB")
    manifest = build("waymo_open", tmp_path / "in", tmp_path / "out")

    assert manifest.splits["validation"].filtered == {"empty_mask": 2, "unlabelled": 1}
    rows = read_rows(tmp_path / "out", "train")
    assert sorted(rows) == [f"train/camera_1/{SHARD}:{index}" for index in (0, 1)]
    for key, written in zip(sorted(rows), training, strict=True):
        for name, value in written.items():
            assert np.array_equal(rows[key][name], value), name
    rows = read_rows(tmp_path / "out", "validation")
    first, second = (rows[key]["segmentations"] for key in sorted(rows))
    assert np.array_equal(first, mask_of((2, 300), (1, 900), (0, 244), (3, 245)))
    assert not second.any()

    dataset = prebatch.open(tmp_path / "out", "validation")
    assert str(dataset.spec["segmentations"]) == "int16 [128,192]"
    batch = dataset.online(training=False)(next(iter(dataset.eval(4, devices=2))))
    assert batch["video"].shape == (2, 2, 1, *SIZE, 3)
    assert batch["_mask"].sum() == 2


def test_keys_and_splits_are_the_same_from_any_folder_level(tmp_path):
    path = records.write(tmp_path / "train/tfrecords/validation/camera_1" / SHARD, [converted(0)], "ZLIB")
    for input in (path, *path.parents[:4], path.parents[2] / "*/*/*tfrecords*"):
        splits = records.Run(WaymoOpen(), input).splits
        assert {split: list(rows) for split, rows in splits.items()} == {
            "validation": [f"validation/camera_1/{SHARD}:0"]
        }


def test_depth_in_some_files_only_is_dropped_only_if_that_is_allowed(tmp_path):
    records.write(tmp_path / "training/camera_1" / SHARD, [converted(0, depth=np.ones(SIZE))], "ZLIB")
    records.write(tmp_path / "validation/camera_1" / SHARD, [b"\xff", converted(1)], "ZLIB")
    with pytest.raises(InputError, match="unread=skip"):
        WaymoOpen().plan(str(tmp_path))
    run = records.Run(WaymoOpen(unread="skip"), tmp_path)
    assert "'depth' is not stored" in run.plan.warnings[0]
    assert list(run.bad) == [f"validation/camera_1/{SHARD}:0"]
    assert all("depth" not in row for rows in run.splits.values() for row in rows.values())


@pytest.mark.parametrize("keep", [0, 0.5, 0.99999])
def test_a_shard_that_was_cut_short(tmp_path, keep):
    path = records.write(tmp_path / "training/camera_1" / SHARD, [converted(0), converted(1)], "ZLIB")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(InputError, match=f"{SHARD}.*cut short"):
        records.Run(WaymoOpen(), tmp_path)


@functools.cache
def shot(camera, instances):
    """A JPEG and a panoptic PNG of the true size. Without `instances`, the frame is unlabelled."""
    height = 886 if camera > 3 else 1280
    panoptic = np.full((height, 1920), 28_000, np.uint16)
    for place, instance in enumerate(instances or ()):
        panoptic[100 + 33 * place : 700, 500 * place : 500 * place + 333] = 1000 * (place + 2) + instance
    jpeg = records.encode(records.photo(camera, height, 1920), "JPEG")
    return jpeg, b"" if instances is None else records.encode(panoptic)


FRAMES = {100: (300, 256, 2), 200: None, 300: ()}


def write_v1(folder, segment):
    def image(camera, instances):
        jpeg, png = shot(camera, instances)
        label = field(10, field(1, 1000) + field(2, png)) if png else b""
        return field(4, field(1, camera) + field(2, jpeg) + b"\x29" + struct.pack("<d", 0.5) + label)

    frames = [
        field(1, field(1, segment.encode())) + field(2, time) + image(4, ids) + image(1, ids) + field(5, b"lidar")
        for time, ids in FRAMES.items()
    ]
    return records.write(folder / f"segment-{segment}_with_camera_labels.tfrecord", frames)


def write_v2(folder, segment):
    images, labels = [], []
    for time, instances in FRAMES.items():
        for camera in (4, 1):
            key = {"key.segment_context_name": segment, "key.frame_timestamp_micros": time}
            key["key.camera_name"] = np.int8(camera)
            jpeg, png = shot(camera, instances)
            images.append(key | {"[CameraImageComponent].image": jpeg})
            if png:
                label = {"panoptic_label": png, "panoptic_label_divisor": np.int32(1000)}
                labels.insert(0, key | {SEGMENTATION + name: value for name, value in label.items()})
    for component, rows in {"camera_image": images, "camera_segmentation": labels, "lidar": [{"x": 1}]}.items():
        (folder / component).mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), folder / component / f"{segment}.parquet", row_group_size=4)


def as_isa_converts(jpeg, png, divisor=1000):
    image = records.accurate_jpeg(jpeg)
    mask = tf.io.decode_png(png, dtype=tf.uint16) if png else tf.zeros_like(image[..., :1])
    padding = [[1280 - image.shape[0], 0], [0, 0], [0, 0]]
    image = tf.image.resize(tf.cast(tf.pad(image, padding), tf.float32) / 255, SIZE) * 255
    mask = tf.image.resize(tf.pad(tf.cast(mask, tf.int32) % divisor, padding), SIZE, "nearest")
    return tf.cast(image, tf.uint8).numpy(), mask.numpy()[..., 0]


@pytest.mark.parametrize("write", [write_v1, write_v2])
def test_raw_files_end_to_end(tmp_path, write):
    for folder in ("training", "validation", "testing"):
        write(tmp_path / "in" / folder, folder[:2])
    manifest = build("waymo_open", tmp_path / "in", tmp_path / "out", cameras=["front", 4])

    assert set(manifest.splits) == {"train", "validation"}
    assert manifest.splits["validation"].examples == 2
    assert manifest.splits["validation"].filtered == {"unlabelled": 2, "empty_mask": 2}
    rows = read_rows(tmp_path / "out", "train")
    assert len(rows) == 6
    for time, instances in FRAMES.items():
        for camera in (1, 4):
            row = rows[f"tr/{time}/camera_{camera}"]
            image, mask = as_isa_converts(*shot(camera, instances))
            assert records.difference(row["image"], image).max() <= 1
            assert np.array_equal(row["segmentations"], mask)
            assert set(np.unique(mask)) == {0, *(instances or ())}
            assert (row["camera"], row["has_mask"]) == (camera, instances is not None)
            assert row["num_objects"] == 1 + len(instances or ())


def test_raw_input_that_cannot_be_used_as_it_is(tmp_path):
    write_v1(tmp_path / "v1/training", "a")
    assert set(records.Run(WaymoOpen(cameras="front_left"), tmp_path).bad.values()) == {
        "the frame has no image from camera 2"
    }
    write_v2(tmp_path / "v2/training", "a")
    with pytest.raises(InputError, match=r"v1 segments .* and v2 components"):
        WaymoOpen().plan(str(tmp_path))
    labels = tmp_path / "v2/training/camera_segmentation/a.parquet"
    pq.write_table(pa.table({}), labels)
    assert records.Run(WaymoOpen(), tmp_path / "v2").column("has_mask") == [False] * 3
    labels.write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match=r"a\.parquet is damaged"):
        records.Run(WaymoOpen(), tmp_path / "v2")
    shutil.rmtree(labels.parent)
    assert "count as unlabelled" in WaymoOpen().plan(str(tmp_path / "v2/training/camera_image")).warnings[0]


def test_the_real_frame(tmp_path, shared_data):
    def parse(message, type, **fields):
        """TensorFlow's own protobuf decoder, given only the field numbers."""
        _, values = tf.io.decode_proto(message, type, list(fields), list(fields.values()), descriptor)
        return [value.numpy() for value in values]

    def message(name, /, **fields):
        body = "".join(
            f'field {{ name: "{field}" number: {number} label: LABEL_REPEATED type: TYPE_{type} }}'
            for field, (number, type) in fields.items()
        )
        return f'message_type {{ name: "{name}" {body} }}'

    messages = [
        message("Frame", images=(4, "BYTES")),
        message("Camera", name=(1, "INT32"), image=(2, "BYTES"), label=(10, "BYTES")),
        message("Label", divisor=(1, "INT32"), png=(2, "BYTES")),
    ]
    files = text_format.Parse(f'file {{ name: "w" {"".join(messages)} }}', descriptor_pb2.FileDescriptorSet())
    descriptor = b"bytes://" + files.SerializeToString()

    build("waymo_open", shared_data / "waymo", tmp_path, cameras="all")
    rows = {row["camera"]: row for row in read_rows(tmp_path, "train").values()}
    assert sorted(rows) == [1, 2, 3, 4, 5]
    (frame,) = tf.data.TFRecordDataset(str(shared_data / "waymo/pvps_data_one_frame.tfrecord"))
    for camera in parse(frame, "Frame", images=tf.string)[0]:
        (name,), (jpeg,), (label,) = parse(camera, "Camera", name=tf.int32, image=tf.string, label=tf.string)
        (divisor,), (png,) = parse(label, "Label", divisor=tf.int32, png=tf.string)
        image, mask = as_isa_converts(jpeg, png, divisor)
        assert records.difference(rows[name]["image"], image).max() <= 1
        assert np.array_equal(rows[name]["segmentations"], mask)


def test_camera_boxes_are_shrunk_with_their_image(tmp_path):
    box = {1: 500.0, 2: 306.0, 5: 200.0, 4: 100.0}
    message = b"".join(bytes([number << 3 | 1]) + struct.pack("<d", value) for number, value in box.items())
    labels = field(8, field(1, 1)) + field(8, field(1, 4) + field(2, field(1, message) + field(3, 2)))
    images = b"".join(field(4, field(1, camera) + field(2, shot(camera, None)[0])) for camera in (1, 4))
    records.write(tmp_path / "v1/segment-a.tfrecord", [field(1, field(1, b"a")) + field(2, 100) + images + labels])
    write_v2(tmp_path / "v2", "a")
    names = ["box.center.x", "box.center.y", "box.size.x", "box.size.y", "type"]
    row = {"key.segment_context_name": "a", "key.frame_timestamp_micros": 100, "key.camera_name": 4}
    row |= {f"[CameraBoxComponent].{name}": value for name, value in zip(names, [*box.values(), 2], strict=True)}
    with pytest.raises(InputError, match="camera_box"):
        WaymoOpen(boxes=True).plan(str(tmp_path / "v2"))
    (tmp_path / "v2/camera_box").mkdir()
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "v2/camera_box/a.parquet")
    for form in ("v1", "v2"):
        run = records.Run(WaymoOpen(boxes=True, cameras=[1, 4]), tmp_path / form)
        front, side = (run.splits["train"][f"a/100/camera_{camera}"] for camera in (1, 4))
        np.testing.assert_allclose(side["boxes"], [[40, 65, 60, 75]])  # Below 394 rows of padding.
        assert [run.plan.classes[label] for label in np.asarray(side["box_labels"])] == ["pedestrian"]
        assert (len(front["boxes"]), front["has_boxes"]) == (0, True)
