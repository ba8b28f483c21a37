import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import prebatch
from beam_jobs.formats import json_members
from beam_jobs.sources.coco.coco import Coco
from prebatch.errors import BadRecordError, InputError
from tests import coco
from tests.builds import build


def changed(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=1))


def decoded(input, **keys):
    """By split and file name, without a build."""
    source = Coco(**keys)
    records = [record for unit in source.plan(str(input)).units for record in source.read(unit)]
    return {(one.split, one.key.rpartition("/")[2]): one.bad or source.decode(one) for one in records}


def with_run_lengths(content):
    """One crowd with plain runs, and one object with compressed ones."""
    for annotation, is_crowd in zip(content["annotations"], (1, 0), strict=False):
        image = next(one for one in content["images"] if one["id"] == annotation["image_id"])
        size = [image["height"], image["width"]]
        runs = {"counts": [5, 70, 9, 30, size[0] * size[1] - 114], "size": size}
        if not is_crowd:
            runs["counts"] = run_lengths.frPyObjects(runs, *size)["counts"].decode()
        annotation.update(segmentation=runs, iscrowd=is_crowd)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    changed(coco.write(folder, "train2017"), with_run_lengths)
    coco.write(folder, "val2017", seed=1)
    (folder / "annotations/captions_train2017.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def built(raw, tmp_path_factory):
    build("coco", raw, output := tmp_path_factory.mktemp("built"))
    return output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rows_are_what_pycocotools_reads(raw, built):
    ds, truth = prebatch.open(built), COCO(raw / "annotations/instances_train2017.json")
    assert ds.classes == ["person", "dog", "cat"]
    assert ds.manifest.recipe["roles"]["keypoints"] == "points:1-2"
    batch = ds.take(range(len(ds)))
    assert sorted(batch["image_id"]) == sorted(truth.imgs)
    for row, image_id in enumerate(batch["image_id"].tolist()):
        listed = truth.imgToAnns[image_id]
        assert np.array_equal(batch["image"][row], Image.open(raw / batch["key"][row]))
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in listed)]
        assert (batch["boxes"][row].tolist(), batch["boxes"][row].dtype) == (boxes, np.float32)
        assert batch["box_labels"][row].tolist() == [coco.CLASS_OF[one["category_id"]] for one in listed]
        assert batch["is_crowd"][row].tolist() == [bool(one["iscrowd"]) for one in listed]
        assert batch["keypoints"][row].reshape(-1, 9).tolist() == [one["keypoints"] for one in listed]
        assert batch["masks"][row].tolist() == [truth.annToMask(one).tolist() for one in listed]
    assert ds.to_arrow(columns=["masks"]).read_all().num_rows == len(ds)


@pytest.mark.slow
@pytest.mark.parametrize("preprocess", ["", "resize(50)"])
def test_true_boxes_score_fully_after_the_way_back(raw, built, tmp_path, preprocess):
    if preprocess:
        build("coco", raw, built := tmp_path / "built", preprocess=preprocess, codecs={"image": "jpeg"})
    ds, results = prebatch.open(built, "validation"), []
    category_ids = ds.manifest.attributes["category_ids"]
    for batch in map(ds.online("flip_lr|scale_jitter(64)|0_to_1", training=False), ds.eval(4, pad_to={"boxes": 5})):
        boxes = prebatch.ops.to_original(batch["boxes"], batch)
        for row in np.flatnonzero(batch["_mask"]):
            for at in range(batch["boxes_length"][row]):
                x0, y0, x1, y1 = boxes[row, at].tolist()
                ids = {
                    "image_id": int(batch["image_id"][row]),
                    "category_id": category_ids[batch["box_labels"][row, at]],
                }
                results.append({**ids, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 1})
    truth = COCO(raw / "annotations/instances_val2017.json")
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    assert scoring.stats[0] > 0.999


def test_the_adapters_take_its_columns(built):
    import jax

    import prebatch.jax
    import prebatch.tensorflow

    ds, ops = prebatch.open(built, "validation"), "flip_lr|scale_jitter(32)|0_to_1"
    columns = ["image", "boxes", "box_labels", "masks"]
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    [on_device] = prebatch.jax.eval(ds, 8, sharding, ops=ops, columns=columns, pad_to={"boxes": 4})
    [ragged] = prebatch.tensorflow.eval(ds, 8, ops=ops, columns=columns)
    assert on_device["masks"].shape == (8, 4, 32, 32)
    for row, count in enumerate(on_device["boxes_length"].tolist()):
        for name in columns[1:]:
            assert np.array_equal(on_device[name][row, :count], ragged[name][row])


def test_appended_rows_are_reported_with_their_objects(built, tmp_path):
    from beam_jobs.cli import main

    shutil.copytree(built, tmp_path / "built")
    coco.write(tmp_path / "more", "train2018", count=2)
    assert not main(
        ["append", str(tmp_path / "built"), "--input", str(tmp_path / "more"), "--set", "repeated_ids=keep"]
    )
    assert not main(["inspect", str(tmp_path / "built"), "--html", str(tmp_path / "report.html")])
    assert len(prebatch.open(tmp_path / "built")) == 8
    assert "1 x dog, 1 x person" in (tmp_path / "report.html").read_text().replace("person, 1 x dog", "dog, 1 x person")


def test_zips_one_file_and_a_folder_for_each_split_give_the_same(raw, tmp_path):
    expected = decoded(raw)
    for name in ("annotations", "train2017", "val2017"):
        shutil.make_archive(tmp_path / "zips" / name, "zip", raw, name)
    for own, split in (("train", "train2017"), ("valid", "val2017")):
        shutil.copytree(raw / split, tmp_path / "export" / own)
        shutil.copy(raw / f"annotations/instances_{split}.json", tmp_path / "export" / own / "_annotations.coco.json")
    shutil.make_archive(tmp_path / "export", "zip", tmp_path / "export")
    shutil.copytree(tmp_path / "zips", tmp_path / "both")
    for archive in (tmp_path / "zips").iterdir():
        zipfile.ZipFile(archive).extractall(tmp_path / "both")
    alone = decoded(raw / "annotations/instances_val2017.json")
    assert len(alone) == 6
    for rows in (*(decoded(tmp_path / name) for name in ("zips", "export", "export.zip", "both")), expected | alone):
        assert rows.keys() == expected.keys()
        for key, row in rows.items():
            assert all(np.array_equal(row[name], expected[key][name]) for name in row)


def test_a_missing_photo_is_not_taken_from_another_split(raw, tmp_path):
    shutil.copytree(raw, tmp_path / "in")
    (tmp_path / "in/train2017/0.jpg").unlink()
    assert "input lacks it" in decoded(tmp_path / "in")["train", "0.jpg"]


def test_exif_turns_a_photo_only_if_it_was_annotated_so(tmp_path):
    path, photo = coco.write(tmp_path, count=1), tmp_path / "train2017/0.jpg"
    image, exif = Image.open(photo).copy(), Image.Exif()
    exif[274] = 6
    image.save(photo, exif=exif)
    assert np.array_equal(decoded(tmp_path)["train", "0.jpg"]["image"], Image.open(photo))
    changed(path, lambda content: content["images"][0].update(height=image.width, width=image.height))
    assert np.array_equal(decoded(tmp_path)["train", "0.jpg"]["image"], ImageOps.exif_transpose(Image.open(photo)))
    exif[274] = 3
    image.transpose(Image.Transpose.ROTATE_90).save(photo, exif=exif)
    with pytest.raises(BadRecordError, match="exif=apply"):
        decoded(tmp_path)
    assert np.array_equal(decoded(tmp_path, exif="ignore")["train", "0.jpg"]["image"], Image.open(photo))


@pytest.mark.parametrize(
    ("key", "entry", "message"),
    [
        ("annotations", {"image_id": 5}, "1 image id"),
        ("annotations", {"category_id": 5}, "1 category id"),
        ("annotations", {"bbox": [1, 1, -2, 2]}, "its bbox must be"),
        ("annotations", {"segmentation": {"counts": [1], "size": [2, 2]}}, "but the photo has"),
        ("annotations", {"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "pixels long"),
        ("images", {"id": 101}, "two images"),
        ("images", {"height": 500}, "annotated at"),
        ("categories", {"id": 1}, "two categories"),
    ],
)
def test_annotations_that_do_not_fit_are_refused(tmp_path, key, entry, message):
    changed(coco.write(tmp_path, count=2), lambda content: content[key][0].update(entry))
    with pytest.raises((InputError, BadRecordError), match=message):
        decoded(tmp_path)


def test_json_is_walked_alike_wherever_its_chunks_end(monkeypatch):
    content = {"a": 1.25, "b": [{"é": [1.5e3, "]}"] * 9}, 12345.678, []], "c": [], "d": {"e": [1]}, "f": [None]}
    data = json.dumps(content, indent=2, ensure_ascii=False).encode("utf-8-sig")
    monkeypatch.setattr(json_members, "_LOOKAHEAD", 12)
    for chunk in range(1, 40):
        monkeypatch.setattr(json_members, "_CHUNK", chunk)
        items = list(json_members.list_items(io.BytesIO(data), "x"))
        assert [(item.key, item.value) for item in items] == [*(("b", one) for one in content["b"]), ("f", None)]
        assert all(json.loads(item.text) == item.value for item in items)
    for end in range(3, len(data) - 1, 7):
        with pytest.raises(InputError, match=r"cut short|UTF-8"):
            list(json_members.list_items(io.BytesIO(data[:end]), "x"))


def test_photos_that_no_annotation_names(tmp_path):
    coco.write(tmp_path, "val2017", count=2)
    path = coco.write(tmp_path, count=2)
    shutil.copytree(tmp_path / "val2017", tmp_path / "test2017")
    assert len(decoded(tmp_path)) == 4
    shutil.copy(tmp_path / "train2017/0.jpg", tmp_path / "train2017/stray.jpg")
    for keys in ({}, {"splits": ["train"]}):
        with pytest.raises(InputError, match=r"stray\.jpg.*unread=skip"):
            decoded(tmp_path, **keys)
    assert (len(decoded(tmp_path, unread="skip")), len(decoded(path))) == (4, 2)


def test_no_photo_for_evaluation_reaches_train(tmp_path):
    path = coco.write(tmp_path, count=2)
    copy = shutil.copy(path, path.with_name("instances_val2017.json"))
    with pytest.raises(InputError, match=r"both in train and in validation.*shared_photos=keep"):
        decoded(tmp_path)
    assert len(decoded(tmp_path, shared_photos="keep")) == 4
    copy.unlink()
    changed(path, lambda content: content["images"][1].update(split="test"))
    with pytest.raises(InputError, match=r"gives 1\.jpg the split 'test'"):
        decoded(tmp_path)
    assert len(decoded(tmp_path, split="train")) == 2


def test_advice_for_photos_of_a_file_that_is_not_chosen_loses_none(tmp_path):
    coco.write(tmp_path, count=2)
    coco.write(tmp_path, "val", count=2).rename(tmp_path / "annotations/val.json")
    with pytest.raises(InputError, match=r"Not read: annotations/val\.json.*'annotations=\*'"):
        decoded(tmp_path)
    assert len(decoded(tmp_path, annotations="*")) == 4


def test_several_inputs_share_their_categories_and_keep_their_splits(tmp_path):
    inputs = [str(tmp_path / "train"), str(tmp_path / "val")]
    coco.write(tmp_path / "train", "a", count=1)
    other = coco.write(tmp_path / "val", "b", count=1)
    changed(other, lambda content: content.update(categories=[{"id": 3, "name": "owl"}]))
    changed(other, lambda content: content["annotations"][0].update(category_id=3))
    plan = (source := Coco()).plan_several(inputs)
    labels = {one.split: source.decode(one)["box_labels"].values for unit in plan.units for one in source.read(unit)}
    assert {split: plan.classes[label] for split, (label,) in labels.items()} == {"train": "dog", "validation": "owl"}
    with pytest.raises(InputError, match=r"image id 100.*repeated_ids=keep"):
        Coco(split="train").plan_several(inputs)
    assert Coco(split="train", repeated_ids="keep").plan_several(inputs).units
    person = {"id": 1, "name": "person", "keypoints": ["left_eye", "nose", "right_eye"]}
    changed(other, lambda content: content["categories"].append(person))
    with pytest.raises(InputError, match="other keypoints"):
        source.plan_several(inputs)
