import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import prebatch
from beam_jobs.changes import labelling
from beam_jobs.labels.teacher import range_trial, views
from beam_jobs.recipe.settings import PseudoLabels
from prebatch.errors import InputError, PrebatchError, UsageError
from prebatch.storage import folders
from tests import hub, stores, teachers
from tests.builds import build, read_rows, stored_bytes
from tests.changes import changed
from tests.teachers import CLASSES, SIZE, keras_teacher, s4l_prediction, saved_teacher

pytestmark = pytest.mark.slow

SMALL = "resize(4)"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return teachers.write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved_teacher(tmp_path_factory.mktemp("teacher"))


def label(photos, output, teacher, keys=None, **pseudo):
    return build(
        "image_folder",
        photos,
        output,
        **{"preprocess": SMALL, **(keys or {})},
        pseudo_labels={"teacher": teacher, **pseudo},
    )


def table_of(output, manifest):
    return pq.read_table(output / manifest.provenance["teacher"]["predictions"]).to_pydict()


def labeller(location, classes=CLASSES, **keys):
    from beam_jobs.labels.teacher.labeller import Labeller

    return Labeller(str(location), PseudoLabels(teacher=str(location), **keys), classes)


@pytest.mark.parametrize(
    ("name", "crops", "turns"),
    [
        (name, *counts)
        for name, counts in [("center", (1, 1)), ("five_crops", (5, 1)), ("five_crops_four_rotations", (5, 4))]
    ],
)
def test_view_averaging_equals_a_direct_computation(photos, teacher, tmp_path, name, crops, turns):
    manifest = label(photos, tmp_path, teacher, views=name, batch_size=7)
    rows = read_rows(tmp_path)
    assert len(rows) == 12
    for key, row in rows.items():
        expected, confidence = s4l_prediction(photos / key, crops, turns)
        assert (row["label"], row["is_pseudo"]) == (expected, True)
        assert row["confidence"] == pytest.approx(confidence, abs=1e-3)
    stated = manifest.provenance["teacher"]
    assert (stated["views"], stated["image_size"], stated["resize_small"]) == (name, [SIZE, SIZE], 16)
    assert (stated["offset"], stated["normalisation_from"]) == ([-1, -1, -1], "default")


def test_a_range_that_the_photos_do_not_bear_out_stops_a_build_and_a_change(tmp_path):
    """The teacher tells four grey levels apart, and was made for pixels from 0 to 255."""
    import tensorflow as tf

    levels = [30, 90, 150, 210]
    for name, level in zip(CLASSES, levels, strict=True):
        (tmp_path / "in/train" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("RGB", (20, 20), (level + number,) * 3).save(tmp_path / f"in/train/{name}/{number}.png")
    teacher = saved_teacher(
        tmp_path / "teacher",
        before=lambda images: -tf.abs(tf.reduce_mean(images, [1, 2, 3])[:, None] - levels),
        kernel=np.eye(4, dtype=np.float32),
    )
    advice = r"Of 20 photos.* gets 5 right from -1 to 1, but 20 with --set 'pseudo_labels.value_range=\[0,255\]'\."
    with pytest.raises(PrebatchError, match=advice):
        label(tmp_path / "in", tmp_path / "out", teacher)
    with pytest.raises(PrebatchError, match="too few true labels"):
        label(tmp_path / "in/train/dog", tmp_path / "flat", teacher)
    build("image_folder", tmp_path / "in", tmp_path / "out", preprocess=SMALL)
    with pytest.raises(PrebatchError, match=advice):
        labelling.label(tmp_path / "out", {"pseudo_labels.teacher": teacher})
    labelling.label(tmp_path / "out", {"pseudo_labels.teacher": teacher, "pseudo_labels.value_range": [0, 255]})
    rows = changed.rows(tmp_path / "out")
    assert [CLASSES[row["label"]] in key and row["is_pseudo"] for key, row in rows.items()] == [True] * 20


@pytest.mark.parametrize(
    ("true", "by_default", "by_another", "has_passed", "message"),
    [
        ([0, 1] * 6, [0, 0] * 6, [0, 1] * 6, False, "gets 6 right"),
        ([0] * 100 + [1] * 3, [0] * 103, [0] * 100 + [1] * 3, True, "gets 100 right"),
        ([0, 1, -1], [0, 1, 0], [0, 1, 1], False, "too few"),
        ([0, 1, -1], [0, 1, 0], [0, 1, 1], True, None),
        ([0, 1] * 40, [0] * 80, [1] * 80, False, "than chance would"),
        ([0, 1] * 40, [0, 1] * 30 + [1, 0] * 10, [1] * 80, False, None),
        ([-1] * 3, [0, 1, 0], [0, 1, 0], False, None),
        ([0] * 100, [0] * 80 + [1] * 20, [1] * 5 + [0] * 82 + [1] * 13, False, None),
    ],
)
def test_what_bears_out_the_default_range(true, by_default, by_another, has_passed, message):
    with pytest.raises(UsageError, match=message) if message else contextlib.nullcontext():
        range_trial.judge(np.array(true), np.array(by_default), [np.array(by_another)], has_passed)


def test_only_rows_that_need_a_label_reach_the_teacher(photos, teacher, tmp_path):
    source = shutil.copytree(photos, tmp_path / "in")
    (source / "train/ant/broken.png").write_bytes(b"not an image")
    train = sorted(str(path.relative_to(source)) for path in source.glob("train/*/*"))
    listed, left_out = ["train/ant/0.png", "train/dog/1.png"], "train/cat/2.png"
    (tmp_path / "labelled").write_text("\n".join(listed))
    (tmp_path / "subset").write_text("\n".join(key for key in train if key != left_out))
    (tmp_path / "rule.py").write_text("def keep(example):\n    return example['key'] != 'train/bee/0.png'\n")
    teachers.write_photo(tmp_path / "extra/new.png", 5)
    keys = {name: tmp_path / name for name in ("labelled", "subset")}
    keys |= {"unlabelled": tmp_path / "extra", "max_bad": 1, "filters": [f"{tmp_path}/rule.py:keep"]}

    manifest = label(source, tmp_path / "out", teacher, keys)

    needed = {*train, "new.png"} - {*listed, left_out, "train/ant/broken.png", "train/bee/0.png"}
    assert sorted(table_of(tmp_path / "out", manifest)["key"]) == sorted(needed)
    rows = read_rows(tmp_path / "out")
    assert {key for key, row in rows.items() if row["is_pseudo"]} == needed
    assert [rows[key]["label"] for key in listed] == [0, 3]
    assert rows["new.png"]["label"] == s4l_prediction(tmp_path / "extra/new.png")[0]
    validation = read_rows(tmp_path / "out", "validation")
    assert any(s4l_prediction(source / key)[0] != row["label"] for key, row in validation.items())
    for key, row in validation.items():
        assert (CLASSES[row["label"]], row["is_pseudo"]) == (key.split("/")[1], False)


def test_unlabelled_images_alone_are_labelled_where_there_is_no_list(photos, teacher, tmp_path):
    teachers.write_photo(tmp_path / "extra/new.png", 5)
    manifest = label(photos, tmp_path / "out", teacher, {"unlabelled": tmp_path / "extra"})
    assert table_of(tmp_path / "out", manifest)["key"].count("new.png") == 1
    assert manifest.splits["train"].labels["scored"] == 12


def test_hidden_labels_leave_no_trace_in_the_dataset(photos, teacher, tmp_path):
    """The same photos under the same keys, with other true labels, give the same bytes."""
    (tmp_path / "reversed").write_text("\n".join(reversed(CLASSES)))
    label(photos / "train", tmp_path / "a", teacher)
    label(photos / "train", tmp_path / "b", teacher, {"classes": tmp_path / "reversed"})
    assert stored_bytes(tmp_path / "a") == stored_bytes(tmp_path / "b")


def test_a_held_out_split_keeps_true_labels_while_trainval_gets_predictions(photos, teacher, tmp_path):
    label(photos, tmp_path, teacher, {"holdout": 0.4})
    held_out, trainval = read_rows(tmp_path, "val"), read_rows(tmp_path, "trainval")
    assert held_out
    for key, row in held_out.items():
        assert CLASSES[row["label"]] == key.split("/")[1]
        assert trainval[key]["label"] == s4l_prediction(photos / key)[0]


def test_other_selections_reuse_the_table_without_tensorflow(photos, teacher, tmp_path):
    first = label(photos, tmp_path / "out", teacher)
    table = table_of(tmp_path / "out", first)
    changes = ["pseudo_labels.min_confidence=0.5", "pseudo_labels.max_per_class=9", "seed=3", "preprocess=resize(6)"]
    changes += ["stored_batch=2", f"pseudo_labels.teacher={shutil.copytree(teacher, tmp_path / 'moved')}"]
    script = "import sys; from beam_jobs import cli; sys.exit(cli.main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    command = ["build", "image_folder", f"--input={photos}", f"--output={tmp_path / 'out'}", "--overwrite"]
    summary = subprocess.check_output([sys.executable, "-c", script, *command, *(f"--set={one}" for one in changes)])
    assert str(tmp_path / "out" / first.provenance["teacher"]["predictions"]) in summary.decode()
    confident = {key for key, confidence in zip(table["key"], table["confidence"], strict=True) if confidence >= 0.5}
    assert set(read_rows(tmp_path / "out")) == confident
    assert 0 < len(confident) < 12


def test_parts_resume_and_serve_as_a_table_whatever_the_worker_count(teacher, tmp_path):
    photos = teachers.write_photos(tmp_path / "in", per_class=70)
    (photos / "train/ant").rename(photos / "train/2")  # A class name that could be taken for a number.
    shutil.rmtree(photos / "validation")
    one, three = tmp_path / "one", tmp_path / "three"
    manifest = label(photos, one, teacher, {"beam_flags": ["--direct_num_workers=1"]}, value_range=[-1, 1])
    table = manifest.provenance["teacher"]["predictions"]
    parts = sorted(shutil.copytree(one / table, three / table).iterdir())
    assert len(parts) == 3
    parts[0].unlink()
    parts[2].unlink()
    kept = parts[1].stat().st_mtime_ns

    label(photos, three, teacher, {"beam_flags": ["--direct_num_workers=3"]}, value_range=[-1, 1])
    build("image_folder", photos, tmp_path / "other", preprocess=SMALL, pseudo_labels={"table": one / table})

    assert parts[1].stat().st_mtime_ns == kept
    assert stored_bytes(one) == stored_bytes(three) == stored_bytes(tmp_path / "other")


def test_teacher_output_and_analysis_on_an_object_store(photos, teacher, tmp_path):
    with stores.serve("gs", tmp_path) as store:
        model, output = store.new_folder(), store.new_folder()
        folders.copy(str(teacher), model)
        keys = {"preprocess": "", "codecs": {"image": "original"}, "online": ""}
        manifest = label(photos, output, model, keys | {"analysis": {"statistics": True, "class_counts": True}})
    paths = list(photos.glob("train/*/*"))
    counts = np.bincount([s4l_prediction(path)[0] for path in paths], minlength=4)
    assert manifest.attributes["class_counts"]["label"]["counts"] == counts.tolist()
    pixels = np.concatenate([np.reshape(Image.open(path), (-1, 3)) for path in paths])
    np.testing.assert_allclose(manifest.attributes["statistics"]["image"]["std"], pixels.std(0), atol=1e-9)


def test_new_weights_under_the_same_name_make_another_dataset(photos, tmp_path):
    first = label(photos, tmp_path / "out", saved_teacher(tmp_path / "model"))
    saved_teacher(tmp_path / "model", kernel=-teachers.weights())
    second = label(photos, tmp_path / "out", tmp_path / "model", {"overwrite": True})
    assert first.fingerprint != second.fingerprint
    assert table_of(tmp_path / "out", first)["label"] != table_of(tmp_path / "out", second)["label"]


def test_another_class_count_is_refused_in_one_line_before_any_decoding(photos, tmp_path):
    model = saved_teacher(tmp_path / "model", kernel=teachers.weights(7))
    (tmp_path / "spy.py").write_text(f"def keep(example):\n    open({str(tmp_path / 'decoded')!r}, 'w')\n")
    command = ["build", "image_folder", f"--input={photos}", f"--output={tmp_path / 'out'}"]
    command += [f"--set=pseudo_labels.teacher={model}", f"--set=filters={tmp_path}/spy.py:keep"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    done = subprocess.run([sys.executable, "-m", "beam_jobs.cli", *command], capture_output=True, text=True, env=plain)
    [line] = [line for line in done.stderr.splitlines() if line and not line.startswith("Loading")]
    assert done.returncode
    assert "gives 7 classes, but the dataset has 4" in line
    assert not (tmp_path / "decoded").exists()


def test_scores_that_are_not_numbers_stop_the_build(photos, tmp_path):
    with pytest.raises(PrebatchError, match="NaN or infinite scores for 'train/"):
        label(photos, tmp_path / "out", saved_teacher(tmp_path / "model", kernel=teachers.weights() * np.nan))


def kinds_of_teacher():
    def layer(name, **keys):
        import keras

        return [getattr(keras.layers, name)(**keys)]

    def to_channels_last(images):
        import tensorflow as tf

        return tf.transpose(images, [0, 2, 3, 1])

    def from_bytes(images):
        import tensorflow as tf

        return tf.cast(images, "float32") / 127.5 - 1

    with_background = np.hstack([np.full((SIZE * SIZE * 3, 1), 0.02, np.float32), teachers.weights()])
    return {
        "keras": (keras_teacher, {}),
        "softmax": (lambda path: keras_teacher(path, softmax=True), {}),
        "rescaling": (lambda path: keras_teacher(path, first=layer("Rescaling", scale=1 / 127.5, offset=-1)), {}),
        "normalization": (
            lambda path: keras_teacher(path, first=layer("Normalization", mean=127.5, variance=127.5**2)),
            {},
        ),
        "background": (
            lambda path: keras_teacher(path, classes=5, kernel=with_background, softmax=True),
            {"background_class": True},
        ),
        "mean and std": (keras_teacher, {"value_range": [0, 1], "mean": 0.5, "std": [0.5, 0.5, 0.5]}),
        "saved uint8": (lambda path: saved_teacher(path, dtype="uint8", before=from_bytes), {}),
        "saved fixed batch": (lambda path: saved_teacher(path, shape=(4, SIZE, SIZE, 3)), {}),
        "saved any size": (lambda path: saved_teacher(path, shape=(None, None, None, 3)), {"image_size": SIZE}),
        "saved bgr": (lambda path: saved_teacher(path, before=lambda x: x[..., ::-1]), {"bgr": True}),
        "saved own names": (lambda path: saved_teacher(path, names=("run", "head")), {"output": "head"}),
        "saved channels first": (
            lambda path: saved_teacher(path, shape=(None, 3, SIZE, SIZE), before=to_channels_last),
            {},
        ),
    }


@pytest.mark.parametrize("kind", kinds_of_teacher())
def test_every_kind_of_model_gives_the_same_prediction(photos, tmp_path, kind):
    from transforms.images import decode_rgb

    make, keys = kinds_of_teacher()[kind]
    model = labeller(make(tmp_path / ("model" if "saved" in kind else "model.keras")), views="five_crops", **keys)
    paths = sorted(photos.glob("validation/*/*"))[:3]
    shares = model.shares(np.stack([model.views_of(decode_rgb(p.read_bytes())) for p in paths]))
    labels, confidence = shares.argmax(axis=1), shares.max(axis=1)
    expected = np.array([s4l_prediction(path, crops=5) for path in paths])
    np.testing.assert_array_equal(labels, expected[:, 0])
    np.testing.assert_allclose(confidence, expected[:, 1], atol=1e-3)


def test_a_tf1_hub_module_is_loaded_by_its_inference_graph(tmp_path):
    import tensorflow.compat.v1 as tf1

    builder = tf1.saved_model.Builder(str(tmp_path / "module"))
    for tags, sign in (([], 1), (["is_training"], -1)):
        with tf1.Graph().as_default(), tf1.Session() as session:
            images = tf1.placeholder("float32", (None, SIZE, SIZE, 3))
            logits = tf1.reshape(images, (-1, SIZE * SIZE * 3)) @ tf1.Variable(teachers.weights()) * sign
            signatures = {"representation": tf1.saved_model.predict_signature_def({"x": images}, {"classes": logits})}
            session.run(tf1.global_variables_initializer())
            if tags:
                builder.add_meta_graph(tags, signatures)
            else:
                builder.add_meta_graph_and_variables(session, tags, signatures)
    builder.save()
    (tmp_path / "module/tfhub_module.pb").write_bytes(b"\x08\x03")
    white = np.full((1, 1, SIZE, SIZE, 3), 255, np.uint8)
    expected = tf1.nn.softmax(teachers.weights().sum(0))
    np.testing.assert_allclose(labeller(tmp_path / "module").shares(white)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"classes": CLASSES[:3]}, "set pseudo_labels.background_class=true"),
        ({"background_class": True}, "Leave out pseudo_labels.background_class"),
        ({"image_size": 20}, r"the teacher takes \(14, 14\)"),
        ({"resize_small": 10}, "at least the teacher's input size"),
        ({"signature": "representaton"}, "Did you mean 'representation'"),
        ({"output": "clases"}, "Did you mean 'classes'"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(teacher, keys, message):
    with pytest.raises(UsageError, match=message):
        labeller(teacher, **keys)


def test_what_is_not_a_model_is_refused(photos, tmp_path):
    (tmp_path / "cut.keras").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="Cannot load the teacher"):
        labeller(tmp_path / "cut.keras")
    with pytest.raises(UsageError, match=r"not a \.keras file, a folder with saved_model\.pb"):
        label(photos, tmp_path / "out", photos)
    with pytest.raises(UsageError, match="does not exist"):
        label(photos, tmp_path / "out", tmp_path / "absent")


@settings(max_examples=30)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 255))
def test_a_photo_of_any_shape_gives_full_views(height, width, level):
    viewed = views.views_of(np.full((height, width, 3), level, np.uint8), "five_crops_four_rotations", (14, 14), 16)
    np.testing.assert_array_equal(viewed, np.full((20, 14, 14, 3), level))


def test_resnet18_from_the_hub_labels_real_photos(shared_data, tmp_path):
    model = "hf://timm/resnet18.a1_in1k"
    if not importlib.util.find_spec("keras_hub"):
        pytest.skip("the hub extra is not installed")
    hub.skip_if_out_of_reach()
    for photo in (shared_data / "imagenet/photos").iterdir():
        (tmp_path / "in" / photo.name[:9]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / photo.name[:9] / photo.name).symlink_to(photo)
    keys = {"classes": shared_data / "imagenet/labels/imagenet2012_labels.txt", "overwrite": True}

    accuracies = []
    for threshold in (0, 0.5, 0.9):
        manifest = label(tmp_path / "in", tmp_path / "out", model, keys, min_confidence=threshold)
        rows = read_rows(tmp_path / "out")
        accuracies.append(np.mean([manifest.classes[row["label"]] == key[:9] for key, row in rows.items()]))
    assert manifest.splits["train"].read == 200
    assert 0.78 <= accuracies[0] < accuracies[1] < accuracies[2]
    assert len(list((tmp_path / "out/predictions").iterdir())) == 1


def test_label_shows_a_network_the_stored_photo(photos, teacher, tmp_path):
    from beam_jobs.changes import labelling

    build("image_folder", photos, tmp_path, preprocess="", online="", codecs={"image": "original"})
    labelling.label(tmp_path, {"pseudo_labels": {"teacher": teacher}})
    ds = prebatch.open(tmp_path)
    batch = ds.take(range(len(ds)), ["key", "label"])
    assert batch["label"].tolist() == [s4l_prediction(photos / key)[0] for key in batch["key"]]
