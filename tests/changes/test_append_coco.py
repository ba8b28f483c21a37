import json

import pytest

import prebatch
from beam_jobs.changes.appending import append
from beam_jobs.sources.coco.appending import joined_ids, joined_keypoints
from prebatch.errors import InputError
from tests import coco
from tests.builds import build


def one_photo(folder, image_id, categories, **annotation):
    """Its only object, if there are categories, is of the first."""
    path = coco.write(folder, f"train_{folder.name}", count=1)
    content = json.loads(path.read_text())
    content["images"][0]["id"] = content["annotations"][0]["image_id"] = image_id
    listed = [content["annotations"][0] | {"category_id": one["id"]} | annotation for one in categories[:1]]
    path.write_text(json.dumps(content | {"categories": categories, "annotations": listed}))
    return folder


@pytest.mark.slow
def test_an_input_may_have_some_categories_new_ones_or_no_objects(tmp_path):
    coco.write(tmp_path / "first", count=2)
    build("coco", tmp_path / "first", built := tmp_path / "built")
    cat, owl = [{"id": 90, "name": "cat"}], [{"id": 3, "name": "owl"}]
    (tmp_path / "classes.txt").write_text("person\ndog\ncat\nowl\n")

    with pytest.raises(InputError, match="has the image id 100 already"):
        append(built, one_photo(tmp_path / "cat", 100, cat))
    append(built, tmp_path / "cat", {"repeated_ids": "keep"})
    append(built, one_photo(tmp_path / "nothing", 1, []))
    append(built, one_photo(tmp_path / "owl", 2, owl), {"classes": str(tmp_path / "classes.txt")})
    with pytest.raises(InputError, match="--set masks=true"):
        append(built, one_photo(tmp_path / "unmasked", 3, cat, segmentation=[]))

    ds = prebatch.open(built)
    assert ds.manifest.attributes["category_ids"] == [1, 7, 90, 3]
    assert ds.manifest.attributes["keypoint_names"] == {"person": ["nose", "left_eye", "right_eye"]}
    rows = ds.take(ds.find([f"train_{name}/0.jpg" for name in ("cat", "nothing", "owl")]))
    assert [labels.tolist() for labels in rows["box_labels"]] == [[2], [], [3]]
    assert [len(masks) for masks in rows["masks"]] == [1, 0, 1]
    assert rows["keypoints"][1].shape == (0, 3, 3)
    assert ds.manifest.recipe["roles"]["keypoints"] == "points:1-2"


@pytest.mark.parametrize(("new", "message"), [([None, 8, None], "'dog' has the id 7"), ([None, None, 7], "both")])
def test_categories_that_are_numbered_otherwise_are_refused(new, message):
    with pytest.raises(InputError, match=message):
        joined_ids(["person", "dog", "owl"], [1, 7], new)


def test_keypoints_keep_their_places_and_pairs():
    stored, turned = {"person": ["nose", "left_eye", "right_eye"]}, ["left_eye", "right_eye", "nose"]
    assert list(joined_keypoints(stored, {"cat": ["tail", "left_ear", "right_ear"]})) == ["person", "cat"]
    for name, message in (("person", "List them as"), ("cat", "swap the wrong")):
        with pytest.raises(InputError, match=message):
            joined_keypoints(stored, {name: turned})
