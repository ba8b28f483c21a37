"""The imagenet and image_folder recipes, over every layout that they read."""

import io
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import prebatch
from beam_jobs.sources.images.image_folder import ImageFolder, UnlabelledImages
from beam_jobs.sources.images.imagenet.imagenet import ImageNet
from tests import photos, stores
from tests.builds import build, read_rows
from tests.photos import VALIDATION, VALIDATION_CLASSES, VALIDATION_LABELS, WNIDS, jpeg, tar, write

IMAGES = photos.training_images()
SOLUTION = "ImageId,PredictionString\n" + "".join(
    f"ILSVRC2012_val_{number:08d},{wnid} 1 2 30 40 {wnid} 5 6 7 8\n"
    for number, wnid in reversed(list(enumerate(VALIDATION_CLASSES, 1)))
)
EXPECTED = {("train", name): (WNIDS.index(wnid), data) for wnid in WNIDS for name, data in IMAGES[wnid].items()} | {
    ("validation", name): (VALIDATION_LABELS[name], data) for name, data in VALIDATION.items()
}


def records(source, input):
    plan = source.plan(str(input))
    found = [record for unit in plan.units for record in source.read(unit)]
    by_key = {(record.split, record.key): record.payload[::-1] for record in found}
    assert len(by_key) == len(found)
    return by_key, plan


def under(prefix, files):
    return {prefix + name: data for name, data in files.items()}


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def cluttered(files, format):
    clutter = {"./": None, "./.DS_Store": b"x", "./README.txt": b"x", "__MACOSX/._a.JPEG": b"x"}
    return tar(clutter | under("./", files) | under("./._", dict.fromkeys(files, b"fork")), format=format)


IN_FOLDERS = {f"{wnid}/{name}": data for wnid, files in IMAGES.items() for name, data in files.items()}
CLASS_TARS = {f"{wnid}.tar": tar(files) for wnid, files in IMAGES.items()}
DEVKIT = {"ILSVRC2012_devkit_t12.tar.gz": tar(photos.devkit(), "w:gz")}
KAGGLE = {
    **under("ILSVRC/Data/CLS-LOC/train/", IN_FOLDERS),
    **under("ILSVRC/Data/CLS-LOC/val/", VALIDATION),
    "ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG": jpeg(1),
    "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000001.xml": "<annotation/>",
    "ILSVRC/ImageSets/CLS-LOC/val.txt": "ILSVRC2012_val_00000001 1",
    "LOC_val_solution.csv": SOLUTION,
}
SORTED_VALIDATION = {f"val/{WNIDS[VALIDATION_LABELS[name]]}/{name}": data for name, data in VALIDATION.items()}
LAYOUTS = {
    "official": {
        "ILSVRC2012_img_train.tar": tar(CLASS_TARS),
        "ILSVRC2012_img_val.tar": tar(VALIDATION),
        "ILSVRC2012_img_train_t3.tar": tar(CLASS_TARS),
        "ILSVRC2012_img_test_v10102019.tar": tar({"test/a.JPEG": jpeg(1)}),
        **DEVKIT,
    },
    "cluttered": {
        "ILSVRC2012_img_train.tar": cluttered(
            {f"{wnid}.tar": cluttered(files, tarfile.PAX_FORMAT) for wnid, files in IMAGES.items()}, tarfile.GNU_FORMAT
        ),
        "ILSVRC2012_img_val.tar": cluttered(VALIDATION, tarfile.USTAR_FORMAT),
        **photos.devkit(),
    },
    "long names": {
        "train.tar": tar(under("x" * 150 + "/", IN_FOLDERS), format=tarfile.PAX_FORMAT),
        "val.tar": tar(under("y" * 150 + "/", VALIDATION)),
        **DEVKIT,
    },
    "compressed": {"train.tar.gz": tar(CLASS_TARS, "w:gz"), "val.tgz": tar(VALIDATION, "w:gz"), **DEVKIT},
    "class tars": {**under("train/", CLASS_TARS), "ILSVRC2012_img_val.tar": tar(VALIDATION), **DEVKIT},
    "class folders": under("Train/", IN_FOLDERS) | SORTED_VALIDATION,
    "one flat folder": {name.split("/")[1]: data for name, data in IN_FOLDERS.items()} | VALIDATION | DEVKIT,
    "kaggle": KAGGLE,
    "kaggle zip": {"imagenet-object-localization-challenge.zip": zipped(KAGGLE)},
    "kaggle tar": {
        "imagenet_object_localization.tar.gz": tar(
            under("", {k: v if isinstance(v, bytes) else v.encode() for k, v in KAGGLE.items()}), "w:gz"
        )
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_records(tmp_path, layout):
    found, plan = records(ImageNet(), write(tmp_path, LAYOUTS[layout]))
    assert found == EXPECTED
    assert (plan.classes, plan.warnings) == (WNIDS, [])


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(VALIDATION_CLASSES),
        "\ufeff" + " \r\n".join(VALIDATION_CLASSES) + "\r\n\r\n",
        "\n\n".join(VALIDATION_CLASSES),
        SOLUTION,
        SOLUTION.replace(",", ";").lower(),
    ],
)
def test_validation_labels_as_users_save_them(tmp_path, text):
    write(tmp_path, {"labels": text, "in/ILSVRC2012_img_val.tar": tar(VALIDATION)})
    found, _ = records(ImageNet(validation_labels=str(tmp_path / "labels")), tmp_path / "in/ILSVRC2012_img_val.tar")
    assert {key: label for (_, key), (label, _) in found.items()} == VALIDATION_LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n".join(VALIDATION_CLASSES[:5]), "cover 5 images, but not ILSVRC2012_val_00000006"),
        ("\n".join(["wnid", *VALIDATION_CLASSES]), "line 1: 'wnid' is not"),
        ("\n".join([VALIDATION_CLASSES[0], "", *VALIDATION_CLASSES[2:]]), "line 2 is blank"),
        ("3\n1\n2\n2\n3\n1\n2", "devkit's numbers"),
    ],
)
def test_validation_labels_that_could_be_out_of_step_are_refused(tmp_path, text, message):
    write(tmp_path, {"labels.txt": text, "in/val.tar": tar(VALIDATION)})
    with pytest.raises(prebatch.InputError, match=message):
        ImageNet(validation_labels=str(tmp_path / "labels.txt")).plan(str(tmp_path / "in"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"val.tar": tar(VALIDATION)}, "validation images have no labels"),
        ({"train.tar": tar(CLASS_TARS)} | under("train/", IN_FOLDERS), "both in .*train.tar and unpacked"),
        ({"train/a/1.jpg": jpeg(1), "train/b/1.jpg": jpeg(2)}, "Duplicate key '1.jpg'"),
        ({f"val/{WNIDS[0]}/ILSVRC2012_val_00000001.JPEG": jpeg(1), **DEVKIT}, f"labels say {WNIDS[2]}"),
        ({"ILSVRC2012_img_train.tar": b""}, "train.tar is empty"),
        ({"ILSVRC2012_img_train.tar": b"<html>Please log in</html>" * 99}, "not a tar archive"),
        ({"train.tar": tar({"n01440764.tar": tar({"deeper.tar": tar({})})})}, "nest only two deep"),
        ({"all.zip": zipped(KAGGLE)[:-40]}, "all.zip is cut short"),
    ],
)
def test_unusable_input_is_named(tmp_path, files, message):
    with pytest.raises(prebatch.InputError, match=message):
        records(ImageNet(), write(tmp_path, files))


def test_a_tar_cut_or_zeroed_at_any_block_is_an_error(tmp_path):
    """Only the zeros after the end marker can go unnoticed, and then nothing is lost."""
    whole = tar({f"{wnid}.tar": tar(dict(list(IMAGES[wnid].items())[:2])) for wnid in WNIDS[:2]})
    last_marker = tarfile.open(fileobj=io.BytesIO(whole)).getmembers()[-1]  # noqa: SIM115
    end = last_marker.offset_data + last_marker.size + 512
    for cut in [*range(0, end, 512), *range(100, end, 1500)]:
        with pytest.raises(prebatch.InputError, match=r"train\.tar"):
            records(ImageNet(), write(tmp_path, {"train.tar": whole[:cut]}))
    for header in (512, last_marker.offset):
        with pytest.raises(prebatch.InputError, match="zeros in place of a header"):
            records(ImageNet(), write(tmp_path, {"train.tar": whole[:header] + bytes(512) + whole[header + 512 :]}))
    with pytest.raises(prebatch.InputError, match=r"n01440764\.tar is cut short"):
        records(ImageNet(), write(tmp_path, {"train.tar": tar({"n01440764.tar": tar(IMAGES[WNIDS[0]])[:3072]})}))


def test_classes_keep_the_full_numbering(tmp_path):
    listing = "".join(f"{wnid} some words, more\n" for wnid in ["n99999999", *WNIDS, "n00000001"])
    write(tmp_path, {"classes.txt": listing} | under("in/", IN_FOLDERS))
    found, plan = records(ImageNet(classes=str(tmp_path / "classes.txt")), tmp_path / "in")
    assert plan.classes == ["n00000001", *WNIDS, "n99999999"]
    assert {plan.classes[label] == key[:9] for (_, key), (label, _) in found.items()} == {True}
    write(tmp_path, {"classes.txt": "\n".join(WNIDS[1:])})
    with pytest.raises(prebatch.InputError, match=f"{WNIDS[0]}.*does not list"):
        ImageNet(classes=str(tmp_path / "classes.txt")).plan(str(tmp_path / "in"))


@pytest.mark.parametrize("pack", [dict, lambda files: {"a.zip": zipped(files)}, lambda files: {"a.tar": tar(files)}])
@pytest.mark.parametrize(
    ("names", "expected", "classes"),
    [
        (["bus/1.jpg", "train/1.PNG"], [("train", 0), ("train", 1)], ["bus", "train"]),
        (["pets/cat/old/1.jpg", "pets/dog/1.jpg"], [("train", 0), ("train", 1)], ["cat", "dog"]),
        (
            ["Training/b/1.jpg", "Training/a/1.jpg", "valid/a/1.jpg", "test/1.jpg"],
            [("train", 1), ("train", 0), ("validation", 0), ("test", -1)],
            ["a", "b"],
        ),
        (["1.jpg", "2.jpg"], [("train", -1), ("train", -1)], None),
    ],
)
def test_image_folders(tmp_path, pack, names, expected, classes):
    found, plan = records(ImageFolder(), write(tmp_path, pack({name: name.encode() for name in names})))
    assert found == {
        (split, name): (label, name.encode()) for name, (split, label) in zip(names, expected, strict=True)
    }
    assert (plan.classes, plan.warnings) == (classes, [])


def test_image_folder_stops_at_what_it_would_leave_out(tmp_path):
    write(tmp_path, dict.fromkeys(["a/1.jpg", "a/2.cr2"], b"x"))
    with pytest.raises(prebatch.InputError, match=r"such as a/2\.cr2.*unread=skip"):
        records(ImageFolder(), tmp_path)
    assert records(ImageFolder(unread="skip"), tmp_path)[1].classes == ["a"]


def assert_like_tensorflow(rows, files, validation):
    import tensorflow as tf

    assert rows.keys() == files.keys()
    for key, row in rows.items():
        image = tf.io.decode_jpeg(files[key], channels=3, dct_method="INTEGER_ACCURATE")
        height, width = image.shape[:2]
        scale = np.float32(256) / np.float32(min(height, width))
        size = np.rint(np.float32([height, width]) * scale).astype(int) if validation else (256, 256)
        top, left = (size[0] - 256) // 2, (size[1] - 256) // 2
        expected = tf.image.resize(image, size, "area").numpy()[top : top + 256, left : left + 256]
        assert (row["height"], row["width"]) == (height, width)
        assert np.abs(row["image"] - expected).max() <= 1, key


@pytest.mark.slow
def test_odd_formats_become_the_rgb_that_tensorflow_gives(tmp_path):
    image, rotated = photos.picture(3, 400, 300), Image.Exif()
    rotated[0x0112] = 6
    translucent = image.convert("RGBA")
    translucent.putalpha(photos.picture(4, 400, 300).convert("L"))
    plain = photos.encode(image)
    contents = [
        plain,
        photos.encode(image.convert("CMYK")),
        photos.encode(image.convert("L")),
        photos.encode(image, progressive=True),
        photos.encode(image, exif=rotated),
        photos.encode(translucent, "PNG"),
        photos.encode(image.convert("P"), "PNG"),
        photos.encode(translucent.convert("LA"), "PNG"),
        jpeg(5, width=700, height=90),
        jpeg(6, width=1, height=1),
        plain + b"bytes after the end",
        plain.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),  # Stray bytes between segments.
    ]
    train = {f"n01440764_{number}.JPEG": data for number, data in enumerate(contents)}
    validation = {f"ILSVRC2012_val_{number:08d}.JPEG": data for number, data in enumerate(contents, 1)}
    write(tmp_path / "in", {"train.tar": photos.train_tar({WNIDS[0]: train})} | under(f"val/{WNIDS[0]}/", validation))
    build("imagenet", tmp_path / "in", tmp_path / "out")
    assert_like_tensorflow(read_rows(tmp_path / "out"), train, validation=False)
    assert_like_tensorflow(read_rows(tmp_path / "out", "validation"), validation, validation=True)


@pytest.mark.slow
def test_real_photos(tmp_path, shared_data):
    folder = shared_data / "imagenet"
    wnids = (folder / "labels/imagenet2012_labels.txt").read_text().split()
    answers = folder / "labels/imagenet2012_validation_labels.txt"
    paths = sorted((folder / "odd").iterdir()) + sorted((folder / "photos").iterdir())
    classes = {path.name: path.name[:9] if path.name[:9] in wnids else wnids[0] for path in paths}
    train = {path.name: path.read_bytes() for path in paths}
    by_class = {wnid: {name: train[name] for name in train if classes[name] == wnid} for wnid in classes.values()}
    numbers = [50_000, 48_981, 37_956, *range(37, 0, -1)]
    validation = {f"ILSVRC2012_val_{n:08d}.JPEG": data for n, data in zip(numbers, train.values(), strict=False)}
    tars = {"ILSVRC2012_img_train.tar": photos.train_tar(by_class), "ILSVRC2012_img_val.tar": tar(validation)}

    keys = {"validation_labels": answers, "classes": folder / "labels/imagenet2012_labels.txt"}
    build("imagenet", write(tmp_path / "in", tars), tmp_path / "out", **keys)

    rows = read_rows(tmp_path / "out")
    assert {key: wnids[row["label"]] for key, row in rows.items()} == classes
    assert_like_tensorflow(rows, train, validation=False)
    rows = read_rows(tmp_path / "out", "validation")
    labels = {int(key[15:23]): row["label"] for key, row in rows.items()}
    assert [labels[number] for number in range(1, 6)] == [65, 970, 230, 809, 516]
    assert [wnids[labels[number]] for number in numbers[:3]] == ["n02437616", "n03995372", "n03481172"]
    assert_like_tensorflow(rows, validation, validation=True)


@pytest.mark.slow
def test_the_miniature_tars_of_tfds(tmp_path, shared_data):
    folder, files = shared_data / "imagenet", {"train": {}, "validation": {}}
    with tarfile.open(folder / "tfds_fake_tars/ILSVRC2012_img_train.tar") as outer:
        for member in filter(tarfile.TarInfo.isfile, outer):
            with tarfile.open(fileobj=outer.extractfile(member)) as inner:
                files["train"] |= {image.name: inner.extractfile(image).read() for image in inner if image.isfile()}
    with tarfile.open(folder / "tfds_fake_tars/ILSVRC2012_img_val.tar") as flat:
        files["validation"] = {image.name: flat.extractfile(image).read() for image in flat if image.isfile()}
    answers = folder / "labels/imagenet2012_validation_labels.txt"

    classes = build("imagenet", folder / "tfds_fake_tars", tmp_path, validation_labels=answers).classes

    train, validation = read_rows(tmp_path), read_rows(tmp_path, "validation")
    assert {classes[row["label"]] == key[:9] for key, row in train.items()} == {True}
    assert [classes[validation[key]["label"]] for key in sorted(validation)] == answers.read_text().split()[:10]
    assert_like_tensorflow(train, files["train"], validation=False)
    assert_like_tensorflow(validation, files["validation"], validation=True)


@pytest.mark.parametrize(
    ("beside", "warning"),
    [
        ({"figures/plot.png": jpeg(1)}, "figures/plot.png"),
        ({"imagenet-r.tar": tar({f"imagenet-r/{WNIDS[0]}/art.jpg": jpeg(1)})}, "art.jpg"),
        ({"imagenetv2.tar.gz": tar({"v2/0/a.jpeg": jpeg(1), "v2/1/b.jpeg": jpeg(1)}, "w:gz")}, "a.jpeg"),
        ({"ILSVRC2012_img_test_v10102019/ILSVRC2012_test_00000001.JPEG": jpeg(1)}, None),
    ],
)
def test_other_pictures_beside_the_download_shift_no_label(tmp_path, beside, warning):
    found, plan = records(ImageNet(unread="skip"), write(tmp_path, LAYOUTS["official"] | beside))
    assert (found, plan.classes) == (EXPECTED, WNIDS)
    assert [warning in text for text in plan.warnings] == [True] * bool(warning)


def test_a_folder_that_is_no_wnid_is_no_class_among_wnids(tmp_path):
    _, plan = records(ImageNet(unread="skip"), write(tmp_path, IN_FOLDERS | {"figures/plot.png": jpeg(1)}))
    assert plan.classes == WNIDS
    assert "figures/plot.png" in plan.warnings[0]


def test_a_training_folder_and_the_official_number_outrank_the_rest_of_a_name(tmp_path):
    names = [f"train/{WNIDS[1]}/ILSVRC2012_val_00000007.JPEG", "val/ILSVRC2012_val_00000001_2.JPEG"]
    found, plan = records(ImageNet(), write(tmp_path, dict.fromkeys(names, b"x") | DEVKIT))
    assert [(split, plan.classes[label]) for (split, _), (label, _) in found.items()] == [
        ("train", WNIDS[1]),
        ("validation", VALIDATION_CLASSES[0]),
    ]


def test_tars_on_a_store_are_read_like_local_ones(tmp_path):
    one_tar = {"imagenet.tar": tar(under("val/", VALIDATION) | under("train/", IN_FOLDERS)), **DEVKIT}
    with stores.serve("s3", tmp_path) as store:
        for number, files in enumerate([LAYOUTS["official"], one_tar]):
            assert records(ImageNet(), store.upload(write(tmp_path / str(number), files)))[0] == EXPECTED


def pets(prefix):
    return {f"{prefix}{name}/1-of-3.jpg": name.encode() for name in ("cat", "dog")}


@pytest.mark.parametrize(
    "files",
    [
        pets("train/train/") | pets("test/test/"),
        pets("train/images/") | pets("test/images/"),
        pets("seg_train/seg_train/") | pets("seg_test/seg_test/"),
        {"train.zip": zipped(pets("")), "test.zip": zipped(pets("test/"))},
    ],
)
def test_wrappers_and_archives_are_not_classes(tmp_path, files):
    found, plan = records(ImageFolder(), write(tmp_path, files))
    assert sorted((split, *value) for (split, _), value in found.items()) == [
        (split, label, name) for split in ("test", "train") for label, name in enumerate([b"cat", b"dog"])
    ]
    assert (plan.classes, plan.warnings) == (["cat", "dog"], [])


@pytest.mark.parametrize(
    ("files", "classes", "warning"),
    [
        (pets("photos/") | {"docs/1.png": b"", "classes.txt": "docs\nphotos"}, ["docs", "photos"], None),
        (pets("train/") | {"val/images/1.jpg": b""}, ["cat", "dog"], "validation has no class folders"),
        (
            pets("train/") | {"val/ant/1.jpg": b"", "val/dog/1.jpg": b""},
            ["ant", "cat", "dog"],
            "'ant', have no training",
        ),
        (pets("") | {"classes.txt": "class\ncat\ndog"}, ["class", "cat", "dog"], "'class', have no training"),
        ({"n02085620-Chihuahua/1.jpg": b"", "classes.txt": "n02085620-Chihuahua"}, ["n02085620-Chihuahua"], None),
        ({"cat.zip": zipped({"1.jpg": b""}), "dog.zip": zipped({"1.jpg": b""})}, ["cat", "dog"], None),
    ],
)
def test_doubtful_classes_are_mentioned(tmp_path, files, classes, warning):
    write(tmp_path, files)
    _, plan = records(ImageFolder(classes=str(tmp_path / "classes.txt") if "classes.txt" in files else None), tmp_path)
    assert plan.classes == classes
    assert [warning in text for text in plan.warnings] == [True] * bool(warning)


def test_two_folders_for_one_split_are_refused(tmp_path):
    (write(tmp_path, pets("train/") | pets("val/")) / "validation").symlink_to("val")
    with pytest.raises(prebatch.InputError, match="val and validation are both the split validation"):
        ImageFolder().plan(str(tmp_path))


def test_a_class_that_holds_only_folders_must_be_listed(tmp_path):
    with pytest.raises(prebatch.InputError, match=r"'photos' would be one class.*classes=FILE"):
        ImageFolder().plan(str(write(tmp_path, pets("photos/") | {"docs/1.png": b""})))


@pytest.mark.parametrize(("trained", "evaluated"), [(range(1, 1000), ()), (range(1, 3), range(3))])
def test_a_missing_class_does_not_renumber_the_others(tmp_path, trained, evaluated):
    files = {f"train/n{number:08}/{number}.jpg": b"" for number in trained}
    files |= {f"val/n{number:08}/{number}.jpg": b"" for number in evaluated}
    write(tmp_path, {"train.tar": tar(files), "classes.txt": "\n".join(f"n{number:08}" for number in range(1000))})
    with pytest.raises(prebatch.InputError, match="classes=FILE"):
        ImageNet(splits=["train"]).plan(str(tmp_path))
    by_key, _ = records(ImageNet(splits=["train"], classes=str(tmp_path / "classes.txt")), tmp_path)
    assert by_key["train", "2.jpg"][0] == 2


def test_unlabelled_files_that_are_not_read_stop_the_build(tmp_path):
    write(tmp_path, {"1.jpg": b"", "2": b"a photo"})
    with pytest.raises(prebatch.InputError, match="unread=skip"):
        UnlabelledImages(split="train").plan(str(tmp_path))
    assert len(records(UnlabelledImages(split="train", unread="skip"), tmp_path)[0]) == 1
